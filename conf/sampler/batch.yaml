# Samples in order, a step at a time: NeMo's MegatronPretrainingBatchSampler. Needs global_batch_size.
defaults:
  - /megasamplers_schema/batch@_here_
  - _self_

name: batch
default_micro_batch_size: 1 # If neither micro_batch_size nor the trainer gives one.
