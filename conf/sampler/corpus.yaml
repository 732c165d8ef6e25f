# Rows from token files, mixed by weight. Set seq_length, and sources or data_path.
defaults:
  - /megasamplers_schema/corpus@_here_
  - _self_

name: corpus
default_micro_batch_size: 1 # If neither micro_batch_size nor the trainer gives one.
seed: null # The trainer's, or else 0.
