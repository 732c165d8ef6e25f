"""Feeds a whole process group from a loader that only its first rank reads."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from megasamplers._values import flag, shown, whole
from megasamplers.dispatch.reader import Position, Reader, samplers_of
from megasamplers.dispatch.scatter import Scatter
from megasamplers.dispatch.shares import Share, SliceFn, deal, split, whole_share
from megasamplers.dispatch.shuffles import checked
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.loading.batches import count_rows
from megasamplers.ranks import NoGroupYetError, data_parallel_group, find_ranks, megatron_state
from megasamplers.sampling.samplers import TokenBudgetSampler

__all__ = ["DispatchLoader"]

_VERSION = 1


class _Status(NamedTuple):
    """What every message repeats, so that any rank can answer len() and state_dict() on its own."""

    epoch: int
    position: Position
    next_length: int | None


class _Message(NamedTuple):
    status: _Status
    share: Share | None
    last: bool
    remainder: int


class DispatchLoader:
    """Reads `loader` on the first rank of `group`, and sends each rank its share: by default, a batch in turn.

    Construction, iteration, `set_epoch` and `load_state_dict` are collective: all ranks of the group make the same
    calls, and an error on the reader is raised on all. `len()` and `state_dict()` are local and equal on all ranks.

    Batches are cut along the first dimension of tensors, arrays and lists, inside dicts, tuples, lists and dataclasses.
    Other values go to every rank. The last batches of a pass are cut into equal shares and filled up, unless they are
    ragged, differ in size or come from a token budget: those go whole, and other ranks get filler batches. Filler comes
    from the start of the pass, or from its last batches if the loader has a `state_dict`. Slices of a split batch may
    differ by one row. A batch with no rows is skipped, so `len()` may be too high.

    After a `break`, a list or a DataLoader over an indexable dataset starts again. Streams and loaders with state go
    on. After an error in a stream, or in another library's loader with state, load state before looping again.

    Args:
        loader: Any iterable of batches. Ranks other than the first may pass None.
        group: A process group or a DeviceMesh. By default Megatron's data-parallel group, or else the world.
        split_batches: Each rank gets a slice of every batch.
        replicate: Each rank gets all of every batch, as tensor-parallel peers need.
        drop_last: Drops a last round that would leave a rank without data, which is otherwise filled with repeated
            rows. By default, as the loader's own says.
        skip_batches: Reads and discards this many rounds, in the first pass only. A round gives each rank a batch.
        slice_fn: Cuts out a share, on the reader: `slice_fn(batch, rows: slice, process_index=, num_processes=)`.
        device: Where tensors arrive. "cuda" is the current GPU. With None, on the CPU, or in a lone process untouched.
        non_blocking: For the copy to that device.
        sharded: Says that the loader holds one share of the data, and that other groups read the others.

    Attributes:
        end_of_dataloader: Whether the batch that the caller holds is the last of the pass.
        remainder: In the last round, the real rows of all ranks together. Otherwise -1.
        real_rows: This rank's rows that aren't filler.

    Raises:
        SamplerConfigError: For a bad argument, a missing process group, or a loader that is already split by rank.

    >>> loader = DispatchLoader([[0, 1], [2]])
    >>> [(batch, loader.end_of_dataloader) for batch in loader]
    [([0, 1], False), ([2], True)]
    """

    def __init__(
        self,
        loader: Iterable[Any] | None,
        *,
        group: Any = None,
        split_batches: bool = False,
        replicate: bool = False,
        drop_last: bool | None = None,
        skip_batches: int = 0,
        slice_fn: SliceFn | None = None,
        device: torch.device | str | int | None = None,
        non_blocking: bool = False,
        sharded: bool = False,
    ) -> None:
        self._group, rank, self._size = _find_group(group)
        self._scatter = Scatter(self._group, rank, self._size)
        self._split, self._replicate = flag("split_batches", split_batches), flag("replicate", replicate)
        if self._replicate and (self._split or slice_fn is not None):
            raise SamplerConfigError("replicate=True sends whole batches. Drop it, or split_batches and slice_fn.")
        if slice_fn is not None and not callable(slice_fn):
            raise SamplerConfigError(f"slice_fn={shown(slice_fn)} must be a function or None.")
        self._slice_fn, self.batches_per_round = slice_fn, 1 if self._split or self._replicate else self._size
        self._device, self._non_blocking = _device(device), flag("non_blocking", non_blocking)
        self.end_of_dataloader, self.remainder, self.real_rows = False, -1, 0
        self._running: object | None = None
        self._running_length: int | None = None

        def start_reading() -> list[_Status]:
            _check_loader(loader, self._size, self._replicate or flag("sharded", sharded))
            self._drop_last = flag("drop_last", getattr(loader, "drop_last", False) if drop_last is None else drop_last)
            # Cutting a token budget's batches anew could take one over the budget.
            self._recut = not any(isinstance(one, TokenBudgetSampler) for one in samplers_of(loader))
            self._reader = Reader(
                loader,
                self.batches_per_round,
                skip=whole("skip_batches", skip_batches) * self.batches_per_round,
                min_rows=(self._size if self._split else 1) if self._drop_last else None,
                keep_filler=self._size > 1 and not (self._drop_last or self._replicate),
            )
            return self._statuses(self._reader.start)

        self._reads = rank == 0
        self._status: _Status = self._scatter(start_reading)

    def __iter__(self) -> Iterator[Any]:
        if self._group is None and self._size != _find_group(None)[2]:
            raise SamplerConfigError("This DispatchLoader was built before the process group. Build it afterwards.")
        self._end_pass()
        this_pass = self._running = object()
        self._running_length = self._status.next_length
        self.end_of_dataloader, self.remainder, self.real_rows = False, -1, 0
        # Python closes a pass that a script still holds after it has emptied the modules, `sys` among our globals.
        failure, exiting = None, sys.is_finalizing
        try:
            while self._running is this_pass and not self.end_of_dataloader:
                try:
                    message = self._scatter(self._next_messages, self._device, self._non_blocking)
                except BaseException as error:
                    failure = error
                    raise
                status, share, self.end_of_dataloader, self.remainder = message
                self._status = (
                    _with_saved(status, self._status.position.saved) if status.position.saved == b"" else status
                )
                if share is not None:
                    self.real_rows = share.real_rows
                    yield share.batch
        finally:
            if self._running is this_pass and not exiting():
                self._end_pass(failure)

    def __len__(self) -> int:
        """The batches that each rank gets in the running pass, or else in the next."""
        length = self._running_length if self._running else self._status.next_length
        if length is None:
            raise TypeError("This DispatchLoader has no len(), because its loader has none.")
        return length

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._status.epoch

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of `epoch`. Naming the current one changes nothing, so it is safe after a resume."""
        epoch = whole("epoch", epoch)
        if epoch != self.epoch:
            self._end_pass()
            self._status = self._scatter(lambda: self._statuses(self._reader.set_epoch(epoch, self._status.position)))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, whatever has been read ahead. It loads on a group of any size."""
        epoch, position, _ = self._status
        batches, skip, inner = position.batches, position.skip, position.loader_state()
        state = {"version": _VERSION, "epoch": epoch, "batches": batches, "skip": skip, "loader": inner}
        return state | ({"shuffle": dict(position.shuffle)} if position.shuffle else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Ends any running pass and goes on from the reader's `state`, or raises on all ranks and changes nothing."""

        def seek() -> list[_Status]:
            epoch, position = _read_state(state)
            with self._scatter.keeping_alive():  # A loader may replay its data to load a state.
                self._reader.seek(epoch, position, self._status.position)
            return self._statuses(self._reader.start)

        self._status = self._scatter(seek)
        self._running, self.end_of_dataloader, self.remainder = None, False, -1

    def _end_pass(self, failure: BaseException | None = None) -> None:
        """Never communicates, because the garbage collector ends abandoned passes when it likes."""
        if self._reads and self._running and not self.end_of_dataloader:
            self._reader.stop(self.epoch, self._status.position, failure)
        self._running = None

    def _statuses(self, position: Position) -> list[_Status]:
        return [_Status(self._reader.epoch, position, self._reader.next_length(position))] * self._size

    def _next_messages(self) -> list[_Message]:
        # Otherwise a reader that hangs should make the others time out.
        with self._scatter.keeping_alive() if self._reader.must_replay else contextlib.nullcontext():
            (batches, position), last = self._reader.read()
        status = self._statuses(position)[0]
        if position.saved and position.saved == self._status.position.saved:  # Every rank has it, and it may be large.
            status = _with_saved(status, b"")
        if not batches:
            return [_Message(status, None, last, -1)] * self._size
        filler = (self._reader.filler or batches) if last and not self._drop_last else None
        if self._replicate:
            shares = [whole_share(batches[0])] * self._size
        elif self._split:
            shares = split(batches[0], self._size, filler, self._slice_fn)
        else:
            shares = deal(batches, self._size, filler, self._slice_fn, self._recut)
        return [_Message(status, share, last, sum(map(count_rows, batches)) if last else -1) for share in shares]

    def __repr__(self) -> str:
        place = f"epoch={self.epoch}, {self._status.position.batches} batches delivered"
        return f"{type(self).__name__}({'reading for' if self._reads else 'one of'} {self._size} ranks, {place})"


def _with_saved(status: _Status, saved: bytes | None) -> _Status:
    return status._replace(position=status.position._replace(saved=saved))


def _find_group(group: Any) -> tuple[dist.ProcessGroup | None, int, int]:
    if isinstance(group, DeviceMesh):  # Any one dimension will do, as with `replicate` for tensor-parallel peers.
        group = group.get_group() if group.ndim == 1 else data_parallel_group(group)
    if group is None and dist.is_available() and dist.is_initialized():
        group = megatron.get_data_parallel_group() if (megatron := megatron_state()) else dist.group.WORLD
    try:
        rank, size, _ = find_ranks(None, None, group)
    except NoGroupYetError:
        raise SamplerConfigError(
            "The launcher started several processes, but there is no process group to dispatch over. "
            "Call torch.distributed.init_process_group first."
        ) from None
    return group, rank, size


def _device(device: torch.device | str | int | None) -> torch.device | None:
    """Without an index, as in "cuda", it stays so: each batch goes to the device that is current by then."""
    try:
        if device is None:
            return None
        named = torch.device(device)
        module = getattr(torch, named.type, None)
        if named.index is None and hasattr(module, "is_available") and module.is_available():  # type: ignore[union-attr]
            return named
        return torch.empty(0, device=named).device
    except (RuntimeError, TypeError, AssertionError) as error:  # The last is how a CPU build refuses CUDA.
        reason = str(error).partition("\n")[0]
        raise SamplerConfigError(f"device={shown(device)} can't be used: {reason}") from None


def _check_loader(loader: Any, size: int, has_peers: bool) -> None:
    if isinstance(loader, str | Mapping) or not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise SamplerConfigError(f"loader={shown(loader)} must be an iterable of batches on the group's first rank.")
    readers = dist.get_world_size() // size if has_peers and dist.is_available() and dist.is_initialized() else 1
    for sampler in samplers_of(loader):
        for name in ("data_parallel_size", "num_replicas"):
            if (shards := getattr(sampler, name, 1)) > readers:
                raise SamplerConfigError(
                    f"The loader's {type(sampler).__name__} has {name}={shards}, but only {readers} of those shares "
                    f"would be read and the rest lost.\nBuild it as rank 0 with {name}=1. If each share has a group "
                    "and a reader of its own, pass that group with sharded=True."
                )


def _read_state(state: Any) -> tuple[int, Position]:
    keys = ("version", "epoch", "batches", "skip", "loader")
    if isinstance(state, Mapping) and state.get("version", _VERSION) != _VERSION:
        raise StateMismatchError(
            f"The state has version={shown(state['version'])}, and this release reads {_VERSION}. Upgrade megasamplers."
        )
    if not isinstance(state, Mapping) or set(state) - {"shuffle"} != set(keys):
        raise StateMismatchError(f"state={shown(state)} is not a DispatchLoader's, which has {', '.join(keys)}.")
    try:
        epoch, batches, skip = (whole(key, state[key]) for key in ("epoch", "batches", "skip"))
    except SamplerConfigError as error:
        raise StateMismatchError(f"The state is damaged: {error}") from None
    saved = None if state["loader"] is None else pickle.dumps(state["loader"])
    return epoch, Position(batches, skip, saved, shuffle=checked(state.get("shuffle")))
