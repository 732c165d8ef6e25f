"""What an output folder already holds, and so which inputs are new.

Each pair has a record in a hidden folder, which a corpus passes over. A record is written before its pair and counts
only while that is there. So a kill leaves no pair without one, and deleting a pair is all it takes to make it again.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from megasamplers._files import read_tree
from megasamplers.errors import SamplerConfigError
from megasamplers.tokenizing.encoding import Encoder
from megasamplers.tokenizing.inputs import Input
from megasamplers.tokenizing.reading import Digests, digests_of
from megasamplers.tokenizing.tokenizer import load_tokenizer

HIDDEN = ".tokenize"


class CopyError(Exception):
    """An input holds the same as another, and would be trained on twice."""


class Record(NamedTuple):
    input: str
    place: str
    size: int | None
    version: str | None
    content: str
    start: str
    text_key: str | None  # A text file has none.
    eod: int


class Output:
    """Raises SamplerConfigError if the folder's pairs were made with another tokenizer or end token."""

    def __init__(self, folder: Path, encoder: Encoder, key: str) -> None:
        self.folder, self._key, self._eod = folder, key, encoder.eod
        self._records = folder / HIDDEN / "pairs"
        self._done = {name: self._read(name) for name in self._names()}
        self._alike = {name: each for name, each in self._done.items() if each.text_key in (key, None)}
        self._originals = {each.content: (each.place, each.input) for each in self._alike.values()}
        self._absent: dict[str, str] = {}  # By how they begin, the pairs whose inputs may have moved.
        # A copy and not a digest, because how the library spells a tokenizer changes with its version.
        copy, tokenizer = folder / HIDDEN / "tokenizer.json", encoder.tokenizer.to_str()
        if not self._done:
            _write(copy, tokenizer)
        elif load_tokenizer(str(copy.absolute())).to_str() != tokenizer:
            raise SamplerConfigError(
                f"{folder} was made with another tokenizer.\nGive --tokenizer {copy}, or another --output."
            )
        if others := {record.eod for record in self._done.values()} - {encoder.eod}:
            raise SamplerConfigError(
                f"The documents in {folder} end with token {min(others)}, and not {encoder.eod}.\nGive --eod-token "
                f"{min(others)}, or another --output."
            )

    def sort_out(self, inputs: list[Input], say: Callable[[str], None]) -> list[Input]:
        """The inputs that may be new, with names that are free."""
        places = {record.place: name for name, record in self._done.items()}
        for input in inputs:
            if input.place in places:
                self._check_unchanged(input, places[input.place])
        unknown = [input for input in inputs if input.place not in places]
        given = {input.place for input in inputs}
        self._absent = {each.start: name for name, each in self._alike.items() if each.place not in given}
        # Those that look like copies are read now, which costs less than finding out when they have been tokenised.
        sizes = Counter([*(record.size for record in self._done.values()), *(input.size for input in unknown)])
        names = Counter([*self._done, *(input.name for input in unknown)])
        new, taken = [], {name.casefold() for name in self._done}
        for input in unknown:
            try:
                if sizes[input.size] > 1 or names[input.name] > 1:
                    self.check_new(input, digests_of(input, self._key))
            except CopyError as copy:
                say(str(copy))
                continue
            new.append(input._replace(name=self._free_name(input, taken)))
            taken.add(new[-1].name.casefold())
        return new

    def check_new(self, input: Input, digests: Digests) -> None:
        """Raises CopyError for a copy, and SamplerConfigError for an input that was moved and changed too."""
        place, label = self._originals.setdefault(digests.content, (input.place, input.label))
        if place != input.place:
            raise CopyError(f"Passing over {input.label}, which holds the same as {label}.")
        if name := self._absent.get(digests.start):
            raise SamplerConfigError(
                f"{input.label} begins as {self._done[name].input} did, so it seems to have changed since "
                f"{self.folder / name}.bin was made from it.\nPut only new documents in a new file. If it is other "
                "text, give both inputs in one command, or another --output."
            )

    def record(self, input: Input, digests: Digests) -> None:
        key = None if input.kind == "text" else self._key
        record = Record(input.label, input.place, input.size, input.version, *digests, key, self._eod)
        _write(self._records / f"{input.name}.json", json.dumps(record._asdict()))

    def sizes(self) -> list[int]:
        """The bytes of tokens in each pair."""
        return [(self.folder / f"{name}.bin").stat().st_size for name in self._names()]

    def _names(self) -> list[str]:
        names = (str(file.relative_to(self._records))[:-5] for file in self._records.rglob("*.json") if file.is_file())
        return list(filter(self._has, names))

    def _check_unchanged(self, input: Input, name: str) -> None:
        record, pair = self._done[name], self.folder / name
        if record.text_key not in (self._key, None):
            raise SamplerConfigError(
                f"{pair}.bin was made from {input.label} with --text-key {record.text_key}.\nGive that, or "
                "another --output."
            )
        if input.version and (input.size, input.version) == (record.size, record.version):
            return
        if (digests := digests_of(input, self._key)).content != record.content:
            raise SamplerConfigError(
                f"{input.label} has changed since {pair}.bin was made from it.\nRestore it, and put new documents in a "
                f"new file. If no run has trained on it, you can delete {pair}.bin and {pair}.idx to make them again."
            )
        self.record(input._replace(name=name), digests)  # Only its date is new. Next time it needn't be read.

    def _free_name(self, input: Input, taken: set[str]) -> str:
        above = Path(input.label).absolute().parts[1 : -1 - input.name.count("/")]
        longer = [f"{part.lstrip('.') or '_'}/{input.name}" for part in above[-1:]]
        choices = (input.name, *longer, f"{input.name}-{input.place[:12]}")
        name = next(name for name in choices if name.casefold() not in taken)
        has_record = (self._records / f"{name}.json").exists()
        if self._has(name) or (os.path.lexists(self.folder / f"{name}.bin") and not has_record):
            raise SamplerConfigError(
                f"{self.folder / name}.bin is there already, and {self.folder / HIDDEN} has no record of it.\nMove it "
                "away, or give another --output."
            )
        return name

    def _has(self, name: str) -> bool:
        return all((self.folder / f"{name}{suffix}").exists() for suffix in (".bin", ".idx"))

    def _read(self, name: str) -> Record:
        path = self._records / f"{name}.json"
        try:
            return Record(**read_tree(path))
        except (TypeError, SamplerConfigError):
            raise SamplerConfigError(
                f"{path} is damaged. Delete {self.folder / name}.idx to make both again."
            ) from None


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".partial").open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
    except OSError as error:
        raise SamplerConfigError(f"Can't write {path}: {error.strerror}.") from None
