"""Random lives of a corpus of shards, beside a slow and obvious account of its tokens."""

import json
from collections import Counter

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.corpus.account import standing
from megasamplers.orders.base import as_skipping
from tests.support.lives import STEP, Life
from tests.support.shards import APART

EVERY = 11


class LifeInOneProcess(Life):
    def __init__(self, folder, seed):
        super().__init__(folder, seed)
        self.state, self.skips, self.trained, self.may_restart = None, [], [], True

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


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed > 3)) for seed in range(16)])
def test_every_shard_gives_each_token_once_an_epoch_through_any_edits(tmp_path, monkeypatch, caplog, seed):
    monkeypatch.setattr(standing, "LANES", 8)  # So that these small sources have lanes, and of changing lengths.
    life, position, past = LifeInOneProcess(tmp_path, seed), 0, []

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
