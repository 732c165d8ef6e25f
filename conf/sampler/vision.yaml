# As random, or one shuffle for all ranks with data_sharding: false.
defaults:
  - /megasamplers_schema/vision@_here_
  - _self_

name: vision
default_micro_batch_size: 1 # If neither micro_batch_size nor the trainer gives one.
