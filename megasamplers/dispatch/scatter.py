"""Sends each rank of a group its own Python object, with the tensors in it as raw bytes."""

from __future__ import annotations

import contextlib
import io
import pickle
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megasamplers.ranks import wire_of

_SIGN_OF_LIFE = 0.5  # Seconds. Well under any group's timeout.


class Parcel(NamedTuple):
    """A pickle with its tensors taken out, so that they travel without being copied."""

    pickled: bytes
    tensors: list[torch.Tensor]

    @classmethod
    def pack(cls, value: Any) -> Parcel:
        stream = io.BytesIO()
        packer = _Packer(stream)
        packer.dump(value)
        return cls(stream.getvalue(), packer.tensors)


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> int | bytes | None:
        if not isinstance(value, torch.Tensor):
            return None
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
            return pickle.dumps(value)  # These are more than a shape, a dtype and bytes.
        self.tensors.append(value.detach().resolve_conj().resolve_neg().contiguous())
        return len(self.tensors) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: Parcel, place: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(parcel.pickled))
        self._tensors, self._place = parcel.tensors, place

    def persistent_load(self, key: int | bytes) -> torch.Tensor:
        return self._place(self._tensors[key] if isinstance(key, int) else pickle.loads(key))


class _Failure(NamedTuple):
    error: Exception
    trace: str


class Scatter:
    """The line from a group's first rank to each of its ranks. With no process group, that is one rank."""

    def __init__(self, group: dist.ProcessGroup | None, rank: int, size: int) -> None:
        self._group, self._rank, self._size = group, rank, size

    def __call__(
        self, produce: Callable[[], list[Any]], device: torch.device | None = None, non_blocking: bool = False
    ) -> Any:
        """Runs `produce` on the first rank and returns item r of its result on rank r. Its error is raised on all."""
        if self._size == 1 and device is None:
            return produce()[0]
        if self._rank == 0:
            try:
                parcels = [Parcel.pack(value) for value in produce()]
            except Exception as error:
                self._send([Parcel.pack(_portable(error))] * (self._size - 1))
                raise
            self._send(parcels[1:])
            parcel = parcels[0]
        else:
            parcel = self._receive()
        device = device or torch.device("cpu")
        non_blocking = non_blocking and device.type != "cpu"  # Nothing would wait for a copy from a GPU to the host.
        value = _Unpacker(parcel, lambda tensor: tensor.to(device, non_blocking=non_blocking)).load()
        if isinstance(value, _Failure):
            raise value.error from RuntimeError(f"The rank that reads failed:\n{value.trace}")
        return value

    # Every message has three parts: a length, a label of that length, and the tensors that the label describes.
    # NCCL pairs a batch of sends with a batch of receives only, so both sides make one batch of each part.

    def _send(self, parcels: list[Parcel]) -> None:
        labels = [pickle.dumps((one.pickled, [(tuple(t.shape), t.dtype) for t in one.tensors])) for one in parcels]
        self._send_parts(
            [[torch.tensor([len(label)], device="cpu")] for label in labels],
            [[torch.frombuffer(bytearray(label), dtype=torch.uint8)] for label in labels],
            [parcel.tensors for parcel in parcels],
        )

    def _send_parts(self, *parts: list[list[torch.Tensor]]) -> None:
        """A part has a list of tensors for each rank after the first."""
        batches = [  # They hold each buffer until it has gone.
            [
                dist.P2POp(dist.isend, _as_bytes(tensor).to(wire_of(self._group)), group=self._group, group_peer=rank)
                for rank, tensors in enumerate(part, start=1)
                for tensor in tensors
                if tensor.numel()
            ]
            for part in parts
        ]
        _complete(*batches)

    def _receive(self) -> Parcel:
        while not (length := int(self._receive_part([((1,), torch.int64)])[0].item())):  # 0 is a sign of life.
            pass
        pickled, layouts = pickle.loads(self._receive_part([((length,), torch.uint8)])[0].cpu().numpy().tobytes())
        return Parcel(pickled, self._receive_part(layouts))

    def _receive_part(self, layouts: list[tuple[tuple[int, ...], torch.dtype]]) -> list[torch.Tensor]:
        tensors = [torch.empty(shape, dtype=dtype, device=wire_of(self._group)) for shape, dtype in layouts]
        buffers = [_as_bytes(tensor) for tensor in tensors if tensor.numel()]
        _complete([dist.P2POp(dist.irecv, buffer, group=self._group, group_peer=0) for buffer in buffers])
        return tensors

    @contextlib.contextmanager
    def keeping_alive(self) -> Iterator[None]:
        """For slow work inside `produce`: the waiting ranks hear from the first before their group times out."""
        if self._size == 1:
            yield
            return
        done, device = threading.Event(), torch.empty(0, device=wire_of(self._group)).device

        def signal() -> None:
            torch.get_device_module(device).set_device(device)  # Each thread has a current device of its own.
            while not done.wait(_SIGN_OF_LIFE):
                self._send_parts([[torch.zeros(1, dtype=torch.int64, device="cpu")]] * (self._size - 1))

        (thread := threading.Thread(target=signal, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _complete(*batches: list[dist.P2POp]) -> None:
    for work in [work for batch in batches if batch for work in dist.batch_isend_irecv(batch)]:
        work.wait()


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Backends lack some dtypes, but all send bytes. A contiguous tensor of one element may have any stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _portable(error: Exception) -> _Failure:
    """Many exceptions don't survive pickling, and the other ranks must hear of those too."""
    trace = "".join(traceback.format_exception(error))
    try:
        return _Failure(pickle.loads(pickle.dumps(error)), trace)
    except Exception:
        return _Failure(RuntimeError(f"{type(error).__name__}: {error}"), trace)
