"""Saved corpora keep loading, and shards keep their rows and their order. Never change the fixtures."""

import json
from pathlib import Path

import pytest

from megasamplers.corpus.account import standing
from tests.corpus.test_shards import BOTH, SIZE, _two_folders, loader, order_over, rows  # noqa: F401
from tests.support.shards import APART, write_unique

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("keys", [BOTH, {"sources": {"all": "."}}, {"data_path": "web/b code/c web/a"}], ids=str)
def test_state_of_format_2_gives_each_shards_rest_however_they_are_grouped_now(keys):
    released = json.loads((FIXTURES / "released-0.2/corpus-of-prefixes.json").read_text())
    one = loader(released["state"], **keys, split="9,1", layout="contiguous")
    one = loader(one.state_dict(), **keys, split="9,1", layout="contiguous")
    one.reweight(dict.fromkeys(one.dataset.names, 1))
    firsts = rows(one, 30)[:, 0].tolist()
    given = dict(zip("123", one.batch_sampler.order.given(70).tolist(), strict=True))
    assert sum(given.values()) == 70
    for number, wanted in released["first tokens"].items():
        left = 92 - given[number]
        assert sorted([token for token in firsts if token // APART == int(number)][:left]) == sorted(wanted[:left])


def test_shards_give_the_rows_that_they_always_have_and_state_of_format_3_loads():
    frozen = json.loads((FIXTURES / "shards-v3.json").read_text())
    assert rows(loader(**BOTH, weights={"web": 2, "code": 1}, split="9,1"), 3)[:, 0].tolist() == frozen["start"]
    write_unique("web/new", 4, SIZE, "npy")
    one = loader(frozen["state"], **BOTH, weights={"web": 1, "code": 1}, split="9,1", exclude={"web/a": "all"})
    assert rows(one, 40)[::10, 0].tolist() == frozen["then"]
    assert order_over([200_003, 100_004]).take(frozen["positions"]).tolist() == frozen["lanes"]


def test_rows_that_were_cut_anew_are_those_that_they_always_were(monkeypatch):
    frozen = json.loads((FIXTURES / "shards-v3.json").read_text())
    monkeypatch.setattr(standing, "LANES", 16)
    one = loader(frozen["cut"], data_path="web code/c", seq_length=40, longer_rows="join")
    assert rows(one, 2)[:, ::13].tolist() == frozen["cut again"]
