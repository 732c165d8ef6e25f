"""Tries whether a model keeps the documents of a row apart. One that doesn't gives no sign of it by itself."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import send_to_device

from megasamplers.datasets.padded import IGNORED
from megasamplers.datasets.seeded import seeded
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.transformers.rows import holds_documents

_LENGTH, _TRIALS = 4, 6  # The tokens in each of the trial row's three documents, and the changes to each outer one.
_TEXT_KEYS = ("input_ids", "labels", "position_ids", "seq_idx", "use_cache", "cu_seq_lens_", "max_length_")
_REMEDY = (
    "Use a model that finds the edges in position_ids, such as Llama, or give each document a row of its own. For "
    "text that may run on across documents, use a ChunkedDataset without reset_position_ids."
)
_passed: WeakKeyDictionary[torch.nn.Module, set[bool]] = WeakKeyDictionary()  # With cu_seq_lens, or without.


def takes(model: torch.nn.Module, key: str) -> bool:
    parameters = inspect.signature(model.forward).parameters
    return key in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def check_edges(trainer: Any, dataset: Any, batch: Any) -> None:
    """A collective, for a loop's first batch: a sharded model runs on all processes or on none, and all must stop."""
    if not (isinstance(batch, Mapping) and all(torch.is_tensor(batch.get(k)) for k in ("input_ids", "position_ids"))):
        return
    model, has_edges = trainer.model, "cu_seq_lens_q" in batch
    tried = _passed.setdefault(model, set())
    only_text = all(key.startswith(_TEXT_KEYS) for key in batch)  # As another library's collator packs it.
    packed = holds_documents(dataset) or (only_text and bool((batch["position_ids"][..., 1:] == 0).any()))
    if not _on_any(trainer, packed and has_edges not in tried):
        return
    name = type(trainer.accelerator.unwrap_model(model)).__name__
    try:
        with _undisturbed(model, trainer.args.device):
            leaks = _leaks(model, send_to_device(dict(batch), trainer.args.device))
    except (TypeError, ValueError) as error:
        raise SamplerConfigError(f"{name} can't take a row of several documents: {error}\n{_REMEDY}") from error
    if _on_any(trainer, leaks):
        raise SamplerConfigError(
            f"{name} doesn't keep the documents of a row apart: changing one changed the next one's logits.\n{_REMEDY}"
        )
    tried.add(has_edges)


def _on_any(trainer: Any, value: bool) -> bool:
    return bool(trainer.accelerator.gather(torch.tensor([int(value)], device=trainer.args.device)).any())


def _leaks(model: torch.nn.Module, batch: dict[str, Any]) -> bool:
    """Watches the middle one of three documents.

    Any neighbour may change its rounding, as when experts get other numbers of tokens. A later document can change
    nothing else, so it shows how much is rounding.
    """
    known = torch.cat([batch["input_ids"].flatten(), batch["input_ids"].new_tensor([0, 1])]).unique()
    places = torch.arange(3 * _LENGTH, device=known.device)

    def middle(changed: int, trial: int) -> torch.Tensor:
        shift = (places // _LENGTH == changed) * (trial % (len(known) - 1) + 1)
        inputs = _trial_row(batch, known[(places + shift) % len(known)][None], places)
        outputs = model(**{key: value for key, value in inputs.items() if key != "labels" or takes(model, key)})
        values = outputs.values() if isinstance(outputs, Mapping) else outputs
        tensors = [each for each in ([outputs] if torch.is_tensor(outputs) else values) if torch.is_tensor(each)]
        by_token = [each[0, _LENGTH : 2 * _LENGTH] for each in tensors if each.shape[:2] == (1, len(places))]
        return (by_token or tensors)[0]  # A fused loss has no logits, but only the middle document has labels.

    usual = middle(-1, 0)
    earlier, later = ([float((middle(side, n) - usual).abs().mean()) for n in range(_TRIALS)] for side in (0, 2))
    scale = float(usual.abs().mean())
    # The floor is for kernels that round by a token's place. The cap is for models that really do look ahead.
    return min(earlier) > min(max(4 * max(later), 5e-7 * scale), 0.1 * scale)


def _trial_row(batch: dict[str, Any], tokens: torch.Tensor, places: torch.Tensor) -> dict[str, Any]:
    """A row with the keys of `batch`, since a model may find the edges in any of them."""
    document, positions = places // _LENGTH, (places % _LENGTH)[None]
    row = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    for key in (key for key in batch if key not in row and key != "shift_labels"):
        value = batch[key]
        if key.startswith("cu_seq_lens_"):
            value = value.new_tensor(range(0, len(places) + 1, _LENGTH))
        elif key.startswith("max_length_"):
            value = _LENGTH
        elif key == "seq_idx":
            value = document[None].to(value.dtype)
        elif key == "attention_mask" and value.ndim == 4:
            seen = ((document == document[:, None]) & (places <= places[:, None]))[None, None]
            value = ~seen * value.min().clamp(max=-1e4) if value.is_floating_point() else seen.to(value.dtype)
        elif torch.is_tensor(value) and value.shape == batch["input_ids"].shape:
            labels = tokens.masked_fill((document != 1) | (positions == 0), IGNORED)
            value = labels if key == "labels" else value[:1, places % value.shape[1]]
        elif torch.is_tensor(value) and value.ndim:
            value = value[:1]
        row[key] = value
    return row


@contextlib.contextmanager
def _undisturbed(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """No dropout and no gradients inside, and afterwards the same modes, buffers and random generators."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= 2**20  # Larger ones are quantised weights or tables, and a copy might not fit.
    ]
    devices = [] if device.type == "cpu" else [device]
    with seeded(0), torch.random.fork_rng(devices, enabled=bool(devices), device_type=device.type), torch.no_grad():
        try:
            model.eval()
            yield
        finally:
            for module, training in modes:
                module.training = training
            for module, name, buffer, before in buffers:
                if not buffer.is_meta and not torch.equal(buffer, before):
                    buffer.resize_as_(before).copy_(before)
                setattr(module, name, buffer)
