"""Released rows, mixes and layouts keep their output, and state of format 2 keeps loading. Never change the fixture."""

import json
from pathlib import Path

import numpy as np
import pytest

import megasamplers as ms
from tests.support.samplers import take

FIXTURE = Path(__file__).parents[1] / "fixtures/corpus-v2.jsonl"
RECORDS = [json.loads(line) for line in FIXTURE.read_text().splitlines()]


def source(name, packing):
    """Without a random generator, whose output NumPy may change."""
    count = {"web": 2500, "code": 300, "math": 40}[name]
    docs = [np.arange(1 + (number * 37 + count) % 29) + number for number in range(count)]
    return (
        ms.ChunkedDataset(docs, 32, seed=5)
        if packing == "chunk"
        else ms.PackedDataset(docs, 24, seed=5, oversized="split", multiple=2)
    )


def sampler_for(record, **sizes):
    corpus = ms.Corpus({name: source(name, record["packing"]) for name in record["sources"]})
    return ms.build_sampler(
        {
            "name": "corpus",
            "seed": 3,
            "micro_batch_size": 2,
            "global_batch_size": 12,
            "data_parallel_rank": 1,
            "data_parallel_size": 2,
        }
        | record["config"],
        corpus,
    )


def outputs(record):
    fresh, resumed, rows = sampler_for(record), sampler_for(record), source("web", record["packing"])
    resumed.load_state_dict(record["state"])
    spans = [rows.spans(index, epoch) for index in (0, 479, len(rows) - 1) for epoch in (0, 7)]
    return json.loads(json.dumps({"fresh": take(fresh, 30), "resumed": take(resumed, 30), "spans": spans}))


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["packing"])
def test_a_corpus_gives_the_rows_that_it_always_has(record):
    assert outputs(record) == record["outputs"]
