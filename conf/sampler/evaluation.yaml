# Every sample once, with the ranks padded to equal length.
defaults:
  - /megasamplers_schema/evaluation@_here_
  - _self_

name: evaluation
micro_batch_size: 1
