defaults:
  - /megasamplers_schema/rehearse@_here_
  - sampler: random
  - _self_

ranks: 2                    # Processes in the unbroken run, and in the other until it is killed.

resume:
  ranks: 4                  # Processes after the kill.
  micro_batch_size: null    # After the kill. null: as before.
  bare_count: false         # true: keep only consumed_samples from the checkpoint, as NVIDIA's samplers do.
  weights: null             # For a corpus: other weights after the kill, such as {web: 0.1, code: 0.9}.
  data_path: null           # For a corpus: other sources after the kill, in any form that sampler.data_path takes.
  sources: null             # The same in the form of sampler.sources.
  exclude: null             # For a corpus: in place of sampler.exclude after the kill. It adds and removes shards.
  seq_length: null          # For a corpus: another length after the kill. A longer one may need sampler.longer_rows.

data:
  path: null                # A text file. null: the documentation that ships with CPython.
  synthetic: null           # In place of text: true for random bytes, or a SyntheticDataset spec or its file.
  shards: null              # For a generated corpus: each source is a folder of this many, web/0, web/1 and so on.
  max_samples: 500          # The dataset is the start of the text, cut into at most this many samples.
                            # With a corpus, an epoch counts as at most this many rows.
  seq_length: 32            # Bytes in a sample, or tokens in a corpus's row.

train:
  epochs: 2
  kill_after_step: null     # null: the middle of the first epoch.
  checkpoint_every: null    # In steps. null: 3, or fewer if the kill comes sooner.

tolerance: 1.0e-9           # The largest difference in a final weight that counts as none.
timeout: 300                # Seconds without a step after which a run counts as hung.

# What the chosen sampler starts from, as far as it has these keys. Override them as sampler.KEY=VALUE.
sampler_defaults:
  micro_batch_size: 2
  global_batch_size: 32
  num_workers: 1
  multiprocessing_context: fork
  weights: [2, 1]
  max_tokens: 256
