# A shuffle in constant memory that ignores the layout. The one to choose for a new run.
defaults:
  - /megasamplers_schema/shuffled@_here_
  - _self_

name: shuffled
default_micro_batch_size: 1 # If neither micro_batch_size nor the trainer gives one.
