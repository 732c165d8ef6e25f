"""plan, show, locate and check-resume."""

import argparse
import json
import os
import resource
import subprocess
import sys
from collections import Counter, OrderedDict
from itertools import islice

import pytest
import torch
import yaml

import megasamplers as ms
from megasamplers.cli import main
from tests.support import peers
from tests.support.corpora import documents, write_pair
from tests.support.examples import commands_in_help
from tests.support.processes import run_ranks
from tests.support.samplers import KINDS, forever, take

BLEND = {
    "name": "blend",
    "sizes": {"web": 40, "code": 15, "unused": 5},
    "weights": [0.7, "web", 0.3, "code", 0, "unused"],
    "micro_batch_size": 2,
    "global_batch_size": 12,
    "rampup_batch_size": [4, 4, 16],
    "skip_steps": [3],
}
LATER = {"skip_steps": {1: [3], 2: [8]}, "changes": {90: {"web": 1, "code": 2, "unused": 0}}, "micro_batch_size": 1}
RANDOM = {"name": "random", "total_samples": 60, "seed": 3, "micro_batch_size": 2, "global_batch_size": 12}


def write(path, tree):
    path.write_text(json.dumps(tree) if path.suffix == ".json" else yaml.safe_dump(tree, sort_keys=False))
    return path


def train(size, config, state, steps):
    """What real ranks load: {step: [each rank's micro-batches]}, and the state at the end."""

    def rank_main(rank):
        loader = ms.build_dataloader(range(60), config, num_workers=1, collate_fn=list)
        if state:
            loader.load_state_dict(state)
        return {
            b.step: b.micro_batches for _, b in zip(range(steps), loader.global_batches(), strict=False)
        }, loader.state_dict()

    results = run_ranks(size, rank_main)
    return {step: [loaded[step] for loaded, _ in results] for step in results[0][0]}, results[0][1]


@pytest.mark.parametrize(("first", "later"), [(BLEND, LATER), (RANDOM, {"skip_steps": [8]})], ids=["blend", "random"])
def test_the_answers_equal_what_real_ranks_loaded_across_a_restart(first, later, ask, tmp_path):
    loaded, checkpoint = train(2, first, None, 6)
    rest, final = train(3, first | later, checkpoint, 8)
    loaded |= rest
    config = write(tmp_path / "sampler.yaml", first | later | {"data_parallel_size": 3})
    sightings = {index: [] for index in range(60)}
    for step, ranks in loaded.items():
        for rank, batches in enumerate(ranks):
            for number, batch in enumerate(batches):
                for index in batch:
                    sightings[index].append((step, rank, number))

    for source in (
        [write(tmp_path / "final.json", final)],
        [config, "--state", write(tmp_path / "old.json", checkpoint)],
    ):
        for step, ranks in loaded.items():
            assert [rank["micro_batches"] for rank in ask("show", *source, "--step", step)["ranks"]] == ranks
        for sample in ask("locate", *source, *range(60), "--steps", 14)["samples"]:
            found = sorted((seen["step"], seen["rank"], seen["micro_batch"]) for seen in sample["seen"])
            assert found == sightings[sample["index"]]
        plan = ask("plan", *source, "--steps", 14)
        sizes = [
            stage["global_batch_size"]
            for stage in plan["stages"]
            for _ in range(stage["first_step"], stage["last_step"] + 1)
        ]
        assert sizes == [sum(len(batch) for batches in ranks for batch in batches) for ranks in loaded.values()]
        assert plan["samples"] == final["consumed_samples"]
        if first is BLEND:
            drawn = [sum(len(sightings[index]) for index in part) for part in (range(40), range(40, 55), range(55, 60))]
            assert [(one["name"], one["drawn"]) for one in plan["sources"]] == list(
                zip(BLEND["sizes"], drawn, strict=True)
            )
            assert (plan["never_used"], plan["skipped"]) == (5, 20)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if not kind.packed], ids=str)
def test_show_reads_every_samplers_state_also_with_another_layout(kind, ask, tmp_path):
    first = kind(size=2)
    take(first, 1 if kind.whole_steps else 3)
    file, step = write(tmp_path / "state.json", first.state_dict()), 1 if kind.from_zero else 2
    for size, overrides in ((2, []), (3, ["data_parallel_size=3"])):
        resumed = kind(rank=1, size=size)
        resumed.load_state_dict(first.state_dict())
        expected = [index for batch in take(resumed, 1 if kind.whole_steps else 6 // size) for index in batch]
        if kind.name == "balanced layout":
            assert "lengths=... and hidden_size=..." in ask("show", file, *overrides, "--step", step, code=2)
            overrides += [f"lengths={[i * 7 % 11 for i in range(first.total_samples)]}", "hidden_size=4096"]
        (rank,) = ask("show", file, *overrides, "--step", step, "--rank", 1)["ranks"]
        assert rank == ask("show", file, *overrides, "--step", step)["ranks"][1]
        assert [index for batch in rank["micro_batches"] for index in batch] == expected


def test_show_names_sources_and_the_entry_that_skips_the_step(ask, tmp_path):
    file = write(tmp_path / "sampler.yaml", BLEND)
    fifth, sixth = (ask("show", file, "--step", step) for step in (5, 6))
    for index, source in zip(fifth["ranks"][0]["micro_batches"][0], fifth["ranks"][0]["sources"][0], strict=True):
        assert source == (
            {"source": "web", "source_index": index} if index < 40 else {"source": "code", "source_index": index - 40}
        )
    assert ask("show", file, f"skip_samples=[{fifth['skip_samples']}]", "--step", 5)["ranks"] == sixth["ranks"]
    assert f"add {fifth['skip_samples']} to skip_samples" in ask("show", file, "--step", 5, text=True)


def test_token_budget_runs_can_be_inspected(ask):
    lengths = [1 + index % 7 for index in range(30)]
    settings = ["name=token_budget", f"lengths={lengths}", "max_tokens=12", "data_parallel_size=2"]
    batches = take(ms.TokenBudgetSampler(lengths, max_tokens=12, data_parallel_rank=1, data_parallel_size=2), 3)
    assert ask("show", *settings, "--step", 3)["ranks"][1]["micro_batches"] == batches[2:]
    seen = ask("locate", *settings, batches[2][0])["samples"][0]["seen"][0]
    assert (seen["step"], seen["rank"]) == (3, 1)
    assert "padding" in ask("plan", *settings, text=True)


def test_a_token_budgets_step_is_shown_located_and_skipped(ask):
    lengths = [1 + index % 7 for index in range(60)]
    settings = [
        "name=token_budget",
        f"lengths={lengths}",
        "max_tokens=12",
        "data_parallel_size=2",
        "batches_per_step=6",
    ]
    batches, skips = take(ms.TokenBudgetSampler(lengths, max_tokens=12), 24), []
    for skipped in range(3):
        run, step = [*settings, f"skip_samples={skips}"], batches[6 + 6 * skipped :][:6]
        shown = ask("show", *run, "--step", 2)
        assert [rank["micro_batches"] for rank in shown["ranks"]] == [step[0::2], step[1::2]]
        seen = ask("locate", *run, step[5][0], "--steps", 2)["samples"][0]["seen"][-1]
        assert (seen["step"], seen["rank"], seen["micro_batch"]) == (2, 1, 2)
        plan = ask("plan", *run, "--steps", 2)
        assert (plan["batches_per_step"], plan["data_parallel_sizes"]) == (6, [1, 2, 3, 6])
        assert plan["skipped"] == sum(map(len, batches[6 : 6 + 6 * skipped]))
        skips.append(shown["skip_samples"])


@pytest.mark.parametrize(
    ("name", "never", "each_epoch", "memory"),
    [("sequential", 7, 7, 0), ("random", 3, 3, 200), ("random_batch", 3, 7, 200), ("shuffled", 0, 0, 0)],
)
def test_plan_counts_unused_samples_memory_and_layouts(name, never, each_epoch, memory, ask):
    sizes = {"micro_batch_size": 2, "global_batch_size": 12, "data_parallel_size": 2}
    plan = ask("plan", f"name={name}", "total_samples=103", *(f"{key}={value}" for key, value in sizes.items()))
    assert (plan["never_used"], plan["left_out_of_each_epoch"], plan["memory_bytes_per_rank"]) == (
        never,
        each_epoch,
        memory,
    )
    assert plan["data_parallel_sizes"] == [1, 2, 3, 6]
    group = [ms.build_sampler({"name": name, **sizes}, 103, data_parallel_rank=rank) for rank in range(2)]
    assert 103 - len({index for sampler in group for batch in take(sampler, 500) for index in batch}) == never


def test_plan_draws_a_plot_whatever_the_sources_are_called(ask, tmp_path):
    config = write(tmp_path / "sampler.yaml", BLEND | {"sizes": {r"$\nonsense$": 40, "b": 20}, "weights": [1, 2]})
    ask("plan", config, "--epochs", 3, "--plot", tmp_path / "plan.png")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("micro", "size", "count"), [(2, 4, 48), (2, 1, 32), (1, 8, 120), (4, 2, 16)])
@pytest.mark.parametrize("from_state", [False, True])
def test_check_resume_counts_what_nvidias_sampler_does_and_its_settings_mend_it(
    micro, size, count, from_state, ask, tmp_path
):
    def rest_of_epoch(count, micro, size):
        released = peers.nemo().MegatronPretrainingRandomSampler
        return {index for rank in range(size) for batch in released(100, count, micro, rank, size) for index in batch}

    due, coming = rest_of_epoch(count, 2, 2), rest_of_epoch(count, micro, size)
    old = [
        "name=random",
        "total_samples=100",
        "micro_batch_size=2",
        "data_parallel_size=2",
        f"consumed_samples={count}",
    ]
    if from_state:
        old = [write(tmp_path / "state.json", ms.MegatronPretrainingRandomSampler(100, count, 2, 0, 2).state_dict())]
    new = ["--to", f"micro_batch_size={micro}", f"data_parallel_size={size}"]
    report = ask("check-resume", *old, *new, code=1)
    assert (report["repeated"], report["missed"]) == (len(coming - due), len(due - coming))
    mended = ask("check-resume", *old, *new, *(f"{key}={value}" for key, value in report["settings"].items()))
    assert (mended["safe"], mended["same_order"], mended["repeated"], mended["missed"]) == (True, True, 0, 0)


def test_check_resume_on_other_orders_and_changes(ask):
    sizes = ["micro_batch_size=2", "data_parallel_size=2", "consumed_samples=4"]
    assert ask("check-resume", "name=shuffled", "total_samples=1e12", *sizes, "--to", "data_parallel_size=7")["safe"]
    reseeded = ask("check-resume", "name=shuffled", "total_samples=1e12", *sizes, "--to", "seed=1", code=1)
    assert (reseeded["settings"], reseeded["exact"]) == (None, False)
    misaligned = ask(
        "check-resume", "name=random", "total_samples=24", *sizes, "--to", "data_parallel_size=3", code=1, text=True
    )
    assert "would not start" in misaligned
    assert "original_data_parallel_size=2" in misaligned
    for total in (10, 10**12 + 2):
        late = ["name=sequential", f"total_samples={total}", *sizes, f"consumed_samples={total + 2}"]
        report = ask("check-resume", *late, "--to", "data_parallel_size=1", code=1)
        assert (report["repeated"], report["missed"], report["exact"]) == (2, 0, True)


def state_after(steps, config, path):
    loader = ms.build_dataloader(range(config["total_samples"]), config, data_parallel_rank=0)
    next(islice(loader.global_batches(), steps - 1, None))
    return write(path, loader.state_dict())


@pytest.mark.parametrize("name", ["random_batch", "random", "sequential", "batch"])
def test_check_resume_on_the_state_of_a_ramp_up_answers_as_on_its_config(name, ask, tmp_path):
    config = RANDOM | {"name": name, "total_samples": 203, "seed": None, "data_parallel_size": 2}
    config |= {"global_batch_size": 24, "rampup_batch_size": [8, 8, 40]}
    state, change = state_after(14, config, tmp_path / "state.json"), ["--to", "data_parallel_size=4"]
    code = int("random" in name)
    expected = ask("check-resume", write(tmp_path / "sampler.yaml", config), "--state", state, *change, code=code)
    assert ask("check-resume", state, *change, code=code) == expected


def test_check_resume_finds_the_size_that_a_ramp_up_ended_at(ask):
    old = ["name=random_batch", "total_samples=203", "micro_batch_size=2", "global_batch_size=0:8 16:24"]
    report = ask("check-resume", *old, "consumed_samples=64", "--to", "global_batch_size=60", code=1)
    assert report["settings"]["original_global_batch_size"] == 24


def test_state_that_two_kinds_of_sampler_could_have_saved_needs_its_config(ask, tmp_path):
    config = RANDOM | {"name": "vision", "total_samples": 64, "data_sharding": False, "data_parallel_size": 2}
    state = state_after(2, config, tmp_path / "state.json")
    assert "Give the config" in ask("check-resume", state, "--to", "data_parallel_size=3", code=2)


@pytest.mark.parametrize(
    ("config", "change"),
    [
        ({"name": "shuffled", "skip_steps": [2]}, "global_batch_size=24"),
        ({"name": "sequential", "seed": None, "total_samples": 59, "data_parallel_size": 6}, "data_parallel_size=1"),
    ],
)
def test_check_resume_needs_the_config_where_state_leaves_the_answer_open(config, change, ask, tmp_path):
    state = state_after(3, RANDOM | {"data_parallel_size": 1} | config, tmp_path / "state.json")
    assert "Give the config" in ask("check-resume", state, "--to", change, code=2)


def test_state_with_steps_of_one_round_asks_what_another_layout_does_to_them(ask, tmp_path):
    state = state_after(2, RANDOM | {"data_parallel_size": 6}, tmp_path / "state.json")
    question = ["show", state, "data_parallel_size=2", "--step", 5]
    assert "Add global_batch_size=12" in ask(*question, code=2)
    assert [ask(*question, f"global_batch_size={size}")["start"] for size in (12, "null")] == [48, 32]


def test_check_resume_knows_one_large_shuffle_from_two(ask):
    old = ["name=shuffled", "total_samples=1e12", "micro_batch_size=8", "consumed_samples=8e6"]
    report = ask("check-resume", *old, "--to", "skip_steps=[5]", code=1)
    assert (report["repeated"], report["missed"]) == (0, 8)


def test_keys_may_be_spelled_as_the_library_takes_them(ask, tmp_path):
    config = write(tmp_path / "sampler.yaml", RANDOM | {"Data-Parallel-Size": 2})
    for overrides, size in (([], 2), (["data_parallel_size=3"], 3), (["data-parallel-size=6"], 6)):
        assert ask("plan", config, *overrides)["data_parallel_size"] == size


class Explosive:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_is_read_without_running_what_it_holds(zipped, ask, tmp_path):
    sampler = ms.build_sampler(RANDOM, 60)
    take(sampler, 12)
    others = {
        "model": torch.nn.Linear(2, 2).state_dict(),
        "args": argparse.Namespace(a={1}),
        "x": Explosive(tmp_path / "ran"),
    }
    checkpoint = {**others, "counts": Counter("ab"), "data": OrderedDict(loader=[sampler.state_dict()])}
    torch.save(checkpoint, tmp_path / "last.ckpt", _use_new_zipfile_serialization=zipped)
    assert ask("show", tmp_path / "last.ckpt", "--step", 3)["ranks"][0]["micro_batches"] == take(sampler, 6)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_with_several_states_asks_which(ask, tmp_path):
    states = {
        name: ms.build_sampler(RANDOM, 60, consumed_samples=count).state_dict() for name, count in (("a", 0), ("b", 12))
    }
    file = write(tmp_path / "states.json", states)
    assert "--key: a, b" in ask("plan", file, code=2)
    assert ask("plan", file, "--key", "b")["consumed_samples"] == 12
    file, config = write(file, {"val_b": states["a"], "b": states["b"]}), write(tmp_path / "sampler.yaml", RANDOM)
    assert ask("plan", config, "--state", file, "--key", "b")["consumed_samples"] == 12


CLEAN = "name: shuffled\ntotal_samples: 1000\nmicro_batch_size: 10\nseed: 10\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        b"# r\xc3\xa9sum\xc3\xa9\nName: ' Shuffled '\ntotal_samples: 1e3\nmicro_batch_size: 10.0\nseed: 1_0\n",
        b'\xef\xbb\xbf{"name": "shuffled",\r\n\t"total_samples": "1_000", "micro_batch_size": 10, "seed": 10}',
        b"defaults:\n- sampler: shuffled\nn: 10\n"
        b"sampler:\n  total_samples: 1000\n  micro_batch_size: ${n}\n  seed: ${n}\n",
    ],
)
def test_a_file_reads_like_a_clean_one_however_it_was_saved(data, ask, tmp_path):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "données 1.yaml").write_bytes(data)
    assert ask("show", tmp_path / "données 1.yaml", "--step", "2.0") == ask(
        "show", tmp_path / "clean.yaml", "--step", 2
    )


def test_a_name_that_the_terminal_cannot_encode_is_escaped(tmp_path):
    config = write(tmp_path / "c.json", {"name": "blend", "sizes": {"café": 9}, "micro_batch_size": 1})
    command = [sys.executable, "-m", "megasamplers", "show", config, "--step", "1"]
    assert b"(caf\\xe9 " in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_overrides_are_written_as_for_hydra(ask, tmp_path):
    file, expected = write(tmp_path / "a.yaml", {"sampler": BLEND}), write(tmp_path / "b.yaml", BLEND | LATER)
    overrides = [
        "sampler.skip_steps={1:[3],2:[8]}",
        "+sampler.changes={90:{web:1,code:2,unused:0}}",
        "micro_batch_size=1e0",
    ]
    assert ask("show", file, *overrides, "--step", 12) == ask("show", expected, "--step", 12)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (None, [], "Can't read"),
        (b"", [], "neither a config nor"),
        (b"name: [shuffled", [], "not valid YAML"),
        (b"\xff\x00\xfe", [], "not UTF-8"),
        (b"PK\x03\x04 cut short", [], "damaged"),
        (b'{"version": 1, "consumed_samples": 4}', [], "lacks order"),
        (b'{"version": 9, "consumed_samples": 4}', [], "Upgrade"),
        (CLEAN.encode() + b"seed: 3\n", [], "'seed' is given twice"),
        (CLEAN.encode() + b"x: !!python/object/apply:os.getcwd []\n", [], "not valid YAML"),
        (CLEAN.replace("seed: 10", "seed: 010").encode(), [], "octal"),
        (CLEAN.encode() + b"skip_steps: [4]\n", ["skip_steps.2=[7]"], "not a mapping"),
        (CLEAN.encode(), ["data_parallel_size=0"], "data_parallel_size=0"),
        (CLEAN.encode(), ["lr=0.1-step=6.ckpt"], "Give one file"),
        (CLEAN.encode(), ["sead=3"], "Did you mean seed"),
        (CLEAN.encode(), ["seed=${nothing}"], "nothing"),
        (CLEAN.encode(), ["micro_batch_size=1.5"], "micro_batch_size"),
        (CLEAN.encode(), ["--rank", "1"], "--rank=1"),
        (CLEAN.encode(), ["--step", "0"], "--step=0"),
        (CLEAN.encode(), ["--stpe", "3"], "--stpe"),
    ],
)
def test_bad_input_gets_a_line_or_two_and_exit_2(data, arguments, message, ask, tmp_path):
    if data is not None:
        (tmp_path / "input").write_bytes(data)
    error = ask("show", tmp_path / "input", "--step", 1, *arguments, code=2)
    assert message in error
    assert len(error.splitlines()) <= 2


def capped(*arguments):
    """The command, in a process with 1 GiB of address space and 10 s of processor time."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-X", "importtime", "-m", "megasamplers", *map(str, arguments)]
    result = subprocess.run(command, preexec_fn=cap, env=environment, capture_output=True, text=True)
    assert "| torch" not in result.stderr
    return result.returncode, "".join(line for line in result.stderr.splitlines() if not line.startswith("import time"))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 50))
PAST_THE_LIMITS = {
    r"2^62": CLEAN.replace("1000", str(2**62 + 1)),
    "2^32 - 1": CLEAN.replace("1000", "1e12").replace("shuffled", "random"),
    "2^24": CLEAN + "global_batch_size: 1e12\n",
    "100000": json.dumps({"name": "blend", "micro_batch_size": 1, "sizes": [1] * 100_001}),
    "64 levels": "name: " + "[" * 10**5 + "]" * 10**5,
    "limit of 64": "[" * 10**6,
    "16 MiB": CLEAN + "#" * 2**24,
    "limit of 16 MiB": CLEAN + BOMB,
    "65535": CLEAN + "global_batch_size: 16777210\nrampup_batch_size: [10, 10, 1e15]\n",
}


@pytest.mark.parametrize("limit", PAST_THE_LIMITS)
def test_each_limit_is_refused_under_a_cap_on_memory_and_time(limit, tmp_path):
    (tmp_path / "sampler.yaml").write_text(PAST_THE_LIMITS[limit])
    code, error = capped("plan", tmp_path / "sampler.yaml")
    assert (code, limit in error) == (2, True), error


def test_too_many_epochs_to_search_and_too_little_memory_are_plain_errors():
    sizes = ["micro_batch_size=1", "total_samples=4e9"]
    code, error = capped("locate", "name=shuffled", *sizes, 5, "--epochs", "1e8", "--limit", "1e8")
    assert (code, "limit for a search" in error) == (2, True)
    code, error = capped("show", "name=random", *sizes, "--step", 1)
    assert (code, "needs 16.0 GB" in error) == (2, True)


@pytest.mark.parametrize(
    "command",
    [["plan"], ["show", "--step", "4e8"], ["locate", "999999999999"], ["check-resume", "--to", "data_parallel_size=8"]],
)
def test_a_trillion_samples_need_neither_torch_nor_memory(command, tmp_path):
    sizes = {"micro_batch_size": 4, "global_batch_size": 2048, "data_parallel_rank": 0, "data_parallel_size": 512}
    sampler = ms.PretrainingSampler(ms.ShuffledOrder(10**12), **sizes, consumed_samples=2048 * 10**8)
    next(forever(sampler))
    torch.save({"sampler": sampler.state_dict(), "weights": torch.ones(3)}, tmp_path / "last.pt")
    assert capped(command[0], tmp_path / "last.pt", *command[1:]) == (0, "")


@pytest.mark.parametrize("command", ["plan", "show", "locate", "check-resume"])
def test_the_examples_in_help_run(command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("web", "code")):
        write_pair(name, documents(5000, seed, longest=10))
    config = {"name": "corpus", "data_path": "3 web 1 code", "seq_length": 8, "micro_batch_size": 1}
    config |= {"global_batch_size": 16, "data_parallel_rank": 0, "data_parallel_size": 4}
    torch.save(ms.build_sampler(config, None, consumed_samples=32).state_dict(), "last.ckpt")
    write(tmp_path / "sampler.yaml", config)
    write(tmp_path / "edited.yaml", config | {"data_path": "1 web 1 code"})
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    for program, *words in commands_in_help(command):
        capsys.readouterr()
        code, (printed, errors) = main(words), capsys.readouterr()
        assert (program, words[0], code) == ("megasamplers", command, int("Unsafe" in printed)) and printed, errors


def test_a_mistyped_command_gets_a_suggestion(ask):
    assert "Did you mean show" in ask("shwo", code=2)


LAUNCHER = """\
run: {name: "${multiply:2,3}", shell: "${HOME:-/root", began: 2024-01-01}
model:
  micro_batch_size: 10
  global_batch_size: ${.micro_batch_size}
  hidden_size: ${divide:8,2}
  data:
    num_workers: ${cpus:}
"""


@pytest.mark.parametrize(
    ("sampler", "overrides"),
    [
        ("sampler: {name: shuffled, seed: 10, num_workers: '${cpus:}'}", []),
        ("    sampler: {name: random, seed: 10}", ["name=shuffled"]),
        ("    train_ds: {shuffle: true, seed: 10, micro_batch_size: 5}", ["model.data.train_ds.micro_batch_size=10"]),
        ("defaults: [sampler@model.sampler: shuffled]", ["seed=10"]),
    ],
)
def test_a_launchers_file_is_resolved_only_as_far_as_the_sampler_needs(sampler, overrides, ask, tmp_path):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (file := tmp_path / "launcher.yaml").write_text(LAUNCHER + sampler)
    given = [file, "total_samples=1000", *overrides]
    assert ask("show", *given, "--step", 2) == ask("show", tmp_path / "clean.yaml", "--step", 2)
    assert "divide" in ask("plan", *given, "model.global_batch_size=${.hidden_size}", code=2)
