# Each rank shuffles its own bucket: NeMo's MegatronPretrainingRandomSampler.
defaults:
  - /megasamplers_schema/random@_here_
  - _self_

name: random
micro_batch_size: 1
