"""Rehearsals of a corpus."""

import json
import re
import shutil
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch

from megasamplers import SamplerConfigError, build_dataloader
from megasamplers.cli import main
from megasamplers.rehearse.ledger import Mix, early_repeats
from megasamplers.rehearse.records import Row, Step
from megasamplers.rehearse.report import tokens_beyond
from megasamplers.rehearse.sources import open_dataset, write_pair
from megasamplers.rows.contiguous import ContiguousRows
from tests.support import corpora
from tests.support.examples import commands, commands_in_help
from tests.support.peers import ROOT
from tests.support.rehearsal import Command, rehearse_forked, scenario_of
from tests.support.shards import write_shard

PACKED = ("sampler.packing=best_fit", "sampler.layout=balanced")


@pytest.fixture
def own_data(tmp_path, monkeypatch):
    """Three sources in the working directory, with tokens in the millions."""
    (folder := tmp_path / "my data").mkdir()
    corpora.write_sources(folder, a=200, b=120, c=60)
    monkeypatch.chdir(folder)
    return folder


def rows_by_source(steps):
    return sorted(Counter(sample[0] for step in steps for sample in step.samples).values())


@pytest.mark.long
def test_the_command_shows_that_a_packed_blended_balanced_run_resumes_on_other_ranks(tmp_path):
    arguments = ("sampler=corpus", *PACKED, "ranks=1", "resume.ranks=2", "resume.data_path=1 web 3 books")
    with Command([sys.executable, "-m", "megasamplers", "rehearse", *arguments], tmp_path) as command:
        assert command.finish() == 0, command.stderr
        assert command.leftovers() == []
    assert re.search(r"removed .*code.*; new weights web: 0.25, books: 0.75, after step 6", command.stdout)
    assert re.search(r"tokens repeated +0\ntokens missed +0\nearly repeats +0\nsteps that differ +0\n", command.stdout)
    first, last = map(float, re.search(r"loss +from (\S+) to (\S+)", command.stdout).groups())
    assert last < 0.7 * first


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        (*PACKED, "resume.ranks=4", "resume.micro_batch_size=1"),
        (*PACKED, "sampler.format=transformers", "sampler.multiple=2", "resume.micro_batch_size=8"),
        ("sampler.temperature=2", "sampler.changes={96:{books:1}}", "sampler.num_workers=1", "sampler.split=9,1"),
    ],
    ids=["plain", "balanced", "transformers", "temperature"],
)
def test_a_generated_corpus_resumes_to_the_same_tokens_and_weights(tmp_path, overrides):
    report = rehearse_forked(tmp_path, "sampler=corpus", *overrides)
    assert report.agree, report.as_text()
    assert {len(step.samples) for step in report.interrupted} == {32}
    assert len(rows_by_source(report.interrupted)) == 3


@pytest.mark.long
def test_the_rehearsals_in_the_guide_and_in_help_agree(tmp_path_factory, own_data):
    corpora.write_sources(own_data, web=100, code=100)
    shutil.copy(ROOT / "LICENSE", "my corpus.txt")
    for program, name, *overrides in {*map(tuple, commands("rehearse-corpus") + commands_in_help("rehearse"))}:
        report = rehearse_forked(tmp_path_factory.mktemp("run"), *overrides)
        assert (program, name) == ("megasamplers", "rehearse")
        assert report.agree != ("resume.bare_count=true" in overrides), report.as_text()


@pytest.mark.parametrize(
    ("edit", "rows"),
    [
        (("resume.weights={a:3,b:1}", "sampler.skip_steps=[1,4]"), [40, 120]),
        (("resume.data_path=2 c 1 moved", *PACKED), [53, 107]),
        (("resume.data_path=1 b.bin 1 moved",), [80, 80]),
    ],
    ids=["weights", "sources", "only moved"],
)
def test_an_edit_to_the_users_mix_holds_from_the_restart(tmp_path, own_data, edit, rows):
    for suffix in (".bin", ".idx"):
        shutil.copy(own_data / f"a{suffix}", own_data / f"moved{suffix}")
    report = rehearse_forked(tmp_path, "sampler=corpus", "sampler.data_path=1 a 1 b", "train.kill_after_step=3", *edit)
    assert report.agree, report.as_text()
    assert (rows_by_source(report.interrupted[:2]), rows_by_source(report.interrupted[2:7])) == ([32, 32], rows)


@pytest.mark.parametrize("more", [(), (*PACKED, "sampler.skip_steps=[2]")], ids=["contiguous", "packed"])
def test_a_shard_is_added_and_one_removed_and_no_token_comes_early(tmp_path, more):
    ((_, _, *overrides),) = commands("rehearse-shards")
    report = rehearse_forked(tmp_path, *overrides, *more, "train.epochs=4")
    assert report.agree, report.as_text()
    assert re.search(r"web got 1 shard .*web/2.*; web lost 1 shard .*web/0", report.as_text())
    runs = report.interrupted[: report.checkpoint_step], report.interrupted[report.checkpoint_step :]
    before, after = ({sample[0] for step in run for sample in step.samples} for run in runs)
    assert len(before - after) == len(after - before) == 1
    assert all(Row(*sample).ranges for step in report.interrupted for sample in step.samples)


@pytest.mark.parametrize(
    ("length", "more"),
    [
        (24, ("data.shards=2", "sampler.skip_steps=[2]")),
        (72, ("sampler.longer_rows={web: join, code: restart, books: join}", "sampler.data_path=1 web 1 code 1 books")),
        (48, (*PACKED, "sampler.longer_rows=restart")),
    ],
    ids=["shorter", "longer", "packed"],
)
def test_the_length_changes_at_the_restart_and_no_token_comes_early(tmp_path, own_data, length, more):
    corpora.write_sources(own_data, web=200, code=120, books=60)
    report = rehearse_forked(tmp_path, "sampler=corpus", f"resume.seq_length={length}", *more)
    assert report.agree, report.as_text()
    assert f"rows of {length} tokens in place of 32" in report.as_text()
    before, after = report.interrupted[: report.checkpoint_step], report.interrupted[report.checkpoint_step :]
    assert 32 <= max(Row(*sample).tokens for sample in before[-1].samples) <= 33
    assert length - 2 <= max(Row(*sample).tokens for sample in after[0].samples) <= length + 1
    if "restart" not in str(more):  # Without the step after the change, each source ends its epoch too soon.
        assert early_repeats([*before, after[0]._replace(samples=[]), *after[1:]], report.scenario.mix)


@pytest.fixture
def own_folders(own_data):
    """The overrides for a config with sources, stages and exclude, which gets a shard and loses one."""
    for number, name in enumerate(("web/0", "web/1", "web/2", "new/0", "code/0")):
        write_shard(name, [range(1000 * number, 1000 * number + 40), range(10**4, 10**4 + 700 + number)], "datatrove")
    return (
        *("sampler=corpus", "sampler.sources={web: web, code: code}", "sampler.weights={web: 1}"),
        *("sampler.stages={4K: {web: 3, code: 1}}", "sampler.exclude={web/0.ds: [0]}"),
        *("resume.sources={web: [web, new], code: code}", "resume.exclude={web/0.ds: [0], web/1.ds: all}"),
    )


def test_the_users_folders_are_edited_through_the_config_and_left_as_they_were(tmp_path, own_data, own_folders):
    def files():
        return {path: path.stat().st_mtime_ns for path in (own_data, *own_data.rglob("*"))}

    before, report = files(), rehearse_forked(tmp_path, *own_folders)
    assert report.agree, report.as_text()
    assert files() == before
    assert [len(rows_by_source(report.interrupted[:steps])) for steps in (1, 4, 5)] == [3, 4, 5]


@pytest.mark.parametrize("is_generated", [True, False])
def test_rows_that_an_edit_cuts_elsewhere_are_caught_in_both_runs(tmp_path, own_folders, monkeypatch, is_generated):
    def shifted_by_the_edit(arguments):
        corpus = open_dataset(arguments)
        for rows in corpus.shards.datasets if "all" in str(arguments.get("exclude")) else ():
            rows._offset = lambda epoch, rows=rows: ContiguousRows._offset(rows, epoch) + 1
        return corpus

    monkeypatch.setattr("megasamplers.rehearse.rank.open_dataset", shifted_by_the_edit)
    generated = ("sampler=corpus", "data.shards=2", "resume.exclude={web/0: all}")
    report = rehearse_forked(tmp_path, *(generated if is_generated else own_folders))
    assert report.as_text().endswith("a source repeated tokens before it had given all the others.")
    assert not report.agree


def test_a_bare_count_shows_its_damage_to_folders_too(tmp_path, own_folders):
    report = rehearse_forked(tmp_path, *own_folders, "resume.bare_count=true")
    assert report.corpus_counts["tokens_repeated"] > 0


def test_the_kill_waits_for_a_skip_that_an_edit_would_move(tmp_path):
    edit = ("sampler=corpus", "sampler.skip_steps=[11]", "resume.weights={web:1,code:1,books:8}")
    assert scenario_of(*edit, folder=tmp_path).killed.job.hold_after_step == 13
    with pytest.raises(SamplerConfigError, match="skip that is still to come"):
        scenario_of(*edit, "train.kill_after_step=7", folder=tmp_path)


def test_a_bare_count_after_an_edit_shows_the_damage(tmp_path, own_data):
    edit = ("sampler.data_path=3 a 1 b", "resume.weights={a:1,b:3}", "resume.bare_count=true")
    report = rehearse_forked(tmp_path, "sampler=corpus", "train.kill_after_step=3", *edit)
    found = json.loads(report.as_json())
    assert found["tokens_repeated"] == found["tokens_missed"] == 32 * found["samples_repeated"] > 0
    assert found["early_repeats"] >= 32  # Source a had given 48 rows, and now goes on as if it had given 16.
    assert (found["agree"], found["first_step_that_differs"]) == (False, 3)
    assert report.as_text().endswith("Save the loader's state.")
    assert not replace(report, unbroken=report.interrupted, differences=type(report.differences)(0, 0, [], 0.0)).agree


@pytest.mark.parametrize("packing", ["chunk", "best_fit"])
def test_one_wrong_token_in_a_batch_is_seen_in_its_row(own_data, packing):
    corpus = open_dataset({"data_path": "a b", "seq_length": 32, "packing": packing})
    batch = next(iter(build_dataloader(corpus, {"name": "corpus", "micro_batch_size": 3})))

    def recorded():
        return Step(1, [row._replace(ranges=()) for row in corpus.rows_in(batch)], 0.0)

    right = recorded()
    assert sum(row.tokens for row in right.samples) == torch.numel(batch["tokens"])
    batch["tokens"][-1, -1] += 256  # The model itself can't tell these two apart.
    assert tokens_beyond([recorded()], [right]) == right.samples[-1].tokens


@pytest.mark.parametrize(
    ("steps", "skipped", "early"),
    [
        ("a00 a01, a10 b00, c00 a11", "", 0),
        ("a00 a01, a10", "", 1),  # Another shard has a row left.
        ("a00 a01, a10", "b", 0),
        ("a00 a00 a00", "", 2),
        ("a00 b00, a10", "", 1),  # So has its own.
        ("a00 a01, b00, a10", "", 1),  # And one that was added.
        ("a00, a01, c00, a10", "", 0),  # One that was removed is not waited for.
    ],
)
def test_a_repeat_is_early_until_its_source_has_given_every_row(steps, skipped, early):
    """A row is written as its shard, epoch and number. From step 3 on, c stands in place of b."""
    rows = [[Row(a, int(b), int(c), 1, "", ()) for a, b, c in step.split()] for step in steps.split(",")]
    mix = Mix({1: [{"a": 2, "b": 1}], 3: [{"a": 2, "c": 1}]}, {2: Counter(skipped)})
    assert early_repeats([Step(n, step, 0.0) for n, step in enumerate(rows, 1)], mix) == early


def test_a_large_corpus_is_rehearsed_on_a_part_of_it(tmp_path, own_data):
    assert scenario_of("sampler=corpus", "sampler.data_path=a b c", "sampler.seq_length=1").unbroken.job.steps == 32


def test_generated_sources_are_the_files_that_megatron_writes(tmp_path):
    write_pair(tmp_path / "ours", corpora.documents(9))
    corpora.write_pair(tmp_path / "checked", corpora.documents(9))
    assert all(
        (tmp_path / f"ours.{x}").read_bytes() == (tmp_path / f"checked.{x}").read_bytes() for x in ("bin", "idx")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resume.weights={web:1}", "Add sampler=corpus"),
        ("sampler.data_path=a", "not a setting of random, but of corpus"),
        ("sampler=corpus sampler.data_path=nowhere", "there is no nowhere.idx"),
        ("sampler=corpus sampler.data_path=c", "too short"),
        ("sampler=corpus sampler.data_path=a data.synthetic=true", "remove data.path, data.synthetic"),
        ("sampler=corpus data.max_samples=1", "too short"),
        ("sampler=corpus resume.weights={webb:1}", "Did you mean web?"),
        ("sampler=corpus sampler.part=valid", "Remove sampler.part"),
        ("sampler=corpus data.shards=100", "too short to cut 300 files"),
        ("sampler=corpus data.shards=2 resume.exclude={web/2:all}", "none of the shards"),
        ("sampler=corpus resume.sources={a:web} resume.data_path=web", "Give one of the two"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(own_data, capsys, arguments, message):
    assert main(["rehearse", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_skip_excuses_each_source_only_for_its_own_rows(tmp_path):
    mix = scenario_of("sampler=corpus", "sampler.skip_steps=[3,4]", folder=tmp_path).mix
    assert {step: sorted(rows.values()) for step, rows in mix.skipped.items()} == {3: [13, 19, 32]}
