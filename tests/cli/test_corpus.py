"""The commands on a corpus, and under the layouts mixed and balanced. Real loaders say what is right."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.sampling import layout
from tests.support.corpora import documents, write_pair

DOCUMENTS = {
    name: documents(count, number, number * 10**6, longest=14)
    for number, (name, count) in enumerate({"web": 90, "code": 12, "books": 30, "math": 25}.items(), 1)
}
NAMES = list(DOCUMENTS)
SIZES = {"micro_batch_size": 2, "global_batch_size": 12, "data_parallel_size": 2}
FIRST = {"name": "corpus", "data_path": "5 web 3 code 2 books", "seq_length": 16, "seed": 3, "split": "9,1,0", **SIZES}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, docs in DOCUMENTS.items():
        write_pair(name, docs)


def write(name, tree):
    Path(name).write_text(json.dumps(tree))
    return name


def move(old, new):
    for suffix in (".bin", ".idx"):
        shutil.move(old + suffix, new + suffix)


def tokens_of(row):
    tokens = row["tokens"].tolist()
    return tokens if "cu_seqlens" in row else [*tokens, row["labels"][-1].item()]


def train(config, steps, state=None, data=None, read=tokens_of):
    """{(step, rank, micro-batch): each row's tokens}, and the state at the end."""
    loaded = {}
    for rank in range(config["data_parallel_size"]):
        loader = ms.build_dataloader(data, config, data_parallel_rank=rank, collate_fn=lambda rows: [*map(read, rows)])
        if state:
            loader.load_state_dict(state)
        for _, step in zip(range(steps), loader.global_batches(), strict=False):
            loaded |= {(step.step, rank, number): batch for number, batch in enumerate(step.micro_batches)}
    return loaded, loader.state_dict()


def shown(ask, run, steps):
    def tokens(row):
        own = DOCUMENTS[row["source"].removeprefix("moved_")]
        return [n for one in row["documents"] for n in own[one["document"]][one["start"] : one["stop"]].tolist()]

    return {
        (step, rank["rank"], number): [*map(tokens, rows)]
        for step in steps
        for rank in ask("show", *run, "--step", step)["ranks"]
        for number, rows in enumerate(rank["sources"])
    }


def sightings(loaded, name, number):
    own = DOCUMENTS[name][number].tolist()
    parts = [(seat, [n - own[0] for n in row if n in own]) for seat, rows in loaded.items() for row in rows]
    return sorted((*seat, part[0], part[-1] + 1) for seat, part in parts if part)


def located(ask, run, source, numbers):
    report = ask("locate", *run, "--source", source, *(f"--document={number}" for number in numbers))
    keys = ("step", "rank", "micro_batch", "start", "stop")
    return [sorted(tuple(row[key] for key in keys) for row in one["seen"]) for one in report["documents"]]


@pytest.mark.parametrize(
    ("rows", "layouts", "costs"),
    [
        ({}, ("mixed", "strided"), []),
        ({"packing": "best_fit", "hidden_size": 1}, ("balanced", "mixed"), ["hidden_size=1"]),
        (
            {"reset_attention_mask": True, "eod_token": 0, "hidden_size": 0},
            ("balanced", "balanced"),
            ["hidden_size=0", "reset_attention_mask=true"],
        ),
    ],
    ids=["chunked", "packed", "attention reset"],
)
def test_the_answers_equal_what_loaders_gave_across_an_edit(rows, layouts, costs, ask):
    """The restart removes books, moves code, adds math, and changes the weights to come, the ranks and the layout."""
    first = FIRST | rows | {"layout": layouts[0], "skip_steps": [2], "changes": {40: {"web": 1, "code": 3, "books": 1}}}
    loaded, checkpoint = train(first, 5)
    assert shown(ask, [write("first.json", first)], range(1, 6)) == loaded
    move("code", "moved_code")
    later = first | {"data_path": "2 math 1 moved_code 1 web", "layout": layouts[1], "data_parallel_size": 3}
    later |= {"changes": {110: {"web": 1, "math": 1}}}
    rest, final = train(later, 5, checkpoint)
    loaded |= rest

    with_config = [write("later.json", later), "--state", write("checkpoint.json", checkpoint)]
    for run in (with_config, [write("final.json", final), *costs]):
        assert shown(ask, run, range(1, 11)) == loaded
        for name, docs in DOCUMENTS.items():
            expected = [sightings(loaded, name, number) for number in range(len(docs))]
            source = "moved_code" if name == "code" else name
            assert located(ask, [*run, "--steps", 10], source, range(len(docs))) == expected
        plan = ask("plan", *run, "--steps", 10)
        given = Counter(NAMES[row[0] // 10**6 - 1] for batch in loaded.values() for row in batch)
        assert {one["name"].removeprefix("moved_"): one["drawn"] for one in plan["sources"]} == given
        assert [one["name"] for one in plan["sources"] if one["removed"]] == ["books"] and plan["epochs"] is None
        assert plan["repeated"] == ["moved_code"] and "goes through moved_code" in ask.warnings
        for rank in ask("show", *run, "--step", 1)["ranks"]:
            for one in ask("locate", *run, *rank["micro_batches"][1], "--steps", 10)["samples"]:
                assert (1, rank["rank"], 1) in [(row["step"], row["rank"], row["micro_batch"]) for row in one["seen"]]
    assert "skip that is still to come" in ask("plan", *with_config, "skip_steps={1: [2], 2: [7]}", code=2)
    assert "no meaning" in ask("plan", "final.json", "--epochs", 1, code=2)
    if costs:
        assert "Add the run's hidden_size=..." in ask("show", "final.json", "--step", 1, code=2)


@pytest.mark.parametrize("layouts", [("mixed", "balanced"), ("balanced", "contiguous")], ids=" then ".join)
def test_ranks_are_right_for_any_dataset_with_lengths(layouts, ask):
    lengths = np.random.default_rng(0).integers(1, 500, 50).tolist()
    config = {"name": "shuffled", "total_samples": 50, "lengths": lengths, "hidden_size": 2, **SIZES}
    loaded, state = train(config | {"layout": layouts[0]}, 3, data=range(50), read=int)
    later = config | {"layout": layouts[1], "data_parallel_size": 3}
    rest, final = train(later, 4, state, data=range(50), read=int)
    loaded |= rest
    alone = [write("final.json", final), f"lengths={lengths}", "hidden_size=2"]
    for run in ([write("later.json", later), "--state", write("state.json", state)], alone):
        for step in range(1, 8):
            for rank in ask("show", *run, "--step", step)["ranks"]:
                for number, batch in enumerate(rank["micro_batches"]):
                    assert batch == loaded[step, rank["rank"], number]
        for one in ask("locate", *run, *range(50), "--steps", 7)["samples"]:
            seats = [seat for seat, batch in loaded.items() for index in batch if index == one["index"]]
            assert [(row["step"], row["rank"], row["micro_batch"]) for row in one["seen"]] == sorted(seats)


@pytest.mark.parametrize("data_path", ["web books", "1 web 9 books"])
def test_a_held_out_part(data_path, ask):
    config = FIRST | {"data_path": data_path, "split": "1,1,0", "part": "valid"}
    run, rows = [write("valid.json", config)], len(ms.build_dataloader(None, config, data_parallel_rank=0).dataset)
    loaded, _ = train(config, rows // 12)
    assert rows % 12 and shown(ask, run, range(1, rows // 12 + 1)) == loaded
    expected = [sightings(loaded, "books", number) for number in range(30)]
    assert located(ask, [*run, "--steps", rows // 12], "books", range(30)) == expected
    assert sum(one["drawn"] for one in ask("plan", *run)["sources"]) == rows
    assert ask("show", *run, "--step", rows // 12 + 1, text=True).count("padding") == -rows % 12
    assert "outside this part" in ask("locate", *run, "--source", "web", "--document", 0, text=True)


def test_plan_counts_tokens_to_train_samples_with_labels_and_a_plot(ask):
    Path("blend.txt").write_text("0.75 web crawl\n0.25 code stack\n")
    run = ["name=corpus", "data_path=blend.txt", "seq_length=8", "micro_batch_size=4", "train_samples=203"]
    plan, rows = ask("plan", *run), [(sum(map(len, DOCUMENTS[name])) - 1) // 8 for name in NAMES[:2]]
    assert (plan["steps"], plan["tokens"], plan["fill"]) == (50, 1600, None) and "balance" not in plan
    assert [
        [one[key] for key in ("label", "tokens", "tokens_drawn", "share", "epochs")] for one in plan["sources"]
    ] == [
        ["crawl", 8 * rows[0], 1200, 0.75, 150 / rows[0]],
        ["stack", 8 * rows[1], 400, 0.25, 50 / rows[1]],
    ]
    assert f"goes through code {50 / rows[1]:.2f} times" in ask.warnings and "web" not in ask.warnings
    assert "stack" in ask("plan", *run, "max_epochs=4", "--plot", "mix.svg", text=True) and not ask.warnings
    assert "code" in Path("mix.svg").read_text()
    assert located(ask, run, "stack", [3]) == located(ask, run, "./code.bin", [3]) != [[]]


def test_plan_gives_the_fill_and_the_balance_that_loaders_have(ask):
    config = FIRST | {"packing": "best_fit", "data_path": "web", "split": None, "hidden_size": 1}
    config |= {"data_parallel_size": 3}
    plan = ask("plan", write("packed.json", config), "--steps", 6)
    tokens = sum(map(len, DOCUMENTS["web"]))
    assert plan["fill"] == pytest.approx(tokens / 16 / plan["total_samples"], abs=1e-3)

    def cost(row):
        return sum(6 * n + n * n for n in np.diff(row["cu_seqlens"].tolist()))

    for name, key in (("mixed", "unbalanced"), ("balanced", "balanced")):
        loads = np.zeros((6, 3))
        for (step, rank, _), costs in train(config | {"layout": name}, 6, read=cost)[0].items():
            loads[step - 1, rank] += sum(costs)
        assert plan["balance"][key] == pytest.approx(loads.max(axis=1).sum() / loads.mean(axis=1).sum())
    assert plan["balance"] == ask("plan", "packed.json", "layout=balanced", "--steps", 6)["balance"]

    run = ["name=shuffled", "total_samples=4", "lengths=[3,3,1,1]", "hidden_size=0", "block_size=2"]
    report = ask("plan", *run, "micro_batch_size=2", "data_parallel_size=2")["balance"]
    assert (report["unbalanced"], report["balanced"]) == (1.8, 1.0)


def test_show_balances_a_step_once_however_many_ranks_there_are(ask, monkeypatch):
    calls, balance = [], layout.balance
    monkeypatch.setattr(layout, "balance", lambda *arguments: calls.append(1) or balance(*arguments))
    config = FIRST | {"packing": "best_fit", "layout": "balanced", "data_parallel_size": 256, "global_batch_size": 512}
    assert len(ask("show", write("many.json", config), "--step", 2)["ranks"]) == 256 and len(calls) == 1


def test_state_without_its_files_gives_what_it_can_and_says_what_is_needed(ask):
    state = write("state.json", train(FIRST, 3)[1])
    before = ask("plan", state)
    move("web", "elsewhere")
    write_pair("code", DOCUMENTS["math"])
    assert ask("plan", state) == before
    rows = [row for rank in ask("show", state, "--step", 1)["ranks"] for batch in rank["sources"] for row in batch]
    assert {row["source"] for row in rows if row["documents"]} == {"books"} and "--state" in ask.warnings
    assert "has no .idx file" in ask("locate", state, "--source", "web", "--document", 1, code=2)
    assert "not those of the run" in ask("locate", state, "--source", "code", "--document", 1, code=2)


def test_a_file_in_two_ranges_is_one_source_to_locate(ask):
    config = FIRST | {"data_path": "1 0:0.6 books 1 0.6:1 books", "split": None}
    loaded, state = train(config, 3)
    expected = [sightings(loaded, "books", number) for number in range(30)]
    assert located(ask, [write("state.json", state), "--steps", 3], "books", range(30)) == expected


def test_locate_names_bad_input(ask):
    run = write("first.json", FIRST)
    assert "Say which source" in ask("locate", run, "--document", 1, code=2)
    assert "Did you mean books?" in ask("locate", run, "--source", "boks", "--document", 1, code=2)
    assert "limit is 11" in ask("locate", run, "--source", "code", "--document", 12, code=2)
    assert "either INDEX" in ask("locate", run, "--source", "code", "--document", 1, 2, code=2)
    indices = ["name=shuffled", "total_samples=9", "micro_batch_size=1"]
    assert "sampler is corpus" in ask("locate", *indices, "--document", 1, code=2)
    (one,) = ask("locate", run, "--source", "code", "--document", 1, "--steps", 1000, "--limit", 3)["documents"]
    assert len(one["seen"]) == 3 and one["more"]


def with_epoch(row):
    return [*tokens_of(row), row["epoch"]]


def damage(before, after):
    """By source, rows that come twice and rows that never come, before the source's first epoch ends."""
    report = {}
    for name in NAMES:
        old, new = (
            [tuple(row) for _, batch in sorted(run.items()) for row in batch if NAMES[row[0] // 10**6 - 1] == name]
            for run in (before, after)
        )
        epoch = {tuple(with_epoch(row)) for row in ms.ChunkedDataset(name, 4, seed=3)}
        if new:
            assert {*old} < epoch and {*new} - epoch
            report[name] = len({*old} & {*new}), len(epoch - {*old, *new})
    return report


@pytest.mark.parametrize("data_path", ["1 web 1 books", "1 books 2 web 1 math", "3 web 1 books"])
def test_check_resume_counts_what_a_bare_count_really_repeats_and_misses(data_path, ask, monkeypatch):
    get = ms.ChunkedDataset.get_in_epoch  # By chance, two epochs may cut the same short row.
    monkeypatch.setattr(ms.ChunkedDataset, "get_in_epoch", lambda *given: get(*given) | {"epoch": given[-1]})
    old = FIRST | {"data_path": "3 web 1 books", "seq_length": 4, "split": None}
    new = old | {"data_path": data_path}
    before, state = train(old, 4, read=with_epoch)
    expected = damage(before, train(new | {"consumed_samples": 48}, 30, read=with_epoch)[0])
    assert set(damage(before, train(new, 30, state, read=with_epoch)[0]).values()) == {(0, 0)}
    edited = new != old
    for run in (
        [write("new.json", new), "--state", write("state.json", state)],
        [write("old.json", old), "consumed_samples=48", "--to", f"data_path={data_path}"],
    ):
        report = ask("check-resume", *run, code=int(edited))
        assert {one["name"]: (one["repeated"], one["missed"]) for one in report["sources"]} == expected
        assert report["exact"] and report["state"]["loads"] and bool(report["state"]["edits"]) == edited
    if "math" not in data_path:
        weights = f"weights={{web: {data_path[0]}, books: 1}}"
        assert ask("check-resume", "state.json", "--to", weights, code=int(edited)) == report


def test_check_resume_knows_that_a_count_forgets_an_earlier_edit(ask):
    edited = FIRST | {"data_path": "1 web 1 code"}
    state = write("state.json", train(edited, 2, train(FIRST, 2)[1])[1])
    alone = ask("check-resume", state, "--to", "data_parallel_size=3", code=1)
    assert alone == ask("check-resume", write("edited.json", edited), "--state", state, code=1)
    assert alone["missed"] and alone["state"] == {"loads": True, "refused": None, "edits": [], "step": 5}
    assert "map each of" in ask("check-resume", state, "--to", "weights={web: 1}", code=2)
    later = ask("check-resume", "edited.json", "--state", state, "--to", "changes={99: {web: 1}}", code=1)
    assert later["state"]["edits"] == ["other weights to come"]
    state = write("state.json", train(FIRST | {"changes": {5: {"web": 1}}}, 1)[1])
    assert "Give the config" in ask("check-resume", state, "--to", "data_parallel_size=3", code=2)


def test_check_resume_reports_an_edit_that_the_state_refuses(ask):
    run = [write("new.json", FIRST | {"split": "8,2,0"}), "--state", write("state.json", train(FIRST, 2)[1])]
    text = ask("check-resume", *run, code=1, text=True)
    assert "would repeat about" in text and "Loading the state is refused: The shard web has its rows made" in text


@pytest.mark.parametrize(("skip", "loads"), [(1, True), (3, True), (4, False)])
def test_check_resume_knows_from_state_alone_that_new_weights_would_move_a_skip(skip, loads, ask):
    config = FIRST | {"skip_steps": [skip]}
    state, change = write("state.json", train(config, 2)[1]), ["--to", "weights={web: 1, code: 1, books: 8}"]
    alone = ask("check-resume", state, *change, code=1)["state"]
    assert alone == ask("check-resume", write("old.json", config), "--state", state, *change, code=1)["state"]
    assert alone["loads"] == loads


def test_check_resume_reports_a_copy_of_a_source_that_the_run_would_refuse(ask):
    write_pair("copy", DOCUMENTS["web"])
    run = [write("new.json", FIRST | {"data_path": "1 web 1 copy"}), "--state", write("state.json", train(FIRST, 2)[1])]
    report = ask("check-resume", *run, code=1)
    assert not report["state"]["loads"] and "the same data" in report["state"]["refused"]
    assert "the same data" in report["refused"]


def test_torch_is_imported_only_to_read_a_corpus():
    write("state.json", train(FIRST, 1)[1])
    run = "name=shuffled total_samples=4 micro_batch_size=2 lengths=[1,2,3,4] layout=balanced"
    commands = [f"plan {run}", f"show {run} --step 1", f"locate {run} 1", "plan state.json"]
    commands += [f"check-resume {run} consumed_samples=2 --to micro_batch_size=1"]
    program = f"from megasamplers.cli import main; import sys\nfor one in {commands}: assert not main(one.split())\n"
    subprocess.run([sys.executable, "-c", program + "assert 'torch' not in sys.modules"], check=True)


def test_a_checkpoint_folder_of_the_trainer_is_read(ask):
    Path("checkpoint-3").mkdir()
    write("checkpoint-3/trainer_state.json", {"global_step": 3})
    assert "SamplerTrainerMixin" in ask("plan", "checkpoint-3", code=2)
    file = write("checkpoint-3/sampler_state.json", train(FIRST, 3)[1])
    assert ask("plan", "checkpoint-3") == ask("plan", file)
    assert ask("check-resume", write("first.json", FIRST), "--state", "checkpoint-3")["consumed_samples"] == 36


def test_an_edit_in_nemos_words_is_told_ours(ask):
    data = {"sampler": "corpus", "data_prefix": ["web"], "seq_length": 16}
    run = write("nemo.json", {"model": {"micro_batch_size": 2, "data": data}}), "consumed_samples=8"
    assert "data_path=" in ask("check-resume", *run, "--to", "model.data.data_prefix=[web,code]", code=2)
    assert ask("check-resume", *run, "--to", "data_path=[web,code]", code=1)["state"]["loads"]
