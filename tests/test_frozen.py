"""Released orders keep their output, and released state keeps loading. Add to the fixtures; never change them."""

import json
from pathlib import Path

import pytest

import megasamplers as ms
from megasamplers.orders.saved import order_from_spec
from tests.support.samplers import KINDS, take


def records(name):
    return [json.loads(line) for line in (Path(__file__).parent / "fixtures" / name).read_text().splitlines()]


@pytest.mark.parametrize("record", records("orders.jsonl"), ids=lambda record: record["order"]["kind"])
def test_an_order_gives_the_indices_that_it_always_has(record):
    assert order_from_spec(record["order"]).take(record["positions"]).tolist() == record["indices"]


@pytest.mark.parametrize("record", records("configs.jsonl"), ids=lambda record: record["config"]["name"])
def test_a_config_gives_the_batches_that_it_always_has(record):
    assert take(ms.build_sampler(record["config"], None), len(record["batches"])) == record["batches"]


@pytest.mark.parametrize("record", records("state-v1.jsonl"), ids=lambda record: record["sampler"])
def test_state_of_format_1_loads_on_another_layout(record):
    (kind,) = (kind for kind in KINDS if kind.name == record["sampler"])
    sampler = kind(rank=1, size=3, micro=1, **{"batches_per_step": 3} if kind.packed else {})
    sampler.load_state_dict(record["state"])
    assert take(sampler, len(record["batches"])) == record["batches"]


@pytest.mark.parametrize("record", records("dispatch-state-v1.jsonl"), ids=lambda record: record["source"])
def test_dispatch_state_of_format_1_loads(record):
    loader = dispatcher(record["source"])
    loader.load_state_dict(record["state"])
    assert [batch.tolist() for batch in loader] == record["batches"]


def dispatcher(source):
    from torch.utils.data import DataLoader

    resumable = ms.build_dataloader(range(12), {"name": "shuffled", "micro_batch_size": 2})
    return ms.DispatchLoader(resumable if source == "resumable" else DataLoader(range(12), batch_size=2))
