"""The commands on both sides of a change of length. Every token is unique, and real loaders say what is right."""

from collections import Counter
from itertools import chain

import pytest

from tests.cli.test_corpus import train, write
from tests.cli.test_shards import FIRST, SIZES, check_answers, files, with_labels  # noqa: F401

PREFIXES = SIZES | {"data_path": "1 web/a 1 late/f"}
BALANCED = {"layout": "balanced", "reset_attention_mask": True, "eod_token": 0, "hidden_size": 0}
SMALL_STEPS = {"micro_batch_size": 1, "global_batch_size": 4}


def inputs(row):
    return row["tokens"].tolist()


@pytest.mark.parametrize(
    ("first", "lengths", "shards"),
    [
        (FIRST | {"skip_steps": [1, 3]}, (3, 12, 8), ["web/b.ds", "olmo/d.npy"]),
        (PREFIXES | BALANCED, (12, 5), ["web/a"]),
        (PREFIXES | {"packing": "best_fit", "seq_length": 16, "longer_rows": "restart"}, (24,), ["late/f"]),
    ],
    ids=["shards", "balanced prefixes", "packed"],
)
def test_the_answers_equal_what_loaders_gave_at_every_length(first, lengths, shards, ask, monkeypatch):
    monkeypatch.setattr("megasamplers.corpus.account.standing.LANES", 6)
    config = {"longer_rows": "join"} | first | SMALL_STEPS
    loaded, final = train(config, 2, read=with_labels)
    for length in lengths:
        config, state = config | {"seq_length": length}, final
        more, final = train(config, 2 if length != lengths[-1] else 4, state, read=with_labels)
        loaded |= more
    costs = ["hidden_size=0", "reset_attention_mask=true"] * ("layout" in first)
    check_answers(ask, [write("last.json", config), "--state", write("state.json", state)], loaded, shards)
    check_answers(ask, [write("final.json", final), *costs], loaded, shards)
    for step in (1, 3):
        ((index,), _) = ask("show", "final.json", *costs, "--step", step, "--rank", 1)["ranks"][0]["micro_batches"]
        seen = ask("locate", "final.json", *costs, index)["samples"][0]["seen"]
        assert (step, 1, 0) in [(at["step"], at["rank"], at["micro_batch"]) for at in seen]


def test_plan_counts_the_tokens_that_each_length_had(ask):
    first = FIRST | SMALL_STEPS | {"stages": {200: {"olmo": 1}}, "train_tokens": 300, "skip_steps": [2]}
    loaded, state = train(first, 3, read=inputs)
    later = first | {"seq_length": 4}
    loaded |= train(later, 12, state, read=inputs)[0]
    plan = ask("plan", write("later.json", later), "--state", write("state.json", state), "--plot", "plan.svg")
    given = Counter("olmo" if token >= 4000 else "web" for token in chain(*chain(*loaded.values())))
    assert (plan["steps"], plan["tokens"]) == (15, given.total()) == (15, 288)
    for one in plan["sources"]:
        tokens = given[one["name"]]
        assert (one["tokens_drawn"], one["share"], one["epochs"]) == (tokens, tokens / 288, tokens / one["tokens"])
    assert [(one["first_step"], one["tokens"]) for one in plan["mixes"]] == [(1, 0), (11, 208)]
    assert max(step for (step, *_), rows in loaded.items() if min(rows)[0] < 4000) == 10
    assert [[*one.values()] for one in plan["lengths"]] == [[1, 0, 8], [4, 96, 4]]
    assert "Lengths:" in ask("plan", "later.json", "--state", "state.json", text=True)


@pytest.mark.parametrize(("lanes", "length", "must_choose"), [(65536, 24, ["web", "olmo"]), (2, 12, []), (6, 5, [])])
def test_check_resume_says_what_is_left_and_how_much_of_it_is_in_one_piece(
    lanes, length, must_choose, ask, monkeypatch
):
    monkeypatch.setattr("megasamplers.corpus.account.standing.LANES", lanes)
    state, later = train(FIRST, 1)[1], FIRST | {"seq_length": length}
    run = [write("later.json", later), "--state", write("state.json", state)]
    said = ask("check-resume", *run, code=int(bool(must_choose)))["state"]
    assert (said["loads"], said["must_choose"]) == (not must_choose, must_choose)
    assert ask("check-resume", *run, "--to", "longer_rows=join")["state"]["left"] == said["left"]
    text = ask("check-resume", *run, code=int(bool(must_choose)), text=True)
    assert f"rows of {length} in one piece" in text and ("longer_rows: web, olmo" in text) == bool(must_choose)
    for one in said["left"]:
        alone = {"weights": {"web": 0, "olmo": 0, one["name"]: 1}, "longer_rows": "join", "data_parallel_size": 1}
        alone |= {"micro_batch_size": 1, "global_batch_size": 1}
        rows = [row for (row,) in train(later | alone, one["tokens"] // length, state, read=with_labels)[0].values()]
        assert one["in_one_piece"] == sum(len(row) == length + 1 for row in rows) / len(rows)
        write("alone.json", later | alone)
        (beyond,) = ask("show", "alone.json", "--state", "state.json", "--step", len(rows) + 2)["ranks"][0]["sources"][
            0
        ]
        (last,) = ask("show", "alone.json", "--state", "state.json", "--step", len(rows) + 1)["ranks"][0]["sources"][0]
        assert (last["epoch"], beyond["epoch"]) == (0, 1)


def test_check_resume_knows_that_a_count_means_nothing_at_another_length(ask):
    run = [write("first.json", PREFIXES), "--state", write("state.json", train(PREFIXES, 1)[1])]
    said = ask("check-resume", *run, "--to", "seq_length=4", code=1)
    assert said["repeated"] and not said["exact"] and said["state"]["loads"]
    packed = PREFIXES | {"packing": "best_fit", "seq_length": 16} | SMALL_STEPS
    run = [write("packed.json", packed), "--state", write("state.json", train(packed, 1)[1]), "--to", "seq_length=32"]
    assert ask("check-resume", *run, code=1)["state"]["must_choose"] == ["web/a", "late/f"]
