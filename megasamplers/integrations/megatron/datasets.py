"""The three datasets of a job: the script's own, with room for skipped steps, or the parts of a corpus."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from megasamplers.config.megatron import Job
from megasamplers.integrations.megatron.corpus import build_corpus
from megasamplers.integrations.megatron.training import Saved, reads_in_order, skipped_samples


def build_datasets(
    job: Job,
    settings: dict[str, Any],
    saved: Saved,
    provide: Callable[[Callable[[Any], Any]], Any],
    sizes: Callable[[], Any],
    tokenizer: Callable[[], Any],
) -> Any:
    """`provide(change)` calls the script's provider, with the numbers of samples that `change` makes of Megatron's."""
    if settings.get("name") == "corpus":
        return build_corpus(job, settings, sizes(), tokenizer())
    extra = skipped_samples(job, settings, saved)
    if not extra or not reads_in_order(job, settings):  # A longer shuffle would be another shuffle.
        return provide(lambda asked: asked)
    with _megatrons_builder_keeps(job.samples, job.samples + extra):
        return provide(lambda asked: (asked[0] + extra, *asked[1:]))


@contextlib.contextmanager
def _megatrons_builder_keeps(samples: int, instead_of: int) -> Iterator[None]:
    """Its shuffle depends on the number, so a skip would change the past. `WithSpareRows` serves its datasets."""
    builder = importlib.import_module(
        "megatron.core.datasets.blended_megatron_dataset_builder"
    ).BlendedMegatronDatasetBuilder
    stock = builder.build

    def build(self: Any) -> Any:
        if self.sizes[0] == instead_of:
            self.sizes = [samples, *self.sizes[1:]]
        return stock(self)

    with mock.patch.object(builder, "build", build):
        yield
