"""State knows which data it was saved over, and strict=False uses all of it that fits."""

import json
import logging

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, random_split

import megasamplers as ms
from tests.support.corpora import documents

SHUFFLED = {"name": "shuffled", "micro_batch_size": 2}


@pytest.fixture(scope="module")
def table():
    from datasets import Dataset

    return Dataset.from_dict({"id": range(60), "text": [f"row {n}" for n in range(60)]})


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Splits(Wrapper):
    def __len__(self):
        return len(self.inner["train"])


def state_over(dataset, config=SHUFFLED):
    return json.loads(json.dumps(ms.build_sampler(config, dataset, consumed_samples=10).state_dict()))


VIEWS = {
    "shuffle": lambda table, seed: table.shuffle(seed),
    "flattened": lambda table, seed: table.shuffle(seed).flatten_indices(),
    "train_test_split": lambda table, seed: table.train_test_split(10, seed=seed)["train"],
    "wrapped": lambda table, seed: ms.RandomSeedDataset(Wrapper(table.shuffle(seed))),
    "in a dict": lambda table, seed: Splits({"train": table.shuffle(seed)}),
    "concatenated": lambda table, seed: ConcatDataset([table, table.shuffle(seed)]),
    "random_split": lambda table, seed: random_split(range(60), [50, 10], torch.Generator().manual_seed(seed))[0],
    "in a corpus": lambda table, seed: ms.Corpus({"a": range(9), "b": table.shuffle(seed)}),
}


@pytest.mark.parametrize("name", VIEWS)
def test_another_view_is_refused_and_state_without_a_sample_loads(table, name):
    config = SHUFFLED | ({"name": "corpus"} if "corpus" in name else {})
    state = state_over(VIEWS[name](table, 1), config)
    ms.build_dataloader(VIEWS[name](table, 1), config).load_state_dict(state)
    with pytest.raises(ms.StateMismatchError, match="another view"):
        ms.build_dataloader(VIEWS[name](table, 2), config).load_state_dict(state)
    if "corpus" not in name:
        other = ms.build_dataloader(VIEWS[name](table, 2), config)
        other.load_state_dict(state_over(len(other.dataset)))
        assert other.consumed_samples == 10


def test_the_same_rows_load_in_another_format_with_other_columns_or_with_more_appended(table):
    def noisy(rows):
        return {"id": torch.rand(len(rows["id"]))}

    for same in (table.with_format("torch"), table.remove_columns("text"), table.with_transform(noisy), Wrapper(table)):
        ms.build_dataloader(same, SHUFFLED).load_state_dict(state_over(table))
    in_order = SHUFFLED | {"name": "sequential"}
    (longer := ms.build_dataloader(table, in_order)).load_state_dict(state_over(table.select(range(40)), in_order))
    assert next(iter(longer))["id"].tolist() == [10, 11]


def test_a_fingerprint_that_is_lost_or_hidden_is_refused(table):
    rows, other = (ms.ChunkedDataset(documents(30), 4, seed=seed) for seed in (0, 1))
    with pytest.warns(UserWarning, match="hides the get_in_epoch"):
        wrapped = [ms.build_dataloader(Subset(one, range(len(rows))), SHUFFLED) for one in (rows, other)]
    for loader, state in (
        (wrapped[0], state_over(rows)),
        (wrapped[1], wrapped[0].state_dict()),
        (ms.build_dataloader(list(table), SHUFFLED), state_over(table)),
    ):
        with pytest.raises(ms.StateMismatchError):
            loader.load_state_dict(state)


def test_a_subclass_whose_getitem_would_be_bypassed_is_refused():
    rows = type("Own", (ms.ChunkedDataset,), {"__getitem__": lambda self, index: 0})(documents(30), 4)
    for use in (lambda: ms.build_dataloader(rows, SHUFFLED), lambda: ms.Corpus({"a": rows})):
        with pytest.raises(ms.SamplerConfigError, match="Override get_in_epoch"):
            use()


def random_on(size, data=800, state=None, **config):
    config = {"name": "random", "micro_batch_size": 2, "data_parallel_size": size} | config
    samplers = [ms.build_sampler(config, data, data_parallel_rank=rank) for rank in range(size)]
    for sampler in samplers if state else ():
        sampler.load_state_dict(state, strict=False)
    return samplers


def test_without_strict_state_that_fits_is_used_in_silence(caplog):
    first = random_on(4)
    seen = [index for sampler in first for _, batch in zip(range(50), sampler, strict=False) for index in batch]
    with caplog.at_level(logging.WARNING, "megasamplers"):
        rest = [index for sampler in random_on(2, state=first[0].state_dict()) for batch in sampler for index in batch]
    assert (sorted(seen + rest), caplog.messages) == (list(range(800)), [])

    corpus, config = ms.Corpus({"a": ["a"] * 9, "b": ["b"] * 9}), {"name": "corpus", "micro_batch_size": 2}
    one, resumed = (ms.build_dataloader(corpus, config) for _ in range(2))
    one.reweight({"b": 1})
    next(iter(one))
    resumed.load_state_dict(one.state_dict(), strict=False)
    assert next(iter(resumed)) == ["b", "b"]


def test_without_strict_the_log_says_what_may_repeat(table, caplog):
    state = random_on(1, consumed_samples=100)[0].state_dict()
    caplog.clear()
    (sampler,) = random_on(1, state=state, seed=1)
    assert sampler.consumed_samples == 100
    assert "seed: 0 was saved" in caplog.text and "Up to 100 of the samples" in caplog.text
    state = random_on(2, table, consumed_samples=8)[0].state_dict()
    (sampler,) = random_on(1, table.shuffle(1), state)
    assert (sampler.order, "another view" in caplog.text) == (random_on(2, 60)[0].order, True)
