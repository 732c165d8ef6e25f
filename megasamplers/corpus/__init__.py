"""Sources mixed by weight: their config, the mix and its edits, and the sampler."""
