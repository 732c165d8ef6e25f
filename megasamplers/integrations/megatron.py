"""A ResumableLoader as the data iterator of Megatron-LM's `--dataloader-type external`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from megasamplers._values import shown
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.assembler import micro_batches
from megasamplers.loading.calculator import check_sizes, check_updated, live_calculator
from megasamplers.loading.loader import ResumableLoader
from megasamplers.sampling.cursor import Pass
from megasamplers.sampling.sampler import cursor_of

try:
    import megatron.core  # noqa: F401
except ImportError as error:
    raise ImportError(
        'This integration needs Megatron Core. Install the extra megasamplers[megatron]: pip install ".[megatron]"'
    ) from error

__all__ = ["ExternalIterator", "external_iterator"]


def external_iterator(loader: ResumableLoader) -> ExternalIterator:
    """This rank's micro-batches, for ever, with `save_state` and `restore_state`."""
    return ExternalIterator(loader)


class ExternalIterator(Iterator[Any]):
    """Hands out micro-batches as they are loaded, and checks each step against Megatron's micro-batch calculator."""

    def __init__(self, loader: ResumableLoader) -> None:
        if not isinstance(loader, ResumableLoader):
            raise SamplerConfigError(f"loader={shown(loader)} must be a ResumableLoader. build_dataloader makes one.")
        self.loader, self._sampler = loader, loader.batch_sampler
        self._cursor = cursor_of(self._sampler, planned=False)
        self._micro_batches = micro_batches(loader)
        self._pass: Pass | None = None
        self._step_start: int | None = None  # While a step has been handed out in part.

    def __next__(self) -> Any:
        self._follow_loader()
        if self._step_start is None:
            start = cursor_of(self._sampler).step_start
            self._check_step(start)
            self._step_start = start
        batch, _, ends_step = next(self._micro_batches)
        self._pass, self._step_start = self._cursor.last_pass, None if ends_step else self._step_start
        return batch

    def save_state(self) -> dict[str, Any]:
        """The loader's state at the last step that was handed out whole. It is the same on all ranks."""
        self._follow_loader()
        return cursor_of(self._sampler).state(self._step_start)

    def restore_state(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Goes on from what `save_state` gave, or from the contents of any rank's file that Megatron wrote it to."""
        wrapped = isinstance(state, Mapping) and "dataloader_state_dict" in state
        self.loader.load_state_dict(state["dataloader_state_dict"] if wrapped else state, strict)

    def _follow_loader(self) -> None:
        latest = self._cursor.last_pass
        if latest is None:  # It has been moved by a seek, a load or a failure.
            self._micro_batches, self._pass, self._step_start = micro_batches(self.loader), None, None
        elif self._pass is not None and latest is not self._pass:
            raise SamplerConfigError(
                "Something else has read from this external_iterator's loader, so each would miss batches.\n"
                "Build one loader for each iterator, such as each model chunk's."
            )

    def _check_step(self, start: int) -> None:
        calculator = live_calculator(self.loader)
        if calculator is None:
            return
        # Like Megatron's own, a sampler with no global batch size leaves it to Megatron to group the micro-batches.
        with_steps = self._cursor.plan.steps_given
        check_sizes(calculator, self._sampler, start, with_steps)
        if with_steps:
            check_updated(calculator, start)  # The schedule that is calling has already asked it how many to pull.
        if cursor_of(self._sampler).plan.epoch_end == "short":
            raise SamplerConfigError(
                "With drop_last=False an epoch ends in a short step, but Megatron pulls and counts whole ones.\n"
                "Set drop_last=True or pad_samples_to_global_batch_size=True."
            )
