# Settings for nemo_model.py. Any of them can be overridden on the command line.
defaults:
  - _self_
  - override hydra/job_logging: none # exp_manager keeps the logs.

model:
  vocab_size: 64
  hidden_size: 32
  micro_batch_size: 2
  global_batch_size: 16
  rampup_batch_size: [8, 4, 64]
  train_ds:
    num_samples: 500
    sampler:
      name: shuffled
      seed: 1234
    num_workers: 0
    defer_setup: true
  validation_ds:
    num_samples: 21
    defer_setup: true
  optim:
    name: adamw
    lr: 0.01
    sched:
      name: CosineAnnealing
      warmup_steps: 5

trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: 32-true
  max_epochs: 2
  num_sanity_val_steps: 0
  log_every_n_steps: 5
  logger: false # exp_manager adds this and the next.
  enable_checkpointing: false

exp_manager:
  exp_dir: nemo_experiments
  name: recipe
  resume_if_exists: true
  resume_ignore_no_checkpoint: true
  checkpoint_callback_params:
    monitor: step
    mode: max
    save_top_k: 1
    every_n_train_steps: 10
    every_n_epochs: 0
    filename: "{step}-{consumed_samples}"
    save_nemo_on_train_end: false

hydra:
  run:
    dir: .
  output_subdir: null
