"""The run in a checkpoint folder of Megatron, whether the launcher or stock Megatron saved it."""

from __future__ import annotations

import os
import shlex
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megasamplers.config.megatron import RECORD, Job, Record, read_record
from megasamplers.errors import SamplerConfigError
from megasamplers.megatron_data.arguments import checkpoint_time, saved_list
from megasamplers.orders import Order
from megasamplers.orders.base import SkippingOrder, as_skipping
from megasamplers.sampling.state import write_state


@dataclass(frozen=True)
class MegatronCheckpoint:
    record: Record
    job: Job | None  # Bridge saves no arguments.
    is_stock: bool = False  # Then `record` is what its arguments imply.

    @property
    def first_iteration(self) -> int:
        return self.job.first_iteration if self.job else 0

    @property
    def cache(self) -> str:
        """Its --data-cache-path."""
        path = self.job and self.job["data_cache_path"]
        return os.path.join(self.record.folder, str(path)) if path else ""

    def step_of(self, iteration: int) -> int:
        """The state's steps count from the start of the phase."""
        if iteration <= (known := self.first_iteration + self.record.unknown_steps):
            raise SamplerConfigError(
                f"Up to iteration {known} the run had other batch sizes or other data, and this checkpoint doesn't say "
                f"which.\nGive one that was saved soon after iteration {iteration}, or just before it."
            )
        return iteration - self.first_iteration

    def flag_to_skip(self, order: Order, step: int, positions: list[int]) -> str:
        """All that the next start needs, with the earlier skips."""
        if self.job and self.job["phase_transition_iterations"]:
            return f"--iterations-to-skip {step + self.first_iteration}"
        cut = as_skipping(order)
        ranges = SkippingOrder(cut.order, [*cut.ranges, positions]).ranges
        return shlex.quote(f"skip_samples={[list(ends) for ends in ranges]}".replace(" ", ""))


def from_bridge(saved: dict[str, Any]) -> MegatronCheckpoint:
    """The state of an external_iterator is a bare one."""
    return MegatronCheckpoint(Record(saved, [1, 1]) if "order" in saved else read_record(saved), None)


def from_arguments(arguments: dict[str, Any], iteration: Any, folder: Path) -> MegatronCheckpoint:
    try:
        if arguments.get(RECORD) is None:
            return _of_stock(Job({"iteration": 0} | arguments, iteration, checkpoint_time([folder])))
        record = read_record(arguments[RECORD])
        job = Job.of(arguments, iteration, corpus=record.corpus)
        if job.first_iteration:
            warnings.warn(
                f"Steps and positions count from this phase's start, after iteration {job.first_iteration}.",
                stacklevel=1,
            )
        return MegatronCheckpoint(record, job if job.samples else None)
    except SamplerConfigError:
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise SamplerConfigError(
            f"The arguments in {folder} are damaged, or of an unknown Megatron: {error!r}."
        ) from None


def _of_stock(job: Job) -> MegatronCheckpoint:
    from megasamplers.documents.indexed import IndexedDocuments

    if job["dataloader_type"] not in ("single", "cyclic"):
        raise SamplerConfigError(f"The job had --dataloader-type {job['dataloader_type']}, so its order is unknown.")
    try:
        saved_list(job.arguments, job.saved_at)  # Only to refuse one that may have been edited.
        blend = job.blend(IndexedDocuments)
    except SamplerConfigError as error:
        if job["dataloader_type"] == "cyclic":
            raise SamplerConfigError(
                f"Stock Megatron saved this, so the order follows from the data files. {error}"
            ) from None
        blend = None
    state = write_state(job.past(blend, job.samples, {}), job.position)
    return MegatronCheckpoint(Record(state, job.validation_layout, job.past_steps()[1]), job, True)
