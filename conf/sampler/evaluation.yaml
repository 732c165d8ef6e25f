# Every sample once, with the ranks padded to equal length.
defaults:
  - /megasamplers_schema/evaluation@_here_
  - _self_

name: evaluation
default_micro_batch_size: 1 # If neither micro_batch_size nor the trainer gives one.
