# Samples in order: NeMo's MegatronPretrainingSampler.
defaults:
  - /megasamplers_schema/sequential@_here_
  - _self_

name: sequential
default_micro_batch_size: 1 # If neither micro_batch_size nor the trainer gives one.
