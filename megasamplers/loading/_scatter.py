"""Sends each rank of a group its own Python object, with the tensors in it as raw bytes."""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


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

    def unpack(self, place: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        return _Unpacker(self, place).load()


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
        value = parcel.unpack(lambda tensor: tensor.to(device or "cpu", non_blocking=non_blocking and bool(device)))
        if isinstance(value, _Failure):
            raise value.error from RuntimeError(f"The rank that reads failed:\n{value.trace}")
        return value

    def _send(self, parcels: list[Parcel]) -> None:
        sending: list[tuple[Any, torch.Tensor]] = []  # Holds each buffer until it has gone.
        for rank, parcel in enumerate(parcels, start=1):
            label = pickle.dumps((parcel.pickled, [(tuple(tensor.shape), tensor.dtype) for tensor in parcel.tensors]))
            length = torch.tensor([len(label)], device="cpu")
            for part in (length, torch.frombuffer(bytearray(label), dtype=torch.uint8), *parcel.tensors):
                if part.numel():
                    data = _as_bytes(part).to(wire_of(self._group))
                    sending.append((dist.isend(data, group=self._group, group_dst=rank), data))
        for work, _ in sending:
            work.wait()

    def _receive(self) -> Parcel:
        length = self._receive_tensor((1,), torch.int64).item()
        pickled, layouts = pickle.loads(self._receive_tensor((int(length),), torch.uint8).cpu().numpy().tobytes())
        return Parcel(pickled, [self._receive_tensor(shape, dtype) for shape, dtype in layouts])

    def _receive_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=wire_of(self._group))
        if tensor.numel():
            dist.recv(_as_bytes(tensor), group=self._group, group_src=0)
        return tensor


def wire_of(group: dist.ProcessGroup | None) -> str:
    """The kind of device that a group's backend sends from, read from a text like "cpu:gloo,cuda:nccl"."""
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in kinds else kinds[0]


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
