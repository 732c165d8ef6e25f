"""Random lives of a corpus of shards, beside a slow and obvious account of its tokens."""

import json
import random
import shutil
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.corpus.account import standing
from megasamplers.orders.base import as_skipping
from tests.support.shards import APART, write_unique

LENGTHS, STEP, EVERY = (3, 5, 8, 16, 24), 12, 11


@dataclass
class Shard:
    number: int
    tokens: int
    source: str | None
    format: str
    given: int = 0  # Tokens.
    unseen: set = field(default_factory=set)  # In its present epoch.
    is_done: bool = False

    def begin_epoch(self):
        """All but one token are inputs. Which one isn't depends on how the shard is listed."""
        self.unseen, self.is_done = {self.number * APART + token for token in range(self.tokens)}, False

    def left(self, length):
        return 0 if self.is_done else (len(self.unseen) - 1) // length


class Life:
    def __init__(self, folder, seed):
        self.folder, self.random, self.shards = folder, random.Random(seed), {}
        self.formats = ["megatron"] if seed % 2 else ["megatron", "datatrove", "llmc", "npy"]
        self.as_prefixes, self.state, self.skips, self.trained = bool(seed % 2), None, [], []
        self.weights, self.length, self.longer_rows = {"a": 1, "b": 2, "c": 1}, 8, "join"
        self._sizes = self.random.sample(range(25, 900), 60)
        for source in "aabbbc":
            self.add(source)

    def add(self, source):
        number = len(self.shards) + 1
        self.shards[number] = Shard(number, self._sizes.pop(), source, self.random.choice(self.formats))
        self.shards[number].begin_epoch()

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
        if self.random.random() < 0.4:
            self.length, self.longer_rows = pick(LENGTHS), pick(["join", "join", "restart"])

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
        data |= {"seq_length": self.length, "longer_rows": self.longer_rows}
        return {"name": "corpus", "global_batch_size": STEP, "layout": "contiguous", **data}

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
        for batch in in_order:  # A prefix's documents are shuffled, and they have 37 tokens.
            follows = batch["labels"] == batch["tokens"] + 1
            assert (follows | (batch["labels"] % APART % 37 == 0)).all()
        return loader, [row for batch in in_order for row in batch["tokens"].tolist()]

    def take(self, row):
        (number,) = {token // APART for token in row}
        shard, peers = self.shards[number], [self.shards[n] for n in self.listed(self.source_of(number))]
        assert shard.source, "a removed shard gave a row"
        if not any(peer.left(self.length) for peer in peers):
            for peer in peers:
                assert len(peer.unseen) - 1 < max(LENGTHS), "a row's worth of tokens was lost"
                peer.begin_epoch()
        assert shard.left(self.length), "a shard began another epoch while one had rows left"
        assert len({*row} & shard.unseen) == self.length, "a token came twice in one epoch"
        shard.given, shard.unseen = shard.given + self.length, shard.unseen - {*row}
        shard.is_done = not shard.left(self.length)

    def live(self, caplog):
        config, steps = self.config(), self.random.randrange(1, 8)
        caplog.clear()
        loader, rows = self.run(config, steps, self.skips)
        if "begin their next epoch early" in caplog.text:
            assert self.longer_rows == "restart"
            account = getattr(loader.batch_sampler.order, "order", loader.batch_sampler.order).account
            for shard in (account.shards[place] for place, *_, gives_up in account.edits[-1].sizes if gives_up):
                next(one for one in self.shards.values() if one.tokens == shard.content.tokens).begin_epoch()
        for row in rows:
            self.take(row)
        if not self.as_prefixes:
            counts = Counter(self.shards[row[0] // APART].source for row in rows)
            for name, weight in self.weights.items():
                assert abs(counts[name] - len(rows) * weight / sum(self.weights.values())) <= 4
        return config, loader, rows


def origins(order, start, stop):
    """For some of the positions: the shard, its epoch, and the row's place in that."""
    where, indices = np.arange(start * EVERY, stop, EVERY), getattr(order, "order", order).indices
    found = zip(order.take(where).tolist(), order.sample_epochs(where).tolist(), strict=True)
    return [(indices.shard_of(index)[0], epoch, indices.recipe_of(index, epoch).ranges) for index, epoch in found]


@pytest.mark.parametrize("seed", range(16))
def test_every_shard_gives_each_token_once_an_epoch_through_any_edits(tmp_path, monkeypatch, caplog, seed):
    monkeypatch.setattr(standing, "LANES", 8)  # So that these small sources have lanes, and of changing lengths.
    life, position, past = Life(tmp_path, seed), 0, []

    def keep(loader, rows):
        past.extend(origins(loader.batch_sampler.order, len(past), loader.consumed_samples))
        life.state, life.trained = json.dumps(loader.state_dict()), life.trained + rows

    for _ in range(14):
        config, loader, rows = life.live(caplog)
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

        assert loader.consumed_tokens == sum(map(len, life.trained))
        for name, progress in loader.progress().items() if not life.as_prefixes else ():
            own = [life.shards[number] for number in life.listed(name)]
            size = sum((shard.tokens - 1) // life.length * life.length for shard in own)
            assert progress["epochs"] == sum(shard.given for shard in own) / size
        for _ in range(life.random.randrange(4)):
            life.edit()

    # The last order still knows every step, and where each row was.
    order = loader.batch_sampler.order
    core = getattr(order, "order", order)
    assert origins(order, 0, loader.consumed_samples) == past
    for place in range(0, loader.consumed_samples, 3 * EVERY):
        shard, epoch, ranges = past[place // EVERY]
        assert order.position_of(int(order.take([place])[0]), epoch) == place
        (count,) = core.indices.counts_holding(shard, epoch, ranges)
        assert core.position_of_count(shard, count) == as_skipping(order).uncut(place)
