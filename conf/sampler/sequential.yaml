# Samples in order: NeMo's MegatronPretrainingSampler.
defaults:
  - /megasamplers_schema/sequential@_here_
  - _self_

name: sequential
micro_batch_size: 1
