"""Another seq_length at a restart. tests/corpus/test_shard_lives.py mixes that with every other edit."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import megasamplers as ms
from megasamplers.corpus.account import standing
from tests.corpus.test_shards import BOTH, SIZE, L, _two_folders, begun, is_each_once, loader, rows, shards_in  # noqa: F401
from tests.support.shards import APART, write_unique

FIXTURES = Path(__file__).parents[1] / "fixtures"


def in_one_piece(tokens):
    return (np.diff(tokens) == 1).all(axis=1)


def flat(*parts):
    return np.concatenate([part.ravel() for part in parts])


@pytest.mark.parametrize("keys", [{}, {"data_path": "web/a web/b"}, {"num_workers": 2}], ids=str)
def test_shorter_rows_go_on_with_exactly_the_unseen_tokens(keys):
    before, state = begun(8, **keys)
    after = rows(loader(state, seq_length=4, **keys), 48)
    assert len(np.unique(flat(before, after))) == 2 * (SIZE - 1)


def test_scattered_rests_must_choose_and_each_source_gets_its_choice(caplog):
    before, state = begun(6, **BOTH)
    with pytest.raises(ms.StateMismatchError, match=r"left of \['web', 'code'\] .*\n.*longer_rows=join.*=restart"):
        loader(state, **BOTH, seq_length=4 * L)
    with pytest.raises(ms.StateMismatchError, match=r"left of \['code'\]"):
        loader(state, **BOTH, seq_length=4 * L, longer_rows={"web": "join"})
    one = loader(state, **BOTH, seq_length=4 * L, longer_rows={"web": "join", "code": "restart"})
    assert "rows of 64 tokens in place of 16; ['code'] begin their next epoch early" in caplog.text
    first, state = rows(one, 3), one.state_dict()
    then = rows(one, 3)
    for keys in ({}, {"longer_rows": "restart"}):  # It acts once, so the key may go, or stay in the config.
        assert np.array_equal(rows(loader(state, **BOTH, seq_length=4 * L, **keys), 3), then)
    web, code = first[first[:, 0] < 3 * APART], first[first[:, 0] >= 3 * APART]
    assert is_each_once(flat(before, web)) and not in_one_piece(web).any()
    assert is_each_once(code) and in_one_piece(code).sum() >= len(code) - 1 and not is_each_once(flat(before, code))


def test_a_shard_that_comes_back_from_an_earlier_length_restarts_alone():
    keys = {"seq_length": 4 * L, "longer_rows": "restart"}
    without = loader(begun(2)[1], exclude={"web/b": "all"}, **keys)
    first = rows(without, 2)
    then = rows(loader(without.state_dict(), **keys), 3)
    assert shards_in(then) == {1: 5, 2: 25} and is_each_once(first, then)


def test_strict_false_joins_rather_than_give_up_the_state():
    before, state = begun(8)
    (one := loader(seq_length=4 * L)).load_state_dict(state, strict=False)
    assert is_each_once(flat(before, rows(one, 3))) and one.consumed_tokens == 2 * (SIZE - 1)


@pytest.mark.parametrize("value", ["joined", {"webb": "join"}, {"web": True}])
def test_a_bad_choice_is_refused_at_once(value):
    with pytest.raises(ms.SamplerConfigError, match="longer_rows"):
        loader(longer_rows=value)


def test_long_tails_need_no_choice_and_give_rows_in_one_piece(monkeypatch):
    monkeypatch.setattr(standing, "LANES", 4)
    before, state = begun(5)
    after = rows(loader(state, seq_length=4 * L, longer_rows="restart", micro_batch_size=12), 3)
    assert is_each_once(flat(before, after))
    assert in_one_piece(after).mean() > 0.8


def test_untouched_shards_are_cut_afresh_and_count_as_long():
    before, state = begun(18)
    write_unique("web/new", 4, SIZE)
    after = rows(loader(state, seq_length=4 * L, micro_batch_size=29), 1)
    assert is_each_once(flat(before, after))
    assert in_one_piece(after[after[:, 0] // APART == 4]).sum() >= 24


def test_a_seam_begins_a_document_and_takes_its_label_from_the_shard():
    _, state = begun(8)
    masks = {"eod_token": 7, "reset_position_ids": True, "reset_attention_mask": True, "create_attention_mask": True}
    batch = next(iter(loader(state, seq_length=2 * L, longer_rows="join", layout="balanced", **masks)))
    tokens, positions = batch["tokens"].numpy(), batch["position_ids"].numpy()
    assert (batch["labels"] == batch["tokens"] + 1).all() and batch["loss_mask"].all()
    assert (positions[:, L] == 0).all() and (np.diff(tokens)[positions[:, 1:] > 0] == 1).all()
    assert np.array_equal((~batch["attention_mask"][:, 0]).sum(axis=2), positions + 1)


def test_stretches_that_meet_again_have_no_seam():
    state = None
    for length in (8, 3, 12, 8):
        one = loader(state, seq_length=length, longer_rows="join", eod_token=7, reset_position_ids=True)
        batches = list(islice(one, 5))
        state = one.state_dict()
    tokens, positions = (np.concatenate([batch[key] for batch in batches]) for key in ("tokens", "position_ids"))
    assert np.array_equal(np.diff(tokens) == 1, positions[:, 1:] > 0)


def test_a_rest_that_is_too_short_for_a_row_waits_for_shorter_ones():
    write_unique("web/b", 2, 100 * SIZE)
    before, state = begun(100)
    long = loader(state, seq_length=2048, longer_rows="join", micro_batch_size=1)
    middle = rows(long, 3)
    assert shards_in(middle) == {2: 3}
    left = 101 * SIZE - 2 - len(flat(before, middle))
    after = rows(loader(long.state_dict(), micro_batch_size=left // L), 1)
    assert is_each_once(flat(before, middle, after))
    assert len(np.unique(flat(before, after)[flat(before, after) < 2 * APART])) == SIZE - 1


def test_packed_rows_can_only_restart():
    list(islice(first := loader(packing="best_fit", seq_length=80), 2))
    state = first.state_dict()
    for length, choice in ((40, None), (160, "join")):
        with pytest.raises(ms.StateMismatchError, match="(?s)can't be cut anew.*longer_rows=restart"):
            loader(state, packing="best_fit", seq_length=length, longer_rows=choice)
    one = loader(state, packing="Best-Fit", seq_length=160, longer_rows="restart", micro_batch_size=1)
    tokens = flat(*(batch["tokens"].numpy() for batch in islice(loader_rows(one), len(one.dataset))))
    assert sorted(tokens) == [n * APART + token for n in (1, 2) for token in range(SIZE)]
    assert one.consumed_tokens == 20 * 80 + len(one.dataset) * 160


def loader_rows(one):
    return (batch for step in one.global_batches() for batch in step.micro_batches)


def test_documents_in_memory_are_cut_anew_too():
    def build(length):
        sources = {"many": np.arange(1000).reshape(-1, 25), "lone": [np.arange(1000, 1999)]}
        corpus = ms.Corpus({name: ms.ChunkedDataset(documents, length) for name, documents in sources.items()})
        return ms.build_dataloader(corpus, {"name": "corpus", "micro_batch_size": 2})

    rows(first := build(10), 99)  # The lone document's second epoch leaves out its head.
    before, second = rows(first, 30), build(1)
    second.load_state_dict(first.state_dict())
    assert len(np.unique(flat(before, rows(second, 698)))) == 1996


def test_state_of_format_2_goes_on_at_another_length():
    released = json.loads((FIXTURES / "released-0.2/corpus-of-prefixes.json").read_text())
    keys = {"sources": {"all": "."}, "split": "9,1"}
    rest = flat(rows(loader(released["state"], **keys, micro_batch_size=3 * 92 - 70), 1))
    after = flat(rows(one := loader(released["state"], **keys, seq_length=2 * L, longer_rows="join"), 10))
    assert is_each_once(after) and len(np.setdiff1d(after, rest)) < 3 * L  # Those that no row had held.
    assert one.consumed_tokens == 70 * L + 200 * L


def test_stages_the_runs_length_and_a_batch_schedule_count_true_tokens():
    keys = BOTH | {"weights": {"web": 1}, "stages": {2000: {"code": 1}}, "step_batch_size_schedule": "0:10 1600:20"}
    _, state = begun(5, **keys)
    one, seen = loader(state, **keys, seq_length=L // 2), []
    for step in one.global_batches(steps=20):
        seen.append((one.consumed_tokens, step.num_microbatches, int(step.micro_batches[0]["dataset_id"].max())))
    assert seen[9:] == [(1600, 1, 0), (1760, 2, 0), (1920, 2, 0), (2080, 2, 0), (2240, 2, 1), (2400, 2, 1)]
    assert {name: own["tokens"] for name, own in one.progress().items()} == {"web": 2080, "code": 320}
    again = loader(one.state_dict(), **keys, seq_length=L // 2)
    assert np.array_equal(rows(again, 2), rows(one, 2))


def test_max_epochs_holds_over_the_whole_run():
    keys = BOTH | {"weights": {"web": 1, "code": 1}, "max_epochs": {"code": 0.5}, "train_tokens": 3200}
    _, state = begun(10, **keys)
    rows(one := loader(state, **keys, seq_length=4), 40)
    assert one.consumed_tokens == 3200
    assert 0.48 < one.progress()["code"]["epochs"] <= 0.5


def test_what_would_give_other_rows_is_refused():
    _, state = begun(skip_steps=[7])
    with pytest.raises(ms.StateMismatchError, match="skip that is still to come"):
        loader(state, seq_length=8, skip_steps=[7])
    one = loader(begun()[1], seq_length=8)
    with pytest.raises(ms.SamplerConfigError, match="seq_length has changed, so a plain DataLoader"):
        next(iter(DataLoader(one.dataset, batch_sampler=one.batch_sampler)))
    with pytest.raises(ms.SamplerConfigError, match="seq_length has changed, so an OrderedDataset"):
        ms.OrderedDataset(one.dataset, one.batch_sampler.order, 100)
    with pytest.raises(ms.SamplerConfigError, match="has no meaning"):
        one.total_steps(1)
    with pytest.raises(ms.StateMismatchError, match="cut anew"):
        one.consumed_samples = 10
    with pytest.raises(IndexError):
        one.dataset.get_in_epoch(int(one.batch_sampler.order.take([40])[0]), 0)


def test_reweight_works_on_rows_that_were_cut_anew():
    before, state = begun(6, **BOTH)
    one = loader(state, **BOTH, seq_length=8, num_workers=1)
    batches = iter(one)
    middle = next(batches)["tokens"].numpy()
    one.reweight({"code": 1})
    after = np.concatenate([batch["tokens"] for batch in islice(batches, 10)])
    assert shards_in(after) == {3: 100} and is_each_once(flat(before, middle, after))
