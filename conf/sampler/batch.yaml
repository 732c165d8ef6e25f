# Samples in order, a step at a time: NeMo's MegatronPretrainingBatchSampler. Needs global_batch_size.
defaults:
  - /megasamplers_schema/batch@_here_
  - _self_

name: batch
micro_batch_size: 1
