defaults:
  - sampler: shuffled # From megasamplers. `sampler=random` gives NVIDIA's order.
  - _self_
  - override hydra/job_logging: stdout

data: ??? # The prefix of a .bin/.idx pair.
checkpoint: ??? # Written after every step, and resumed from if it exists.
steps: 20
learning_rate: 0.01
seq_length: 16
vocab_size: 64

model:
  num_layers: 1
  hidden_size: 32
  num_attention_heads: 2

sampler:
  micro_batch_size: 2
  global_batch_size: 16
  rampup_batch_size: [4, 4, 96]

hydra:
  searchpath: [pkg://megasamplers.conf]
  run:
    dir: .
  output_subdir: null
  job_logging:
    root:
      level: WARNING
