"""Reads what isn't a tensor in a folder of `torch.distributed.checkpoint`, without running anything that it names."""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megasamplers.errors import SamplerConfigError
from megasamplers.runs.checkpoint import MAX_PICKLE, attributes_of, read_checkpoint


def is_distributed(folder: Path) -> bool:
    return (folder / ".metadata").is_file()


def entries(folder: Path, wanted: Callable[[str], bool]) -> dict[str, Any]:
    """The values of the wanted keys. Each is a small checkpoint of its own, whose place the metadata gives."""
    found, places = {}, attributes_of(read_checkpoint(str(folder / ".metadata"))).get("storage_data")
    for key, place in places.items() if isinstance(places, dict) else ():
        if wanted(name := str(attributes_of(key).get("fqn"))):
            place = attributes_of(place)
            try:
                with open(file := folder / Path(place["relative_path"]).name, "rb") as stream:
                    stream.seek(place["offset"])
                    entry = stream.read(min(place["length"], MAX_PICKLE))
            except (OSError, KeyError, TypeError, ValueError) as error:
                raise SamplerConfigError(f"{folder} is damaged or incomplete: {error}.") from None
            found[name] = read_checkpoint(str(file), io.BytesIO(entry))
    return found


def loader_states(folder: Path) -> dict[str, Any]:
    """What each `LoaderState` in it gave to be saved. Any other path has none."""
    found = entries(folder, lambda name: name.rpartition(".")[2] == "bytes") if is_distributed(folder) else {}
    return {name.removesuffix(".bytes"): {"bytes": value} for name, value in found.items()}
