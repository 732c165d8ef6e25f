# Weighted sources. Set weights; the sizes come from a ConcatDataset or from sizes.
defaults:
  - /megasamplers_schema/blend@_here_
  - _self_

name: blend
default_micro_batch_size: 1 # If neither micro_batch_size nor the trainer gives one.
