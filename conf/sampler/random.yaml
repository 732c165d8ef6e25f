# Each rank shuffles its own bucket: NeMo's MegatronPretrainingRandomSampler.
defaults:
  - /megasamplers_schema/random@_here_
  - _self_

name: random
default_micro_batch_size: 1 # If neither micro_batch_size nor the trainer gives one.
