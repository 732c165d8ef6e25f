"""Tells what kind of checkpoint a folder is, and finds the state in it without running anything that it names."""

from __future__ import annotations

import io
import re
from pathlib import Path

from megasamplers.errors import SamplerConfigError
from megasamplers.runs.checkpoint import MAX_PICKLE, attributes_of, read_checkpoint
from megasamplers.runs.megatron import MegatronCheckpoint, from_arguments, from_bridge

_TRACKER = "latest_checkpointed_iteration.txt"
_COMMON = "common_state/"  # In Megatron's torch_dist format, all that isn't a tensor is one entry.


def read_folder(folder: Path) -> Path | dict[str, object] | MegatronCheckpoint:
    """The file with a Trainer's state, or else what each `LoaderState` gave to be saved, or else Megatron's record."""
    if (file := folder / "sampler_state.json").is_file():  # Hugging Face's.
        return file
    entries = _entries(folder)
    states = {name.removesuffix(".bytes"): {"bytes": entries[name]} for name in entries if not name.startswith(_COMMON)}
    if (file := folder / "meta.pt").is_file() and not states:  # Lightning's.
        return file
    if (folder / "trainer_state.json").is_file():
        raise SamplerConfigError(
            f"{folder} has no sampler_state.json. Give a checkpoint that SamplerTrainerMixin saved."
        )
    if states:
        return dict(states)
    if is_distributed(folder) and not any((folder / name).is_file() for name in ("metadata.json", "common.pt")):
        raise SamplerConfigError(
            f"{folder} holds no LoaderState. Save the loader through one, or give the config and consumed_samples=N."
        )
    return _megatrons(_latest_iteration(folder), None) if (folder / _TRACKER).is_file() else _megatrons(folder, entries)


def is_distributed(folder: Path) -> bool:
    return (folder / ".metadata").is_file()


def _entries(folder: Path) -> dict[str, object]:
    """Those that may hold state, if torch.distributed.checkpoint wrote the folder. Each is a small checkpoint."""
    if not is_distributed(folder):
        return {}
    found, places = {}, attributes_of(read_checkpoint(str(folder / ".metadata"))).get("storage_data")
    for key, place in places.items() if isinstance(places, dict) else ():
        name = str(attributes_of(key).get("fqn"))
        if name.rpartition(".")[2] == "bytes" or name.startswith(_COMMON):
            place = attributes_of(place)
            try:
                with open(file := folder / Path(place["relative_path"]).name, "rb") as stream:
                    stream.seek(place["offset"])
                    entry = stream.read(min(place["length"], MAX_PICKLE))
            except (OSError, KeyError, TypeError, ValueError) as error:
                raise SamplerConfigError(f"{folder} is damaged or incomplete: {error}.") from None
            found[name] = read_checkpoint(str(file), io.BytesIO(entry))
    return found


def _latest_iteration(path: Path) -> Path:
    """`path` is what --save names."""
    latest = (path / _TRACKER).read_text(errors="replace").strip()
    folder = path / (f"iter_{int(latest):07d}" if re.fullmatch(r"[0-9]{1,18}", latest) else "release")
    if not folder.is_dir():
        raise SamplerConfigError(f"{path / _TRACKER} names no iteration that is there. Give an iter_* folder.")
    return folder


def _megatrons(folder: Path, entries: dict[str, object] | None) -> MegatronCheckpoint:
    """`folder` is one iteration's, and `entries` are its own if they have been read."""
    # Bridge keeps what a loader saves beside its checkpoints.
    file = folder.resolve().parent / "energon" / folder.resolve().name / "train_dataloader_dprank000.pt"
    saved = read_checkpoint(str(file)) if file.is_file() else None
    if isinstance(saved, dict) and (state := saved.get("dataloader_state_dict")) is not None:
        return from_bridge(state)
    files = [*folder.glob("common.pt"), *sorted(folder.glob("mp_rank_*/model_optim_rng.pt"))]
    if not files and not is_distributed(folder):
        if any(folder.glob("*.distcp")):
            raise SamplerConfigError(f"{folder} has no .metadata, so its save never finished. Give an earlier one.")
        raise SamplerConfigError(
            f"{folder} is not a checkpoint of Megatron, Hugging Face's Trainer or torch.distributed.checkpoint.\n"
            "Give the file or folder of one step's checkpoint, or the folder that Megatron's --save names."
        )
    if files:
        common = read_checkpoint(str(files[0]))
    else:
        entries = _entries(folder) if entries is None else entries
        shards = next((value for name, value in entries.items() if name.startswith(_COMMON)), 0)
        common = shards[0] if isinstance(shards, list) and shards else None
    if not isinstance(common, dict) or not (arguments := attributes_of(common.get("args"))):
        raise SamplerConfigError(f"{folder} holds neither Megatron-LM's arguments nor our state. Give the config.")
    return from_arguments(arguments, common.get("iteration"), folder)
