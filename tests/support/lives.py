"""Shards that are edited at random, and a slow and obvious account of their tokens, which never asks the order."""

import random
import shutil
from collections import Counter
from dataclasses import dataclass, field

from tests.support.shards import APART, write_unique

LENGTHS, STEP = (3, 5, 8, 16, 24), 12


class WrongTokensError(AssertionError):
    """The loader has broken a promise."""


@dataclass
class Shard:
    number: int
    tokens: int
    source: str | None
    format: str
    spare: int = 1  # Tokens that are never an input. Which they are depends on how the shard is listed.
    given: int = 0  # Tokens.
    epoch: int = 0
    unseen: set = field(default_factory=set)  # In its present epoch.
    is_done: bool = False

    def begin_epoch(self):
        self.unseen, self.is_done = {self.number * APART + token for token in range(self.tokens)}, False
        self.epoch += 1

    def left(self, length):
        return 0 if self.is_done else (len(self.unseen) - self.spare) // length


class Life:
    """An odd seed begins with prefixes in `data_path`. Packed rows keep their length, and leave no token out."""

    def __init__(self, folder, seed, is_packed=False):
        self.folder, self.random, self.shards, self.is_packed = folder, random.Random(seed), {}, is_packed
        self.formats = ["megatron"] if seed % 2 else ["megatron", "datatrove", "llmc", "npy"][: 2 if is_packed else 4]
        self.as_prefixes, self.weights, self.length = bool(seed % 2), {"a": 1, "b": 2, "c": 1}, 8
        self.longer_rows, self.may_restart = "join", False
        self.urls = {}  # The folder's, for each source that is read through one.
        self._sizes = self.random.sample(range(25, 900), 875)
        for source in "aabbbc":
            self.add(source)

    def add(self, source):
        number, format = len(self.shards) + 1, self.random.choice(self.formats)
        self.shards[number] = Shard(number, self._sizes.pop(), source, format, spare=int(not self.is_packed))
        self.shards[number].begin_epoch()

    def listed(self, source=None):
        return [n for n, shard in self.shards.items() if shard.source and source in (None, self.source_of(n))]

    def source_of(self, number):
        return number if self.as_prefixes else self.shards[number].source

    def edit(self):
        pick = self.random.choice
        action = pick(["add", "remove", "back", "move", "convert", "weights", "list"])
        if action in ("add", "back") and len(self.listed()) > 6:  # A small corpus has many epochs.
            action = "remove"
        shard = self.shards[pick(self.listed())]
        has_company = sum(other.source == shard.source for other in self.shards.values()) > 1
        if action == "add":
            self.add(pick("abc"))
        elif action in ("remove", "move") and has_company:
            shard.source = pick("abc") if action == "move" else None
        elif action == "back" and (gone := [one for one in self.shards.values() if not one.source]):
            pick(gone).source = pick("abc")
        elif action == "convert":
            shard.format = pick(self.formats)
        elif action == "weights":
            self.weights = {name: self.random.randrange(4) for name in "ab"} | {"c": 1}
        elif action == "list" and self.formats == ["megatron"]:
            self.as_prefixes = not self.as_prefixes
        if self.random.random() < 0.4 and not self.is_packed:
            self.length = pick(LENGTHS)
            self.longer_rows = pick(["join", "join", "restart"]) if self.may_restart else "join"

    def config(self):
        """Every file is written anew, under another name."""
        shutil.rmtree(self.folder / "data", ignore_errors=True)
        folders = {name: f"{self.urls.get(name, self.folder)}/data/{name}" for name in self.random.sample("abc", 3)}
        paths = {}
        for number in self.random.sample(self.listed(), len(self.listed())):
            shard, name = self.shards[number], self.random.randrange(10**9)
            path, document = self.folder / f"data/{shard.source}/{name}", 2 + number % 7 if self.is_packed else 37
            write_unique(path, number, shard.tokens, shard.format, document)
            paths[f"{folders[shard.source]}/{name}"] = self.weights[shard.source]
        listed = [name for name in folders if self.weights[name] or name == "a"]  # At weight 0, b leaves the list.
        sources = {"sources": {n: folders[n] for n in listed}, "weights": {n: self.weights[n] for n in listed}}
        data = {"data_path": paths} if self.as_prefixes else sources
        data |= {"packing": "best_fit"} if self.is_packed else {"longer_rows": self.longer_rows}
        return {"name": "corpus", "global_batch_size": STEP, "layout": "contiguous", "seq_length": self.length, **data}

    def take(self, row):
        """A lost token shows too: its shard seems to have rows left when the next epoch begins."""
        numbers, length = {token // APART for token in row}, 1 if self.is_packed else self.length
        if len(numbers) > 1 or not numbers <= {*self.listed()} or not (self.is_packed or len(row) == length):
            raise WrongTokensError(f"{row} is no row of a shard that is listed")
        (number,) = numbers
        shard, peers = self.shards[number], [self.shards[n] for n in self.listed(self.source_of(number))]
        if not any(peer.left(length) for peer in peers):
            for peer in peers:
                peer.begin_epoch()
        if not shard.left(length) or len({*row} & shard.unseen) < len(row):
            due = sum(peer.left(length) for peer in peers) * length
            raise WrongTokensError(f"{row} came early, while {due} tokens of its source were still to come")
        shard.given, shard.unseen = shard.given + len(row), shard.unseen - {*row}
        shard.is_done = not shard.left(length)

    def take_in_any_order(self, rows):
        """A step of packed rows. It may hold the end of one epoch and the start of the next, so the unseen go first."""
        left = Counter(token for row in rows for token in row)
        while left:
            due = [token for token in left if token in self.shards[token // APART].unseen] or [min(left)]
            for number in {token // APART for token in due}:
                self.take([token for token in due if token // APART == number])
            left -= Counter(due)
