"""The commands on sources of shards. Every token is unique, and real loaders say what is right."""

import shutil
from collections import Counter
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.orders.blended import MAX_SOURCES
from tests.cli.test_corpus import train, write
from tests.support.corpora import documents
from tests.support.shards import write_shard

FILES = {
    "web/a": "megatron",
    "web/b.ds": "datatrove",
    "web/c.bin": "llmc",
    "olmo/d.npy": "bare",
    "olmo/e.npy": "npy",
    "late/f": "megatron",
}
DOCUMENTS = {name: documents(9 + n, n, n * 1000, longest=14) for n, name in enumerate(FILES, 1)}
TOKENS = {name: np.concatenate(own).tolist() for name, own in DOCUMENTS.items()}
SOURCES = {"web": "web", "olmo": {"path": "olmo", "dtype": "uint16"}}
SIZES = {"name": "corpus", "seq_length": 8, "micro_batch_size": 2, "global_batch_size": 12, "data_parallel_size": 2}
FIRST = SIZES | {"sources": SOURCES, "weights": {"web": 3, "olmo": 1}, "seed": 3}
LATER = FIRST | {"sources": SOURCES | {"web": ["web", "late"]}, "exclude": {"web/b.ds": "all"}, "data_parallel_size": 3}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, format in FILES.items():
        assert write_shard(name.partition(".")[0], DOCUMENTS[name], format, "uint16") == name


def with_labels(row):
    """A row's tokens, with the label that ends each stretch."""
    tokens = row["tokens"].tolist()
    if "cu_seqlens" in row:
        return tokens
    pairs = zip(tokens, row["labels"].tolist(), [*tokens[1:], None], strict=True)
    return [n for token, label, following in pairs for n in ([token] if label == following else [token, label])]


def named(shard, document):
    if isinstance(document, int):
        return DOCUMENTS[shard][document].tolist()
    return TOKENS[shard][slice(*map(int, document.split(":")))]


def pieces(ask, run, steps):
    return {
        (step, rank["rank"], number): [[one | {"shard": row["shard"]} for one in row["documents"]] for row in rows]
        for step in steps
        for rank in ask("show", *run, "--step", step)["ranks"]
        for number, rows in enumerate(rank["sources"])
    }


def check_answers(ask, run, loaded, shards):
    def tokens(row):
        return [n for one in row for n in named(one["shard"], one["document"])[one["start"] : one["stop"]]]

    steps = max(loaded)[0]
    assert {seat: [*map(tokens, rows)] for seat, rows in pieces(ask, run, range(1, steps + 1)).items()} == loaded
    for shard in shards:
        numbers = [0, 4, len(DOCUMENTS[shard]) - 1] if FILES[shard] in ("megatron", "datatrove") else []
        parts = [*numbers, "0:1", "5:30", f"31:{len(TOKENS[shard])}"]
        words = [f"--{'tokens' if isinstance(part, str) else 'document'}={part}" for part in parts]
        for part, one in zip(
            parts, ask("locate", *run, "--steps", steps, "--shard", shard, *words)["documents"], strict=True
        ):
            own = named(shard, part)
            found = [
                (at["step"], at["rank"], at["micro_batch"], n)
                for at in one["seen"]
                for n in own[at["start"] : at["stop"]]
            ]
            assert sorted(found) == sorted(
                (*seat, n) for seat, rows in loaded.items() for row in rows for n in row if n in own
            )


@pytest.mark.parametrize(
    ("keys", "costs"),
    [
        ({"split": "9,1,0", "skip_steps": [2]}, []),
        (
            {"layout": "balanced", "reset_attention_mask": True, "eod_token": 0, "hidden_size": 0},
            ["hidden_size=0", "reset_attention_mask=true"],
        ),
    ],
    ids=["split", "balanced"],
)
def test_the_answers_equal_what_loaders_gave_while_shards_came_and_went(keys, costs, ask, monkeypatch):
    monkeypatch.setattr("megasamplers.corpus.account.standing.LANES", 6)  # So that lanes have several rows.
    loaded, checkpoint = train(FIRST | keys, 2, read=with_labels)
    rest, final = train(LATER | keys, 5, checkpoint, read=with_labels)
    loaded |= rest
    with_config = [write("later.json", LATER | keys), "--state", write("checkpoint.json", checkpoint)]
    for run in (with_config, [write("final.json", final), *costs]):
        check_answers(ask, run, loaded, FILES)
        given = Counter("olmo" if row[0] // 1000 in (4, 5) else "web" for rows in loaded.values() for row in rows)
        sources = ask("plan", *run, "--steps", 7)["sources"]
        assert {one["name"]: one["tokens_drawn"] for one in sources} == {name: 8 * n for name, n in given.items()}
        assert [one["shards"] for one in sources] == [3, 2]


@pytest.mark.parametrize("keys", [{}, {"packing": "best_fit", "seq_length": 16}], ids=["chunked", "packed"])
def test_a_prefix_that_goes_into_a_folder_is_shown_with_the_rows_of_each_epoch(keys, ask):
    loaded, checkpoint = train(SIZES | keys | {"data_path": "web/a late/f"}, 1, read=with_labels)
    later = SIZES | keys | {"sources": {"all": ["web/a", "late"]}}
    rest, final = train(later, 3, checkpoint, read=with_labels)
    for run in ([write("later.json", later), "--state", write("saved.json", checkpoint)], [write("final.json", final)]):
        check_answers(ask, run, loaded | rest, ["web/a", "late/f"])


@pytest.mark.parametrize("weights", [None, {"web": 1, "olmo": 3}])
def test_a_held_out_part_of_shards(weights, ask):
    config = FIRST | {"split": "1,1,0", "part": "valid", "weights": weights}
    check_answers(ask, [write("valid.json", config)], train(config, 1, read=with_labels)[0], ["web/b.ds", "olmo/d.npy"])


def test_what_show_names_is_what_exclude_hides_and_is_then_marked(ask):
    loaded, exclude = train(FIRST, 2, read=with_labels)[0], {}
    for rows in pieces(ask, [write("first.json", FIRST)], [1]).values():
        exclude.setdefault(rows[0][0]["shard"], []).append(rows[0][0]["document"])
    assert {type(part) for parts in exclude.values() for part in parts} == {int, str}
    config = FIRST | {"exclude": exclude}
    run = [write("clean.json", config)]
    marked = {
        n
        for rows in pieces(ask, run, [1, 2]).values()
        for one in chain(*rows)
        for start, stop in one.get("excluded", ())
        for n in named(one["shard"], one["document"])[start:stop]
    }
    clean = train(config, 2, read=lambda row: [*row["tokens"].tolist(), *row["labels"].tolist()])[0]
    assert marked == {*chain(*chain(*loaded.values()))} - {*chain(*chain(*clean.values()))} != set()
    assert "excluded" in ask("show", *run, "--step", 1, text=True)
    for shard, (part, *_) in exclude.items():
        assert "excluded" in ask("locate", *run, "--shard", shard, "--document", part, text=True)


def test_plan_gives_the_stages_and_what_an_epoch_leaves_out(ask):
    config = FIRST | {"stages": {200: {"olmo": 1}}, "train_tokens": 500, "skip_steps": [1]}
    plan = ask("plan", write("staged.json", config), "--plot", "plan.svg")
    assert (plan["steps"], plan["tokens"]) == (5, 480)
    assert [(one["first_step"], one["tokens"], one["weights"]) for one in plan["mixes"]] == [
        (1, 0, {"web": 0.75, "olmo": 0.25}),
        (4, 288, {"olmo": 1}),
    ]
    assert max(step for (step, *_), rows in train(config, 5)[0].items() if min(rows)[0] < 4000) == 3
    assert all(word in Path("plan.svg").read_text() for word in ("tokens", "epochs", "olmo"))
    web, one_by_one = plan["sources"][0], {"weights": {"web": 1, "olmo": 0}, "global_batch_size": 1}
    epoch = train(FIRST | one_by_one | {"micro_batch_size": 1, "data_parallel_size": 1}, web["size"], read=with_labels)[
        0
    ]
    labels = {n + 1 for (row,) in epoch.values() for n, following in pairwise(row) if following == n + 1}
    assert web["left_out"] == len({n for name in [*FILES][:3] for n in TOKENS[name][1:]} - labels) > 0


def test_plan_gives_an_added_shards_share_of_what_is_left(ask):
    loaded, state = train(FIRST, 1)
    run = [write("later.json", LATER), "--state", write("state.json", state)]
    rows = {name: (len(TOKENS[name]) - 1) // 8 for name in ("web/a", "web/c.bin", "late/f")}
    left = sum(rows.values()) - sum(row[0] // 1000 in (1, 3) for batch in loaded.values() for row in batch)
    assert ask("plan", *run)["added_shards"] == [{"shard": "late/f", "source": "web", "share": rows["late/f"] / left}]
    assert f"{rows['late/f'] / left:.2%}" in ask("plan", *run, text=True)


def test_check_resume_judges_the_folder_as_it_is_today(ask):
    state = write("state.json", train(FIRST, 2)[1])
    run = [write("first.json", FIRST), "--state", state]
    assert "bare count is refused for shards" in ask("check-resume", *run, text=True)
    assert ask("check-resume", state)["state"]["loads"] and "Give the config" in ask.warnings
    assert "unedited" in ask("check-resume", "first.json", "consumed_samples=24", code=1)["refused"]
    assert not ask("check-resume", "first.json", "consumed_samples=24", "unedited=true")["refused"]
    shutil.move("late", "web")
    Path("web/c.bin").unlink()
    got, lost = ask("check-resume", *run)["state"]["edits"]
    assert "got 1 shard ['web/late/f']" in got and "lost 1 shard ['web/c.bin']" in lost
    assert ask("check-resume", *run, "unedited=true", code=1)["missed"]
    write_shard("web/a", DOCUMENTS["web/a"][1:])
    assert "holds other data" in ask("check-resume", *run, code=1)["state"]["refused"]


def test_missing_files_and_bad_input_are_named(ask):
    state = write("state.json", train(FIRST, 1)[1])
    assert "Say which shard" in ask("locate", state, "--source", "web", "--document", 1, code=2)
    assert "Give a range" in ask("locate", state, "--shard", "d.npy", "--document", 1, code=2)
    for bad in ("5", "5:5", "5:9999", "x:9"):
        assert "error" in ask("locate", state, "--shard", "d.npy", "--tokens", bad, code=2)
    Path("web/c.bin").unlink()
    write_shard("olmo/d", [TOKENS["olmo/d.npy"][::-1]], "bare", "uint16")
    assert "has no file" in ask("locate", state, "--shard", "web/c.bin", "--tokens", "1:2", code=2)
    assert "not those of the run" in ask("locate", state, "--shard", "d.npy", "--tokens", "1:2", code=2)
    assert "?" in ask("show", state, "--step", 1, text=True) and "can't be shown" in ask.warnings


@pytest.mark.long
def test_show_on_state_at_the_source_limit(ask):
    rng = np.random.default_rng(0)
    names = [rng.bytes(80).hex() for _ in range(MAX_SOURCES)]
    corpus = ms.Corpus({name: [number] for number, name in enumerate(names)})
    loader = ms.build_dataloader(corpus, {"name": "corpus", "micro_batch_size": 2})
    batch, state = next(iter(loader)).tolist(), write("state.json", loader.state_dict())
    assert Path(state).stat().st_size > 2**24
    (rows,) = ask("show", state, "--step", 1)["ranks"][0]["sources"]
    assert [row["source"] for row in rows] == [names[number] for number in batch]
