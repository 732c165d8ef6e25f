"""Token-budget batching and batch generators, under the names that fairseq and the trainers built on it use."""

from megasamplers.compat.fairseq._batching import batch_by_size
from megasamplers.compat.fairseq._dataloader import build_dataloader
from megasamplers.compat.fairseq._generators import BaseBatchGen, LoaderBatchGen

__all__ = ["BaseBatchGen", "LoaderBatchGen", "batch_by_size", "build_dataloader"]
