"""Resumable, elastic data samplers for large-model pretraining.

The public names are those listed here and those in the `__all__` of the modules in `compat` and `integrations`.
Each is imported on first use, so that torch and Hydra load only when something needs them.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_HOMES = {
    "errors": ["SamplerConfigError", "StateMismatchError"],
    "ranks": ["check_ranks_agree"],
    "orders": ["Order", "SequentialOrder", "BucketedOrder", "RandpermOrder", "ShuffledOrder", "BlendedOrder"],
    "sampling.schedule": ["BatchSchedule"],
    "sampling.samplers": ["PretrainingSampler", "EvaluationSampler", "TokenBudgetSampler"],
    "datasets.seeded": ["RandomSeedDataset"],
    "datasets.synthetic": ["SyntheticDataset"],
    "documents.indexed": ["IndexedDocuments"],
    "documents.writing": ["write_documents"],
    "rows.chunked": ["ChunkedDataset"],
    "rows.packed": ["PackedDataset"],
    "corpus.dataset": ["Corpus"],
    "datasets.ordered": ["OrderedDataset"],
    "loading.loader": ["ResumableLoader"],
    "dispatch.loader": ["DispatchLoader"],
    "compat.nemo": [
        "BaseMegatronSampler",
        "MegatronPretrainingSampler",
        "MegatronCorePretrainingSampler",
        "MegatronPretrainingRandomSampler",
        "MegatronVisionPretrainingRandomSampler",
        "BaseMegatronBatchSampler",
        "MegatronPretrainingBatchSampler",
        "MegatronPretrainingRandomBatchSampler",
    ],
    "config": ["build_sampler", "build_dataloader"],
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    if name in ("compat", "integrations"):
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "compat", "integrations"]


if TYPE_CHECKING:  # The same names, for type checkers and editors.
    from megasamplers.compat.nemo import BaseMegatronBatchSampler as BaseMegatronBatchSampler
    from megasamplers.compat.nemo import BaseMegatronSampler as BaseMegatronSampler
    from megasamplers.compat.nemo import MegatronCorePretrainingSampler as MegatronCorePretrainingSampler
    from megasamplers.compat.nemo import MegatronPretrainingBatchSampler as MegatronPretrainingBatchSampler
    from megasamplers.compat.nemo import MegatronPretrainingRandomBatchSampler as MegatronPretrainingRandomBatchSampler
    from megasamplers.compat.nemo import MegatronPretrainingRandomSampler as MegatronPretrainingRandomSampler
    from megasamplers.compat.nemo import MegatronPretrainingSampler as MegatronPretrainingSampler
    from megasamplers.compat.nemo import (
        MegatronVisionPretrainingRandomSampler as MegatronVisionPretrainingRandomSampler,
    )
    from megasamplers.config import build_dataloader as build_dataloader
    from megasamplers.config import build_sampler as build_sampler
    from megasamplers.corpus.dataset import Corpus as Corpus
    from megasamplers.datasets.ordered import OrderedDataset as OrderedDataset
    from megasamplers.datasets.seeded import RandomSeedDataset as RandomSeedDataset
    from megasamplers.datasets.synthetic import SyntheticDataset as SyntheticDataset
    from megasamplers.dispatch.loader import DispatchLoader as DispatchLoader
    from megasamplers.documents.indexed import IndexedDocuments as IndexedDocuments
    from megasamplers.documents.writing import write_documents as write_documents
    from megasamplers.errors import SamplerConfigError as SamplerConfigError
    from megasamplers.errors import StateMismatchError as StateMismatchError
    from megasamplers.loading.loader import ResumableLoader as ResumableLoader
    from megasamplers.orders import BlendedOrder as BlendedOrder
    from megasamplers.orders import BucketedOrder as BucketedOrder
    from megasamplers.orders import Order as Order
    from megasamplers.orders import RandpermOrder as RandpermOrder
    from megasamplers.orders import SequentialOrder as SequentialOrder
    from megasamplers.orders import ShuffledOrder as ShuffledOrder
    from megasamplers.ranks import check_ranks_agree as check_ranks_agree
    from megasamplers.rows.chunked import ChunkedDataset as ChunkedDataset
    from megasamplers.rows.packed import PackedDataset as PackedDataset
    from megasamplers.sampling.samplers import EvaluationSampler as EvaluationSampler
    from megasamplers.sampling.samplers import PretrainingSampler as PretrainingSampler
    from megasamplers.sampling.samplers import TokenBudgetSampler as TokenBudgetSampler
    from megasamplers.sampling.schedule import BatchSchedule as BatchSchedule
