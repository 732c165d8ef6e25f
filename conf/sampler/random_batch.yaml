# As random, a step at a time: NeMo's MegatronPretrainingRandomBatchSampler. Needs global_batch_size.
defaults:
  - /megasamplers_schema/random_batch@_here_
  - _self_

name: random_batch
default_micro_batch_size: 1 # If neither micro_batch_size nor the trainer gives one.
