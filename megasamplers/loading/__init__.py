"""Loaders: what turns a sampler and a dataset into batches."""
