"""The rehearsal's dataset: windows of bytes, from text or from a SyntheticDataset."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import Dataset

from megasamplers._files import read_text
from megasamplers._values import flag, shown, whole
from megasamplers.errors import SamplerConfigError

if TYPE_CHECKING:
    from megasamplers.rehearse.settings import Data

_MAX_FILE_BYTES = 256 * 2**20


class Corpus(Dataset[dict[str, Any]]):
    """Each sample carries its own index, so that a rank can tell what it was really given."""

    def __init__(self, samples: int, seq_length: int, text: str = "", spec: Any = None) -> None:
        self._samples, self._seq_length, self._text, self._synthetic = samples, seq_length, text.encode(), None
        if spec is not None:
            from megasamplers.datasets.synthetic import SyntheticDataset

            self._synthetic = SyntheticDataset(spec, samples)

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not 0 <= index < self._samples:
            raise IndexError(f"Sample {index} is outside a corpus of {self._samples} samples.")
        window = self._window(index)
        tokens = np.frombuffer(window, np.uint8).astype(np.int64)
        loss_mask = np.arange(self._seq_length) < _length(window)
        sample = {"index": index, "tokens": tokens[:-1], "labels": tokens[1:], "loss_mask": loss_mask}
        return sample | {"position_ids": np.arange(self._seq_length)}

    @staticmethod
    def collate_fn(samples: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        """Arrays cross from a worker in a pipe. Tensors would each take shared memory, which is slower at this size."""
        return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}

    def rows_in(self, micro_batch: dict[str, np.ndarray]) -> list[int]:
        """What a rank records of each row."""
        return micro_batch["index"].tolist()

    @property
    def lengths(self) -> list[int]:
        """For the token budget."""
        return [_length(self._window(index)) for index in range(self._samples)]

    def _window(self, index: int) -> bytes:
        start, size = index * self._seq_length, self._seq_length + 1  # The last byte is only a label.
        if self._synthetic is None:
            return self._text[start : start + size]
        return np.resize(_raw_bytes(self._synthetic[index]), size).tobytes()


def _length(window: bytes) -> int:
    """A sample ends at its last space, so lengths vary as they do in real data."""
    last_space = window.rfind(b" ")
    return last_space if last_space > 0 else len(window) - 1


def _raw_bytes(node: Any) -> np.ndarray:
    if isinstance(node, torch.Tensor):
        return node.reshape(-1).view(torch.uint8).numpy()
    return np.concatenate([_raw_bytes(child) for child in (node.values() if isinstance(node, dict) else node)])


def read_corpus(data: Data) -> tuple[str, dict[str, Any]]:
    """What to call the data, and the arguments of its Corpus. They are JSON types, so ranks need no other file."""
    samples = whole("data.max_samples", data.max_samples, 1, 2**20)
    seq_length = whole("data.seq_length", data.seq_length, 1, 2**12)
    if (spec := _synthetic_spec(data.synthetic, seq_length)) is not None:
        if data.path is not None:
            raise SamplerConfigError("data.path and data.synthetic are both set. Keep one of the two.")
        return "synthetic data", {"samples": samples, "seq_length": seq_length, "spec": spec}
    name, text = ("CPython's documentation", _python_docs()) if data.path is None else (data.path, _read(data.path))
    text = text[: samples * seq_length + 1]
    size = len(text.encode())
    if size <= seq_length:
        raise SamplerConfigError(
            f"data.path={shown(name)} is too short: its {size} bytes don't fill one sample of "
            f"data.seq_length={seq_length}. Give a file of 4 kB or more."
        )
    return name, {"samples": min(samples, (size - 1) // seq_length), "seq_length": seq_length, "text": text}


def _read(path: str) -> str:
    if not path:
        raise SamplerConfigError("data.path='' names no file. Give a text file, or leave it out.")
    try:
        text = read_text(path, _MAX_FILE_BYTES)
    except SamplerConfigError as error:
        raise SamplerConfigError(f"data.path: {error}\nGive a text file. Its first 100 kB are plenty.") from None
    if not text.strip():
        raise SamplerConfigError(f"data.path={shown(path)} is empty. Give a text file of 4 kB or more.")
    if "\0" in text:
        raise SamplerConfigError(f"data.path={shown(path)} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def _python_docs() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise SamplerConfigError(
            "This Python was installed without its documentation. Set data.path=FILE or data.synthetic=true."
        ) from None
    return "\n".join(topics.values())


def _synthetic_spec(given: str | None, seq_length: int) -> Any:
    if given is None:
        return None
    with contextlib.suppress(SamplerConfigError):
        args = {"size": [seq_length + 1], "high": 256, "dtype": "uint8"}
        return {"tensor_factory": "randint", "args": args} if flag("data.synthetic", given) else None

    from megasamplers.datasets.spec import load_tree, parse_spec

    spec = load_tree("data.synthetic", given)
    parse_spec("data.synthetic", spec)  # Only so that an error names the setting.
    return spec
