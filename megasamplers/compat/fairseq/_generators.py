"""Batch generators that are both infinibatch iterators and fairseq epoch iterators."""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from megasamplers._values import shown, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.sampling.sampler import cursor_of
from megasamplers.sampling.state import read_plan

_ENDLESS = 819_200_000  # fairseq needs a length. This is torchscale's.


class BaseBatchGen(Iterator[Any]):
    """torchscale's base class: one endless epoch over the checkpointable iterator that `_build_iter` puts in `_iter`.

    A subclass's constructor calls `super().__init__()`, and then `_build_iter()`. It is then both an
    infinibatch iterator and a fairseq epoch iterator, and loads the checkpoints of torchscale's class.

    >>> class Numbers(BaseBatchGen):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self._build_iter()
    ...
    ...     def _build_iter(self):
    ...         self._iter = LoaderBatchGen(build_dataloader(range(4), {"name": "sequential", "micro_batch_size": 2}))
    >>> next(Numbers().next_epoch_itr()).tolist()
    [0, 1]
    """

    _iter: Any = None

    def __init__(self) -> None:
        self._iter = None
        self.epoch = self.next_epoch_idx = 1
        self.sharded_checkpoint = self.should_close_after_finished = True

    def _build_iter(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} has to define _build_iter(), which sets self._iter.")

    def _move_to_tensor(self, batch: Any) -> Any:
        """`batch` with its NumPy arrays copied into tensors. An empty one becomes {}, which fairseq skips."""
        return {} if isinstance(batch, Sized) and len(batch) == 0 else _with_tensors(batch)

    @property
    def iterator(self) -> Any:
        """What `_build_iter` made. Before that, it raises NotImplementedError."""
        if self._iter is None:
            raise NotImplementedError(f"{type(self).__name__} is used before it is built. Call _build_iter() first.")
        return self._iter

    # infinibatch's CheckpointableIterator

    def __iter__(self) -> Iterator[Any]:
        return self.iterator

    def __next__(self) -> Any:
        return next(self.iterator)

    def getstate(self) -> Any:
        """The iterator's place, for `setstate`."""
        return self.iterator.getstate()

    def setstate(self, value: Any) -> None:
        """Goes on from what `getstate` gave, or with None from the start."""
        self.iterator.setstate(value)

    def close(self) -> None:
        """Closes the iterator, which stops its workers."""
        self.iterator.close()

    # fairseq's epoch iterator

    def __len__(self) -> int:
        return _ENDLESS

    @property
    def first_batch(self) -> Any:
        """The text "DUMMY", which tells fairseq to take the first real batch."""
        return "DUMMY"

    def next_epoch_itr(
        self, shuffle: bool = True, fix_batches_to_gpus: bool = False, set_dataset_epoch: bool = True
    ) -> BaseBatchGen:
        """This object itself. The arguments are fairseq's, and have no effect."""
        return self

    def end_of_epoch(self) -> bool:
        """False, because the one epoch never ends."""
        return False

    def state_dict(self) -> Any:
        """`getstate()`, with the `epoch` that fairseq reads from a checkpoint."""
        state = self.getstate()
        return {"epoch": self.epoch, **state} if state and isinstance(state, dict) else state

    def load_state_dict(self, state_dict: Any) -> None:
        """`setstate`, under fairseq's name."""
        self.setstate(state_dict)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'not built yet' if self._iter is None else type(self._iter).__name__})"


with contextlib.suppress(ImportError):
    from infinibatch.iterators import CheckpointableIterator

    CheckpointableIterator.register(BaseBatchGen)  # Its stages check their source's type.


class LoaderBatchGen(BaseBatchGen):
    """The batches of a ResumableLoader or a DispatchLoader, pass after pass. An evaluation loader gives one pass.

    Its state is exact after any batch, made of JSON types if the loader's is, and equal on all ranks.

    Args:
        loader: A ResumableLoader or a DispatchLoader.

    Raises:
        SamplerConfigError: For any other loader.
        StateMismatchError: From a load, also if the state is from inside a step, where no batch ends now.

    >>> batches = LoaderBatchGen(build_dataloader(range(4), {"name": "sequential", "micro_batch_size": 2}))
    >>> [next(batches).tolist() for _ in range(3)]
    [[0, 1], [2, 3], [0, 1]]
    """

    def __init__(self, loader: Any) -> None:
        from megasamplers.dispatch.loader import DispatchLoader
        from megasamplers.loading.loader import ResumableLoader

        if not isinstance(loader, ResumableLoader | DispatchLoader):
            raise SamplerConfigError(f"loader={shown(loader)} must be a ResumableLoader or a DispatchLoader.")
        super().__init__()
        self.loader, self.sharded_checkpoint = loader, False
        self._build_iter()

    def _build_iter(self) -> None:
        self._iter = self._cursor = _Cursor(self.loader)

    def __len__(self) -> int:
        return len(self.loader) if self._cursor.one_pass else _ENDLESS

    def next_epoch_itr(
        self, shuffle: bool = True, fix_batches_to_gpus: bool = False, set_dataset_epoch: bool = True
    ) -> BaseBatchGen:
        """This object itself. An evaluation starts again."""
        if self._cursor.one_pass:  # fairseq asks again for each validation.
            self.setstate(None)
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.loader!r})"


class _Cursor(Iterator[Any]):
    """A loader as a checkpointable iterator.

    infinibatch saves state after any batch, but a sampler's state is that of its last complete step. So this one also
    holds how much was read beyond that, and reads past it again. It counts what means the same on any layout: a
    ResumableLoader's samples, or the batches that a DispatchLoader takes from its own loader.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._sampler = getattr(loader, "batch_sampler", None)  # None for a DispatchLoader.
        self.one_pass = self._sampler is not None and cursor_of(self._sampler).from_zero
        self._batches: Any = None
        self._step, self._beyond = self._saved_step(), 0
        self._initial = self.getstate()

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._read()
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except BaseException:
            self.close()  # The generator is dead. The next call starts another, at the batch that failed.
            raise

    def _read(self) -> Iterator[Any]:
        step, beyond, to_skip, empty_passes = self._saved_step(), 0, self._beyond_step(), 0
        while empty_passes < 2:  # A DispatchLoader that resumes at the end of a pass may have one.
            empty_passes += 1
            for batch in self._loader:
                before, step, empty_passes = step, self._saved_step(), 0
                if self._sampler is None:
                    read = self._loader.batches_per_round
                    beyond = beyond + read if step == before else 0
                else:
                    read = self._sampler.consumed_samples - before - beyond
                    beyond = self._sampler.consumed_samples - step
                to_skip = to_skip - read if to_skip > 0 else -1
                if to_skip < 0:
                    self._step, self._beyond = step, beyond
                    yield batch
            if self.one_pass:
                return

    def _saved_step(self) -> Any:
        """A value that changes whenever the loader's own state does."""
        if self._sampler is not None:
            return cursor_of(self._sampler).step_start
        state = self._loader.state_dict()
        if isinstance(state["loader"], dict) and "consumed_samples" in state["loader"]:
            return state["epoch"], state["skip"], state["loader"]["consumed_samples"]
        return object()  # Over any other loader, the state is new after each batch.

    def _beyond_step(self) -> int:
        return self._beyond if self._saved_step() == self._step else 0  # The loader may have been moved directly.

    def getstate(self) -> dict[str, Any]:
        state, beyond = self._loader.state_dict(), self._beyond_step()
        if beyond and self._sampler is not None:  # With the layout of the step in progress.
            state = cursor_of(self._sampler).state(reached=self._step + beyond)
        return {"loader": state, "beyond_step": beyond}

    def setstate(self, state: Any) -> None:
        state = self._initial if state is None else state
        if not isinstance(state, Mapping) or not {"loader", "beyond_step"} <= state.keys():
            raise StateMismatchError(
                f"{shown(state)} is not a LoaderBatchGen's state, which has loader and beyond_step."
            )
        beyond = whole("beyond_step", state["beyond_step"])
        if beyond and not self._ends_a_batch(state["loader"], beyond):
            raise StateMismatchError(
                f"The state was saved inside a step (beyond_step={beyond}), where no batch of this loader ends.\n"
                "Resume with the earlier micro_batch_size and ranks, or repeat that step: set beyond_step to 0."
            )
        self._loader.load_state_dict(state["loader"])
        self.close()
        self._step, self._beyond = self._saved_step(), beyond

    def _ends_a_batch(self, saved: Any, beyond: int) -> bool:
        if self._sampler is None:
            return beyond % self._loader.batches_per_round == 0
        trial = copy.copy(self._sampler)
        trial.load_state_dict(saved)
        plan, start = cursor_of(trial).plan, trial.consumed_samples
        return read_plan(saved, plan.order).deals_like(plan, start) and plan.ends_a_batch(start, start + beyond)

    def close(self) -> None:
        """Stops the workers and keeps the place."""
        if self._batches is not None:
            self._batches.close()
        self._batches = None
        if self._sampler is not None:
            self._loader.stop_workers()  # Persistent workers too: infinibatch's prefetch process couldn't use them.


def _with_tensors(node: Any) -> Any:
    import torch

    if isinstance(node, np.ndarray):
        return torch.tensor(node)
    if isinstance(node, dict):
        converted = copy.copy(node) if isinstance(node, OrderedDict) else {}  # The copy keeps its attributes.
        converted.update({key: _with_tensors(value) for key, value in node.items()})
        return converted
    if isinstance(node, list | tuple):
        items: Any = map(_with_tensors, node)
        if hasattr(node, "_fields"):
            return type(node)(*items)
        return list(items) if isinstance(node, list) else tuple(items)
    return node
