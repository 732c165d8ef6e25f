"""A ResumableLoader as the data iterator of Megatron-LM's `--dataloader-type external`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, overload

from megasamplers._values import shown
from megasamplers.compat.megatron_lm import global_args, unwrapped_state
from megasamplers.config.megatron import Job
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.assembler import micro_batches
from megasamplers.loading.loader import ResumableLoader
from megasamplers.megatron_data.calculator import (
    check_sizes,
    check_updated,
    live_calculator,
    split_of,
)
from megasamplers.ranks import megatron_state
from megasamplers.sampling.plan import Pass
from megasamplers.sampling.sampler import control_of
from megasamplers.sampling.steps import ceil_div


@overload
def external_iterator(loader: ResumableLoader) -> ExternalIterator: ...
@overload
def external_iterator(loader: None) -> None: ...
def external_iterator(loader: ResumableLoader | None) -> ExternalIterator | None:
    """This rank's micro-batches, for ever, with `save_state` and `restore_state`.

    Args:
        loader: What `build_dataloader` made. None, for a rank or a split that has no dataset, gives None.

    Raises:
        SamplerConfigError: As an ExternalIterator does.

    >>> iterator = external_iterator(build_dataloader(range(4), {"name": "sequential", "micro_batch_size": 2}))
    >>> [next(iterator).tolist() for _ in range(3)]
    [[0, 1], [2, 3], [0, 1]]
    """
    return None if loader is None else ExternalIterator(loader)


def forgotten_resume(iteration: int) -> SamplerConfigError:
    return SamplerConfigError(
        f"Megatron goes on from iteration {iteration}, but the external_iterator is at sample 0, so the data would "
        "start again.\nCall restore_state, or build its loader with Megatron's consumed_samples. If this is meant, "
        "set loader.check_calculator = False."
    )


class ExternalIterator(Iterator[Any]):
    """Hands out micro-batches as they are loaded, and checks each step against Megatron's micro-batch calculator.

    Args:
        loader: A ResumableLoader that nothing else reads from.

    Raises:
        SamplerConfigError: For another loader. From `next`, if Megatron's batch sizes differ, or if Megatron has
            resumed and the loader has not.

    >>> config = {"name": "sequential", "micro_batch_size": 2}
    >>> first, resumed = (ExternalIterator(build_dataloader(range(4), config)) for _ in range(2))
    >>> next(first).tolist()
    [0, 1]
    >>> resumed.restore_state(first.save_state())
    >>> next(resumed).tolist()
    [2, 3]
    """

    is_save_state_rank_independent = True
    """Tells Bridge that one rank's file serves any number of ranks."""

    def __init__(self, loader: ResumableLoader) -> None:
        if not isinstance(loader, ResumableLoader):
            raise SamplerConfigError(f"loader={shown(loader)} must be a ResumableLoader. build_dataloader makes one.")
        self.loader, self._sampler = loader, loader.batch_sampler
        self._cursor = control_of(self._sampler, planned=False)
        self._micro_batches = micro_batches(loader)
        self._pass: Pass | None = None
        self._step_start: int | None = None  # While a step has been handed out in part.
        self._has_begun = False

    @property
    def batch_sampler(self) -> Any:
        """The loader's, which is where `check_ranks_agree` looks."""
        return self._sampler

    def __len__(self) -> int:
        """The micro-batches in one pass over the loader. Megatron's --full-validation asks."""
        cursor = control_of(self._sampler)
        this = cursor.running or cursor.next_pass()
        layout = cursor.plan.layout
        return ceil_div(this.stop - this.start, layout.round) if layout.whole_steps else len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        if not self._has_begun:
            self._catch_up()
        self._follow_loader()
        if self._step_start is None:
            start = control_of(self._sampler).step_start
            self._check_step(start)
            self._step_start = start
        batch, _, ends_step = next(self._micro_batches)
        self._pass, self._step_start = self._cursor.last_pass, None if ends_step else self._step_start
        return _sliceable(batch)

    def save_state(self) -> dict[str, Any]:
        """The loader's state at the last step that was handed out whole. It is the same on all ranks."""
        self._follow_loader()
        return control_of(self._sampler).state(self._step_start)

    def restore_state(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Goes on from what `save_state` gave, or from the contents of any rank's file that Megatron wrote it to."""
        self.loader.load_state_dict(unwrapped_state(state), strict)

    def _catch_up(self) -> None:
        """Megatron-LM puts its own loaders where the checkpoint left off, and takes an external one as it is."""
        args, behind = global_args(), 0
        if getattr(args, "iteration", 0) and self.loader.consumed_samples == 0 and self.loader.check_calculator:
            if live_calculator(self.loader) and Job(vars(args), args.iteration).position:
                raise forgotten_resume(args.iteration)
            if split_of(self.loader.dataset) == "valid" and not (args.full_validation or args.skip_train):
                behind = args.consumed_valid_samples
        self._has_begun = True
        if behind and self._cursor.from_zero:  # It can't seek.
            for _ in range(behind // control_of(self._sampler).plan.layout.round % len(self)):
                next(self)
        elif behind:
            self.loader.consumed_samples = behind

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
        if control_of(self._sampler).plan.epoch_end == "short":
            raise SamplerConfigError(
                "With drop_last=False an epoch ends in a short step, but Megatron pulls and counts whole ones.\n"
                "Set drop_last=True or pad_samples_to_global_batch_size=True."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.loader!r})"


def _sliceable(batch: Any) -> Any:
    """Context parallelism cuts all of a batch along the sequence, so our values for whole rows get that axis."""
    if not (isinstance(batch, dict) and (state := megatron_state())):
        return batch
    tokens = next((batch[key] for key in ("loss_mask", "tokens", "input_ids", "labels") if key in batch), None)
    if state.get_context_parallel_world_size() > 1 and getattr(tokens, "ndim", 0) == 2:
        for key in ("is_padding", "dataset_id"):
            if getattr(batch.get(key), "shape", None) == tokens.shape[:1]:  # type: ignore[union-attr]
                batch[key] = batch[key][:, None].expand_as(tokens).contiguous()
    return batch
