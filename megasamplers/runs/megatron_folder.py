"""Finds the arguments in a checkpoint folder of Megatron-LM or Bridge, without running anything that it names."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from megasamplers.errors import SamplerConfigError
from megasamplers.runs.checkpoint import attributes_of, read_checkpoint
from megasamplers.runs.distributed import entries, is_distributed, loader_states

_TRACKER = "latest_checkpointed_iteration.txt"


def may_be_megatrons(path: Path) -> bool:
    """Any folder may, but a distributed checkpoint needs the files that Megatron adds to one."""
    marked = any((path / name).is_file() for name in ("metadata.json", "common.pt"))
    return path.is_dir() and (not is_distributed(path) or (marked and not loader_states(path)))


def iteration_folder(path: Path) -> Path:
    """`path` is what --save names, or one iteration's folder in it."""
    if not (path / _TRACKER).is_file():
        return path
    latest = (path / _TRACKER).read_text(errors="replace").strip()
    folder = path / (f"iter_{int(latest):07d}" if re.fullmatch(r"[0-9]{1,18}", latest) else "release")
    if not folder.is_dir():
        raise SamplerConfigError(f"{path / _TRACKER} names no iteration that is there. Give an iter_* folder.")
    return folder


def bridges_state(folder: Path) -> Any:
    """Bridge keeps what a loader saves beside its checkpoints."""
    file = folder.resolve().parent / "energon" / folder.resolve().name / "train_dataloader_dprank000.pt"
    saved = read_checkpoint(str(file)) if file.is_file() else None
    return saved.get("dataloader_state_dict") if isinstance(saved, dict) else None


def saved_arguments(folder: Path) -> tuple[dict[str, Any], Any]:
    """Megatron-LM's arguments, and the iteration."""
    files = [*folder.glob("common.pt"), *sorted(folder.glob("mp_rank_*/model_optim_rng.pt"))]
    if not files and not is_distributed(folder):
        if any(folder.glob("*.distcp")):
            raise SamplerConfigError(f"{folder} has no .metadata, so its save never finished. Give an earlier one.")
        raise SamplerConfigError(
            f"{folder} is not a checkpoint of Megatron, Hugging Face's Trainer or torch.distributed.checkpoint.\n"
            "Give the file or folder of one step's checkpoint, or the folder that Megatron's --save names."
        )
    common = read_checkpoint(str(files[0])) if files else _common_state(folder)
    if not isinstance(common, dict) or not (arguments := attributes_of(common.get("args"))):
        raise SamplerConfigError(f"{folder} holds neither Megatron-LM's arguments nor our state. Give the config.")
    return arguments, common.get("iteration")


def _common_state(folder: Path) -> Any:
    """In the torch_dist format, all that isn't a tensor is one entry."""
    shards = next(iter(entries(folder, lambda name: name.startswith("common_state/")).values()), None)
    return shards[0] if isinstance(shards, list) and shards else None
