"""The `build_dataloader` of the speech trainers that are built on fairseq's batching."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from megasamplers._values import flag, whole
from megasamplers.compat.fairseq._batching import as_indices, ask_lengths, batch_ends, limit
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import ShuffledOrder
from megasamplers.orders.base import digest
from megasamplers.orders.budget.order import BudgetOrder
from megasamplers.sampling.samplers import TokenBudgetSampler
from megasamplers.sampling.skips import Skips
from megasamplers.sampling.token_budget import budget_settings

if TYPE_CHECKING:
    from megasamplers.loading.loader import ResumableLoader


def build_dataloader(
    dataset: Any,
    shuffle: bool,
    max_tokens: int | None = None,
    max_sentences: int | None = None,
    required_batch_size_multiple: int = -1,
    endless: bool = False,
    batch_by_size: bool = True,
    *,
    seed: int = 0,
    evaluation: bool = False,
    batches_per_step: int | None = None,
    consumed_samples: int = 0,
    data_parallel_rank: int | None = None,
    data_parallel_size: int | None = None,
    group: Any = None,
    **dataloader_kwargs: Any,
) -> ResumableLoader:
    """Cuts `dataset.ordered_indices()` into batches, shuffles those in each epoch, and deals them whole to the ranks.

    Args:
        dataset: Has `ordered_indices()`, and for `max_tokens` also `num_tokens(index)`. Any `collater` and
            `num_workers` are used.
        shuffle: Whether each epoch reorders the batches.
        max_tokens: The most in one rank's batch, once it is padded to its longest sample.
        max_sentences: The most samples in one rank's batch.
        required_batch_size_multiple: Larger batches are rounded down to a multiple. -1 means 1.
        endless: Whether one loop goes through epoch after epoch. It then has no `len()`.
        batch_by_size: With False, batches have `max_sentences` samples.
        seed: For the shuffle, and for the global generators during `ordered_indices()`.
        evaluation: Set it for validation and test sets. Every loop then has each sample once.
        batches_per_step: The batches of all ranks in a step. With None, one for each rank.
        consumed_samples: Where to start, counted over all ranks.
        data_parallel_rank: With None, it comes from `group`, Megatron, the trainer's mesh or `torch.distributed`.
        data_parallel_size: Likewise.
        group: The process group or device mesh of the data-parallel ranks.
        **dataloader_kwargs: DataLoader's options.

    Raises:
        SamplerConfigError: If nothing limits a batch, a sample is too long, the dataset lacks a method, or
            `ordered_indices()` chooses other samples on each call.

    >>> from megasamplers.compat import fairseq
    >>> class Words(list):
    ...     def ordered_indices(self):
    ...         return [2, 0, 1]
    >>> list(fairseq.build_dataloader(Words("abc"), shuffle=False, max_sentences=2))
    [['c', 'a'], ['b']]
    """
    from megasamplers.loading.loader import ResumableLoader

    by_size, seed = flag("batch_by_size", batch_by_size), whole("seed", seed, 0, 2**64 - 1)
    max_tokens = limit("max_tokens", max_tokens) if by_size else None
    max_sentences = limit("max_sentences", max_sentences)
    multiple = (limit("required_batch_size_multiple", required_batch_size_multiple) if by_size else None) or 1
    if not (max_tokens or max_sentences):
        needed = "max_tokens or max_sentences" if by_size else "max_sentences"
        raise SamplerConfigError(f"With batch_by_size={by_size}, nothing limits a batch. Set {needed} to at least 1.")
    for method in ("__len__", "ordered_indices", *(["num_tokens"] if max_tokens else [])):
        if not callable(getattr(dataset, method, None)):
            raise SamplerConfigError(f"The dataset, a {type(dataset).__name__}, has no {method}(). Add that method.")

    indices = _repeatable_indices(dataset, seed)
    lengths = ask_lengths("dataset.num_tokens", dataset.num_tokens, indices) if max_tokens else np.ones_like(indices)
    ends = batch_ends(indices, lengths, max_tokens, max_sentences, multiple)
    order = _ListedOrder(dataset, indices, ends, max_tokens, max_sentences, multiple, shuffle, seed)
    sampler = _ListedSampler(
        order, endless, evaluation, batches_per_step, consumed_samples, data_parallel_rank, data_parallel_size, group
    )
    own = {"collate_fn": getattr(dataset, "collater", None), "num_workers": getattr(dataset, "num_workers", 0)}
    return ResumableLoader(dataset, sampler, **(own | dataloader_kwargs))


def _repeatable_indices(dataset: Any, seed: int) -> np.ndarray:
    """`ordered_indices()` usually shuffles, yet every rank and every restart has to get the same answer."""
    first = _draw(dataset, seed)
    # A second draw shows whether seeding worked. A tiny dataset has so few orders that it could match by chance.
    others = [_draw(dataset, seed) for _ in range(1 if len(first) > 100 else 30)]
    if all(np.array_equal(first, other) for other in others):
        return first
    samples = np.sort(first)
    if not all(np.array_equal(samples, np.sort(other)) for other in others):
        raise SamplerConfigError(
            "dataset.ordered_indices() chooses other samples on each call, so ranks and restarts would disagree.\n"
            "Draw from the global generator of NumPy, torch or random, which build_dataloader seeds."
        )
    indices, by_length = samples[ShuffledOrder(len(samples), seed).take(range(len(samples)))], False
    if hasattr(dataset, "num_tokens"):
        lengths = np.empty(len(dataset), np.int64)
        lengths[samples] = ask_lengths("dataset.num_tokens", dataset.num_tokens, samples)
        if by_length := all((np.diff(lengths[drawn]) >= 0).all() for drawn in (first, *others)):
            indices = indices[np.argsort(lengths[indices], kind="stable")]
    warnings.warn(
        "dataset.ordered_indices() shuffles with a generator of its own, on which ranks and restarts wouldn't agree. "
        f"Its samples are shuffled with seed={seed} instead, and {'then' if by_length else 'not'} sorted by length. "
        "To keep its order, draw from the global generator of NumPy, torch or random.",
        stacklevel=3,
    )
    return indices


def _draw(dataset: Any, seed: int) -> np.ndarray:
    from megasamplers.datasets.seeded import seeded

    with seeded(seed):
        indices = as_indices("dataset.ordered_indices()", dataset.ordered_indices()).copy()  # It may shuffle in place.
    if not len(indices):
        raise SamplerConfigError("dataset.ordered_indices() is empty. It has to name at least one sample.")
    for bound in (indices.min(), indices.max()):
        whole("an index in dataset.ordered_indices()", int(bound), 0, len(dataset) - 1)
    return indices


class _ListedOrder(BudgetOrder):
    """A packed order that is given its samples and cuts, and keeps each batch together in every epoch."""

    kind = "listed_batches"
    arguments = (
        *("total_samples", "max_tokens", "max_sentences", "required_batch_size_multiple", "shuffle", "seed"),
        *("ordered_indices_digest", "batch_sizes_digest"),
    )

    def __init__(
        self,
        dataset: Any,
        indices: np.ndarray,
        ends: np.ndarray,
        max_tokens: int | None,
        max_sentences: int | None,
        multiple: int,
        shuffle: bool,
        seed: int,
    ) -> None:
        self.total_samples, self.shuffle, self.seed = len(dataset), flag("shuffle", shuffle), seed
        self.max_tokens, self.max_sentences, self.required_batch_size_multiple = max_tokens, max_sentences, multiple
        self.ordered_indices_digest, self.batch_sizes_digest = digest(indices), digest(ends)
        self._cuts, self._dataset = np.concatenate([[0], ends]), dataset
        self._lay_out(indices, iter([np.diff(self._cuts)]))

    @cached_property
    def padding_waste(self) -> float:
        """On demand: without max_tokens, nothing else needs the lengths."""
        lengths = ask_lengths("dataset.num_tokens", getattr(self._dataset, "num_tokens", None), self._sorted)
        padded = np.dot(np.diff(self._cuts), np.maximum.reduceat(lengths, self._cuts[:-1]).astype(float))
        return float(1 - lengths.sum(dtype=float) / padded) if padded else 0.0


class _ListedSampler(TokenBudgetSampler):
    def __init__(
        self, order: _ListedOrder, endless: bool, evaluation: bool, batches_per_step: int | None, *start: Any
    ) -> None:
        self._settings = budget_settings(order, endless, evaluation, batches_per_step, Skips())
        self._start(*start)
