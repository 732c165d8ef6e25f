# Weighted sources. Set weights; the sizes come from a ConcatDataset or from sizes.
defaults:
  - /megasamplers_schema/blend@_here_
  - _self_

name: blend
micro_batch_size: 1
