"""Random lives of a corpus of shards, beside a slow and obvious account of its tokens."""

import json
import random
import shutil
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.corpus import standing
from tests.support.shards import APART, write_unique

L, STEP = 8, 12


@dataclass
class Shard:
    tokens: int
    source: str | None
    format: str
    left: int = 0
    given: int = 0
    seen: set = field(default_factory=set)

    @property
    def rows(self):
        return (self.tokens - 1) // L


class Life:
    def __init__(self, folder, seed):
        self.folder, self.random, self.shards = folder, random.Random(seed), {}
        self.formats = ["megatron"] if seed % 2 else ["megatron", "datatrove", "llmc", "npy"]
        self.as_prefixes, self.state, self.skips, self.trained = bool(seed % 2), None, [], []
        self.weights = {"a": 1, "b": 2, "c": 1}
        for source in "aabbbc":
            self.add(source)

    def add(self, source):
        shard = Shard(self.random.randrange(3 * L, 40 * L), source, self.random.choice(self.formats))
        shard.left, self.shards[len(self.shards) + 1] = shard.rows, shard

    def listed(self, source=None):
        return [n for n, shard in self.shards.items() if shard.source and source in (None, self.source_of(n))]

    def source_of(self, number):
        return number if self.as_prefixes else self.shards[number].source

    def edit(self):
        pick, action = (
            self.random.choice,
            self.random.choice(["add", "remove", "back", "move", "convert", "weights", "list"]),
        )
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

    def config(self):
        """Every file is written anew, under another name."""
        shutil.rmtree(self.folder / "data", ignore_errors=True)
        paths = {}
        for number in self.random.sample(self.listed(), len(self.listed())):
            shard = self.shards[number]
            path = self.folder / "data" / shard.source / f"{self.random.randrange(10**9)}"
            paths[write_unique(path, number, shard.tokens, shard.format)] = self.weights[shard.source]
        folders = {name: str(self.folder / "data" / name) for name in self.random.sample("abc", 3)}
        data = {"data_path": paths} if self.as_prefixes else {"sources": folders, "weights": self.weights}
        return {"name": "corpus", "seq_length": L, "global_batch_size": STEP, "layout": "contiguous", **data}

    def run(self, config, steps, skips):
        ranks, size = self.random.choice([(1, 4), (2, 3), (3, 1), (4, 3)])
        by_rank = []
        for rank in range(ranks):
            keys = {"data_parallel_rank": rank, "data_parallel_size": ranks, "micro_batch_size": size}
            loader = ms.build_dataloader(None, config, skip_samples=skips, **keys)
            if self.state:
                loader.load_state_dict(json.loads(self.state))
            batches = loader.global_batches()
            by_rank.append([batch for _ in range(steps) for batch in next(batches).micro_batches])
        in_order = [batch for one_round in zip(*by_rank, strict=True) for batch in one_round]
        assert all((batch["labels"] == batch["tokens"] + 1).float().mean() > 0.5 for batch in in_order)
        return loader, [row for batch in in_order for row in batch["tokens"].tolist()]

    def take(self, row):
        (number,) = {token // APART for token in row}
        shard, peers = self.shards[number], [self.shards[n] for n in self.listed(self.source_of(number))]
        assert shard.source, "a removed shard gave a row"
        if not any(peer.left for peer in peers):
            for peer in peers:
                peer.left, peer.seen = peer.rows, set()
        assert shard.left, "a shard began another epoch while one had rows left"
        assert len({*row} - shard.seen) == L, "a token came twice in one epoch"
        shard.left, shard.given, shard.seen = shard.left - 1, shard.given + 1, shard.seen | {*row}

    def live(self):
        config, steps = self.config(), self.random.randrange(1, 12)
        loader, rows = self.run(config, steps, self.skips)
        for row in rows:
            self.take(row)
        if not self.as_prefixes:
            counts = Counter(self.shards[row[0] // APART].source for row in rows)
            for name, weight in self.weights.items():
                assert abs(counts[name] - len(rows) * weight / sum(self.weights.values())) <= 4
        return config, loader, rows


def origins(order, start, stop):
    """The shard, row and epoch at each position."""
    where, core = np.arange(start, stop), getattr(order, "order", order)
    found = zip(order.take(where).tolist(), order.sample_epochs(where).tolist(), strict=True)
    return [(*core.shard_of(index), epoch) for index, epoch in found]


@pytest.mark.parametrize("seed", range(16))
def test_every_shard_gives_each_token_once_an_epoch_through_any_edits(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(standing, "LANES", 8)  # So that these small sources have lanes, and of changing lengths.
    life, position, past = Life(tmp_path, seed), 0, []

    def keep(loader, rows):
        past.extend(origins(loader.batch_sampler.order, len(past), loader.consumed_samples))
        life.state, life.trained = json.dumps(loader.state_dict()), life.trained + rows

    for _ in range(14):
        config, loader, rows = life.live()
        position += len(rows)
        keep(loader, rows)
        if life.random.random() < 0.3:  # The next step is bad, so the run goes back and skips it.
            _, rows = life.run(config, 2, life.skips)
            life.skips = [*life.skips, [position, position + STEP]]
            loader, kept = life.run(config, 1, life.skips)
            assert kept == rows[STEP:]
            for row in rows:
                life.take(row)
            position += 2 * STEP
            keep(loader, kept)

        assert loader.consumed_tokens == L * len(life.trained)
        for name, progress in loader.progress().items() if not life.as_prefixes else ():
            own = [life.shards[number] for number in life.listed(name)]
            assert progress["epochs"] == sum(shard.given for shard in own) / sum(shard.rows for shard in own)
        for _ in range(life.random.randrange(4)):
            life.edit()

    # The last order still knows every step, and where each row was.
    order = loader.batch_sampler.order
    assert origins(order, 0, len(past)) == past
    for place in range(0, len(past), 17):
        assert order.position_of(int(order.take([place])[0]), past[place][2]) == place
