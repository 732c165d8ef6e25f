"""Restarts at which a corpus must do the right thing, or else refuse."""

import json
import os
from pathlib import Path

import pytest

import megasamplers as ms
from tests.corpus.test_corpus import loader, on_disk, saved, shares, steps
from tests.support.corpora import documents, write_pair, write_sources

EVEN = {"names": "web code", "weights": {"web": 1, "code": 1}}


@pytest.mark.parametrize("entry", [48, 36])
def test_a_new_entry_in_changes_ends_a_reweight_though_it_has_the_first_weights(entry):
    one = loader(**EVEN)
    steps(one, 2)
    one.reweight({"code": 1})
    steps(one, 2)
    for _ in range(2):
        one = loader(**EVEN, state=one.state_dict(), changes={entry: {"web": 1, "code": 1}})
        assert shares(steps(one, 2)) == {"web": 12, "code": 12}


@pytest.mark.parametrize("changes", [None, {240: {"web": 1, "code": 1}}], ids=str)
def test_no_cap_rewrites_a_reweight(changes):
    capped = EVEN | {"max_epochs": {"code": 8}, "changes": changes}
    one = loader(**capped, train_samples=8000)
    one.reweight({"web": 1, "code": 1})
    steps(one, 2)
    resumed = loader(**capped, state=one.state_dict(), train_samples=8008)
    assert shares(steps(resumed, 18)) == {"web": 108, "code": 108}
    if changes:
        assert 60 <= shares(steps(resumed, 647))["code"] <= 8 * 23 - 120


@pytest.mark.parametrize(
    "edit",
    [
        {"weights": {"web": 1, "code": 5, "math": 1}},
        {"changes": {36: {"code": 1}}},
        {"names": "web code"},
        {"names": "web code math books"},
    ],
    ids=str,
)
def test_an_edit_that_would_move_a_skip_is_refused(edit):
    with pytest.raises(ms.StateMismatchError, match="before a skip that is still to come"):
        loader(state=saved(2), skip_steps=[5], **edit)


def test_so_is_a_reweight_after_a_load():
    resumed = loader(state=saved(2), skip_steps=[5])
    with pytest.raises(ms.StateMismatchError, match="before a skip that is still to come"):
        resumed.reweight({"code": 1})
    resumed.reweight({"code": 1}, at_step=6)


def test_so_is_one_of_a_blend():
    config = {"name": "blend", "sizes": [50, 50], "micro_batch_size": 4}
    state = ms.build_sampler(config, 100, consumed_samples=8).state_dict()
    ms.build_sampler(config, 100, skip_steps=[5], changes={20: [1, 0]}).load_state_dict(state)
    with pytest.raises(ms.StateMismatchError, match="Put the new weights in changes, from position 20 on"):
        ms.build_sampler(config, 100, skip_steps=[5], changes={12: [1, 0]}).load_state_dict(state)


@pytest.mark.parametrize(
    ("config", "edit"),
    [
        ({}, {"changes": {60: {"code": 1}}}),
        ({}, {"changes": {54: {"code": 1}}}),
        ({}, {"names": "math web code"}),
        ({"weights": {"web": 1, "code": 9, "math": 0}, "max_epochs": {"code": 3}, "train_samples": 120}, {}),
    ],
    ids=["after it", "inside it", "reordered", "caps, which count it"],
)
def test_other_restarts_leave_out_the_rows_that_were_seen(config, edit):
    unbroken = steps(loader(**config), 5)
    resumed = loader(state=saved(2, **config), skip_steps=[5], **config | edit)
    assert steps(resumed, 2) == unbroken[2:4]
    core = resumed.batch_sampler.order.order
    assert sorted(resumed.dataset[index] for index in core.take(range(48, 60))) == unbroken[4]


def test_a_reweight_that_the_loaded_state_never_had_is_refused_and_one_that_it_had_is_not():
    first = loader()
    first.reweight({"math": 1}, at_step=5)
    steps(first, 20)
    one = loader()
    one.reweight({"math": 1}, at_step=5)
    with pytest.raises(ms.SamplerConfigError, match="at_step=5 has passed"):
        one.load_state_dict(saved(20))
    assert one.consumed_samples == 0
    one.load_state_dict(first.state_dict())
    assert steps(one, 2) == steps(first, 2)


@pytest.mark.parametrize("spelling", ["a", "./a", "{folder}/a", "a.bin", "link/a"])
def test_a_file_that_has_grown_is_refused_under_any_spelling(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    os.symlink(".", "link")
    state = on_disk(write_pair("a", documents(41)[:40]), consumed_samples=8).state_dict()
    write_pair("a", documents(41))
    with pytest.raises(ms.StateMismatchError, match="other data than before") as error:
        on_disk(spelling.format(folder=tmp_path)).load_state_dict(state)
    assert "new name" not in str(error.value) and "a file of their own" in str(error.value)


def test_weights_that_another_sampler_would_ignore_are_refused():
    corpus, config = ms.Corpus({"a": [1], "b": [2]}, {"a": 9, "b": 1}), {"name": "shuffled", "micro_batch_size": 1}
    for build in (
        lambda: ms.build_sampler(config, corpus),
        lambda: ms.build_sampler(config, ms.RandomSeedDataset(corpus)),
        lambda: ms.ResumableLoader(corpus, ms.build_sampler(config, 2)),
    ):
        with pytest.raises(ms.SamplerConfigError, match="Use name: corpus"):
            build()
    assert len(ms.build_dataloader(corpus, config, name="evaluation")) == 2
    assert len(ms.build_dataloader(ms.Corpus({"a": [1], "b": [2]}, {"a": 3, "b": 3}), config)) == 2


def test_two_copies_of_a_file_are_refused_unless_one_is_idle(tmp_path):
    one, other = (write_pair(tmp_path / name, documents(9)) for name in "ab")
    with pytest.raises(ms.SamplerConfigError, match="hold the same data"):
        next(iter(on_disk([one, other])))
    assert next(iter(on_disk([1, one, 0, other])))["dataset_id"].tolist() == [0] * 4


RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/released-0.2/corpus-edits.json").read_text())


@pytest.mark.parametrize("run", RELEASED, ids=lambda run: run["name"])
def test_a_corpus_that_release_0_2_edited_goes_on_as_it_would_have(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    write_sources(Path(), web=90, code=40, math=30)
    write_pair("copy", documents(30, 3, 3 * 10**6))
    resumed = ms.build_dataloader(None, run["config"])
    resumed.load_state_dict(run["state"])
    walk = resumed.global_batches()
    assert [[batch["tokens"].tolist() for batch in next(walk)] for _ in run["next"]] == run["next"]
