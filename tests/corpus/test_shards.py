"""Sources of shards: what a restart may change, stages, exclusions, and how well steps are mixed."""

import json
import logging
import os
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.corpus.account import lanes, standing
from megasamplers.corpus.account.records import Content, Shard, Source
from megasamplers.corpus.edits import MixSettings
from tests.support.shards import APART, write_shard, write_unique

L = 16
SIZE = 100 * L + 1  # Tokens for 100 rows, with none left out.


@pytest.fixture(autouse=True)
def _two_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["web/a", "web/b", "code/c"], 1):
        write_unique(name, number, SIZE)


def loader(state=None, **keys):
    data = {} if "data_path" in keys else {"sources": {"web": "web"}}
    one = ms.build_dataloader(None, {"name": "corpus", "seq_length": L, "micro_batch_size": 10} | data | keys)
    if state:
        one.load_state_dict(json.loads(json.dumps(state)))
    return one


BOTH = {"sources": {"web": "web", "code": "code"}}


def rows(one, steps, key="tokens"):
    batches = one.global_batches()
    return np.concatenate([batch[key] for _ in range(steps) for batch in next(batches).micro_batches])


def shards_in(tokens):
    return dict(Counter((tokens[:, 0] // APART).tolist()))


def begun(steps=4, **keys):
    one = loader(**keys)
    return rows(one, steps), one.state_dict()


def remove(prefix):
    for suffix in (".bin", ".idx"):
        os.remove(prefix + suffix)


def is_each_once(*parts):
    tokens = np.concatenate(parts).ravel()
    return len(np.unique(tokens)) == len(tokens)


def test_a_shard_that_arrives_late_is_read_whole_before_anything_repeats(caplog):
    before, state = begun(16)
    write_unique("web/new", 4, SIZE, "npy")
    after = rows(loader(state), 14)
    assert is_each_once(before, after)
    assert shards_in(after) == {1: 20, 2: 20, 4: 100}
    assert "web got 1 shard ['web/new.npy'], 71.4% of what its epoch has left" in caplog.text
    assert "weights" not in caplog.text


def test_a_shard_that_comes_back_gives_its_rest_and_makes_up_no_epoch():
    first, state = begun(4)
    away = loader(state, exclude={"web/a": "all"})
    assert shards_in(rows(away, 33)) == {2: 330}
    back = rows(loader(away.state_dict()), 13)
    assert shards_in(back) == {1: 80, 2: 50}
    assert is_each_once(first[first[:, 0] // APART == 1], back[back[:, 0] // APART == 1])


def test_an_excluded_shard_is_never_opened():
    _, state = begun()
    with open("web/a.idx", "wb") as file:
        file.write(b"damaged")
    assert shards_in(rows(loader(state, exclude={os.path.abspath("web/a.bin"): "all"}), 2)) == {2: 20}


def test_a_source_may_lose_all_its_shards_and_keeps_its_number():
    keys = BOTH | {"weights": {"web": 1, "code": 1}, "stages": {160: {"web": 3, "code": 1}}}
    _, state = begun(**keys)
    assert {*rows(loader(state, **keys, exclude={"web/a": "all", "web/b": "all"}), 2, "dataset_id")} == {1}


def documents_of(number, tokens=SIZE):
    return np.split(number * APART + np.arange(tokens), range(37, tokens, 37))


@pytest.mark.parametrize(
    ("path", "documents", "cause"),
    [
        ("web/a", documents_of(9), "web/a holds other data than before"),
        ("web/clean", documents_of(1)[:-2] + documents_of(1)[-1:], "begins as 'web/a' does"),
        ("web/clean", documents_of(1)[1:], "ends as 'web/a' does"),
        ("web/merged", documents_of(1) + documents_of(9), "begins as 'web/a' does"),
    ],
)
@pytest.mark.parametrize("as_prefix", [False, True])
def test_a_read_shard_that_was_rewritten_is_refused(path, documents, cause, as_prefix):
    _, state = begun(**{"data_path": "web/a web/b"} if as_prefix else {})
    remove("web/a")
    write_shard(path, documents)
    with pytest.raises(ms.StateMismatchError, match=f"{cause}(?s:.*)up to 20 of its 100 rows.*exclude"):
        loader(state, **{"data_path": [path, "web/b"]} if as_prefix else {})


@pytest.mark.parametrize("end", [np.zeros(1024, int), np.arange(1024)], ids=["padding", "shared by two"])
def test_a_common_end_is_no_evidence(end):
    remove("web/a")
    for number in (5, 6)[: 1 + end.any()]:
        write_shard(f"web/{number}", [*documents_of(number), end])
    _, state = begun()
    write_shard("web/7", [*documents_of(7), end])
    assert 7 in shards_in(rows(loader(state), 2))


def test_shards_may_trade_names():
    before, state = begun()
    write_unique("web/a", 4, SIZE), write_unique("web/b", 1, SIZE), write_unique("web/c", 2, SIZE, "llmc")
    assert is_each_once(before, rows(loader(state), 26))


def test_a_shard_that_has_given_nothing_may_change_in_any_way():
    _, state = begun(**BOTH, weights={"web": 1, "code": 0})
    write_shard("code/c", documents_of(3)[:-5])
    assert shards_in(rows(loader(state, **BOTH, weights={"web": 0, "code": 1}), 2)) == {3: 20}

    def corpus(length):
        return ms.Corpus({"web": ms.ChunkedDataset("web/a", L), "code": ms.ChunkedDataset("code/c", length)})

    config = {"name": "corpus", "micro_batch_size": 10, "weights": {"web": 1, "code": 0}}
    one, other = (ms.build_dataloader(corpus(length), config) for length in (L, 2 * L))
    rows(one, 2)
    other.load_state_dict(one.state_dict())
    assert np.array_equal(rows(one, 2), rows(other, 2))


@pytest.mark.parametrize("edit", [{"split": "8,1,1"}, {"packing": "best_fit", "seq_length": 64}])
def test_other_rows_from_a_read_shard_are_refused(edit):
    _, state = begun(split="9,1,0")
    with pytest.raises(ms.StateMismatchError, match="has its rows made in another way"):
        loader(state, **{"split": "9,1,0"} | edit)


def test_shards_are_not_edited_before_a_skip_nor_sought_behind_an_edit():
    _, state = begun(skip_steps=[7])
    write_unique("web/new", 4, SIZE)
    with pytest.raises(ms.StateMismatchError, match=r"skip that is still to come(?s:.*)exclude"):
        loader(state, skip_steps=[7])
    one = loader(state)
    first = rows(one, 2)
    with pytest.raises(ms.StateMismatchError, match="the shards of web were edited"):
        one.consumed_samples = 30
    with pytest.raises(ms.SamplerConfigError, match="epochs=1 has no meaning"):
        one.global_batches(epochs=1)
    one.consumed_samples = 40
    assert np.array_equal(rows(one, 2), first)


@pytest.mark.parametrize("keys", [{}, {"data_path": "web"}], ids=str)
def test_a_bare_count_is_refused_at_the_first_batch_unless_the_run_is_unedited(keys, caplog):
    whole = rows(loader(**keys), 6)
    one = loader(consumed_samples=40, **keys)
    assert len(one) == 16
    with pytest.raises(ms.SamplerConfigError, match="unedited=true"):
        next(iter(one))
    one.load_state_dict(begun(**keys)[1])
    assert np.array_equal(rows(one, 2), whole[40:])
    assert np.array_equal(rows(loader(consumed_samples=40, unedited=True, **keys), 2), whole[40:])
    assert not caplog.text
    peeked = loader(**keys)
    rows(peeked, 2)
    peeked.consumed_samples = 10
    assert np.array_equal(rows(peeked, 1), whole[10:20])
    peeked.consumed_samples = 40
    with pytest.raises(ms.SamplerConfigError, match="unedited=true"):
        rows(peeked, 1)


def test_progress_follows_shards_into_another_source_and_leaves_their_skips_out():
    _, state = begun(4, data_path="1 web/a 1 web/b 1 code/c", skip_steps=[2])
    one = loader(state, sources={"x": "web/a", "y": "web/b", "z": "code"}, skip_steps=[2])
    one = loader(one.state_dict(), sources={"new": "web/a.bin", "rest": ["web/b", "code"]}, skip_steps=[2])
    assert sum(source["tokens"] for source in one.progress().values()) == one.consumed_tokens == 40 * L


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_released_run_goes_on_in_a_folder_with_the_rows_that_its_epoch_began_with(workers):
    old = loader(data_path="web/a web/b")
    rows(old, 7)
    new = loader(**workers)
    rows(new, 1)
    new.load_state_dict(old.state_dict())
    assert sorted(rows(new, 13).tolist()) == sorted(rows(old, 13).tolist())
    assert (np.diff(rows(new, 20)) != 1).sum() <= 2  # Contiguous now, but for each shard's wrap.


def test_an_epoch_of_shuffled_documents_cant_go_on_in_a_file_without_them():
    _, state = begun(data_path="web/a web/b")
    remove("web/a")
    write_unique("web/a", 1, SIZE, "npy")
    one = loader()
    with pytest.raises(ms.StateMismatchError, match="no table of them"):
        one.load_state_dict(state)
    assert np.array_equal(rows(one, 2), rows(loader(), 2))


@pytest.mark.parametrize("rule", [{}, {"temperature": 1.0001}], ids=str)
def test_weights_by_size_follow_the_data_and_end_no_stage_or_reweight(rule):
    keys = BOTH | rule
    states = [begun(3, **keys)[1], begun(3, **keys, stages={160: {"web": 1}})[1]]
    one = loader(**keys)
    one.reweight({"web": 1})
    rows(one, 3)
    write_unique("code/d", 4, 3 * SIZE)
    assert abs(rows(loader(states[0], **keys), 9, "dataset_id").sum() - 60) <= 1
    assert not rows(loader(states[1], **keys, stages={160: {"web": 1}}), 9, "dataset_id").any()
    assert not rows(loader(one.state_dict(), **keys), 9, "dataset_id").any()


def test_a_stage_begins_with_the_first_step_at_or_after_its_trained_tokens():
    keys = BOTH | {"weights": {"web": 1}, "stages": {"0.5K": {"code": 1}}, "skip_steps": [2]}
    one = loader(**keys)
    assert rows(one, 6, "dataset_id").tolist() == [0] * 40 + [1] * 20
    assert one.consumed_tokens == 960
    assert one.progress() == {"web": {"tokens": 640, "epochs": 0.25}, "code": {"tokens": 320, "epochs": 0.2}}
    _, state = begun(2, **keys)
    resumed = loader(state, **keys | {"skip_steps": None, "skip_samples": [[10, 20]], "micro_batch_size": 7})
    assert rows(resumed, 3, "dataset_id").tolist() == [0] * 14 + [1] * 7


def test_max_epochs_counts_what_todays_shards_have_given():
    write_unique("code/big", 5, 20 * SIZE)
    keys = BOTH | {"weights": {"web": 1, "code": 1}, "max_epochs": {"web": 1}, "train_tokens": "16K"}
    before, state = begun(50, **keys)
    remove("web/a")
    write_unique("web/new", 4, SIZE)
    one = loader(state, **keys)
    assert is_each_once(before, rows(one, 50))
    assert 0.98 <= one.progress()["web"]["epochs"] <= 1


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (BOTH | {"weights": {"web": 1}}, "has none for code"),
        ({"stages": {1: {"web": 1}}, "changes": {1: {"web": 1}}}, "stages and changes both"),
        ({"stages": {"1K": {"web": 1}, 1000: {"web": 1}}}, "twice"),
        ({"stages": {"1K": {"webb": 1}}}, "not a source.*web"),
        ({"changes": {"8T": {"web": 1}}}, "use stages"),
        ({"train_tokens": "1M", "train_samples": 5}, "both set the run's length"),
        ({"shuffle": False}, "shuffle=False is for"),
        ({"data_path": "web", "sources": {"web": "web"}}, "either sources or data_path"),
        ({"sources": ["web"]}, "must map names to paths"),
        ({"sources": {"web": {"path": "web", "weight": 1}}}, "goes in weights"),
        ({"sources": {"web": ["web", "web/a"]}}, "hold the same data"),
        ({"sources": {"web": "web", "again": "web/*"}}, "hold the same data"),
        ({"exclude": {"web/z": "all"}}, "none of the shards"),
        ({"exclude": {"web/a": [44]}}, "document of web/a in exclude"),
        ({"exclude": {"web/a": ["9:99999"]}}, "within 0:1601"),
        ({"exclude": {"web/a": ["3-7"]}}, "Give all, or a list"),
        ({"exclude": ["web/a"]}, "must map shards"),
    ],
    ids=str,
)
def test_a_bad_config_names_its_cause(keys, cause):
    with pytest.raises(ms.SamplerConfigError, match=cause):
        loader(**keys)


def test_a_change_far_past_the_end_of_the_run_suggests_stages():
    with pytest.warns(UserWarning, match="use stages"):
        loader(changes={160_000: {"web": 1}}, train_samples=1000)


def test_a_source_with_much_in_shards_that_give_no_row_is_refused():
    write_unique("web/tiny", 5, L), write_shard("web/empty", [])
    assert len(loader().dataset) == 200
    write_unique("web/tiny2", 6, L), write_unique("web/tiny3", 7, L)
    with pytest.raises(ms.SamplerConfigError, match=r"1\.5% of its tokens in shards too short"):
        loader()
    assert len(loader(**BOTH, weights={"web": 0, "code": 1}).dataset) == 300


@pytest.mark.parametrize("keys", [{}, {"data_path": "web/a web/b"}, {"packing": "best_fit", "seq_length": 74}], ids=str)
def test_excluded_tokens_stay_in_their_places_unseen(keys):
    def epoch(**more):
        batches = list(loader(**keys, **more, micro_batch_size=1))
        return [np.concatenate([batch[key][0] for batch in batches]) for key in ("tokens", "labels", "loss_mask")]

    plain, excluded = epoch(), epoch(exclude={"web/a": [3, "500:520"], "web/b.idx": 0}, eod_token=7)
    unwanted = [*range(APART + 111, APART + 148), *range(APART + 500, APART + 520), *range(2 * APART, 2 * APART + 37)]
    for before, after in zip(plain[:2], excluded[:2], strict=True):
        assert np.array_equal(after, np.where(np.isin(before, unwanted), 7, before))
    assert np.array_equal(excluded[2], plain[2] * ~np.isin(plain[1], unwanted))


def test_a_later_exclusion_moves_nothing():
    one = loader()
    rows(one, 4)
    changed, plain = rows(loader(one.state_dict(), exclude={"web/a": ["0:800"]}), 9), rows(one, 9)
    assert np.array_equal(changed, np.where(plain < APART + 800, 0, plain))


def test_split_cuts_each_shard_and_held_out_rows_never_move(caplog):
    write_unique("web/bare", 4, SIZE, "npy")
    train, valid = (loader(split="3,1", part=part, micro_batch_size=1) for part in ("train", "valid"))
    trained = {token for key in ("tokens", "labels") for token in rows(train, 4 * len(train), key).ravel().tolist()}
    held = np.concatenate([batch["tokens"] for batch in valid])
    assert {number: held[held // APART == number].min() % APART for number in (1, 2, 4)} == {1: 1221, 2: 1221, 4: 1201}
    assert trained.isdisjoint(held.ravel().tolist())
    assert is_each_once(held)
    assert np.array_equal(held, np.concatenate([batch["tokens"] for batch in valid]))
    remove("web/b")
    with caplog.at_level(logging.WARNING):
        loader(valid.state_dict(), split="3,1", part="valid"), loader(train.state_dict(), split="3,1")
    assert "held-out shards have changed" in caplog.text
    assert "held-out losses may shift" in caplog.text


def test_packed_shards_give_each_document_once_across_an_edit():
    keys = {"packing": "best_fit", "seq_length": 74, "micro_batch_size": 1, "layout": "balanced"}
    one = loader(**keys)
    batches = [next(iter(one))["tokens"][0] for _ in range(30)]
    write_unique("web/new", 4, SIZE, "datatrove")
    other = loader(one.state_dict(), **keys).global_batches()
    batches += [next(other).micro_batches[0]["tokens"][0] for _ in range(36)]
    assert sorted(np.concatenate(batches).tolist()) == [n * APART + at for n in (1, 2, 4) for at in range(SIZE)]


def test_a_corpus_of_shards_is_an_ordinary_dataset():
    one = loader(**BOTH, layout="contiguous")
    ordered = pickle.loads(pickle.dumps(ms.OrderedDataset(one.dataset, one.batch_sampler.order, 700)))
    assert np.array_equal([ordered[n]["tokens"] for n in range(700)], rows(one, 70))
    assert not one.dataset[None]["loss_mask"].any()
    with pytest.raises(ms.SamplerConfigError, match="consumed_tokens needs"):
        _ = ms.build_dataloader(range(4), {"name": "shuffled", "micro_batch_size": 1}).consumed_tokens


def test_a_shard_that_is_overwritten_during_the_run_is_named():
    one = loader()
    rows(one, 1)
    shutil.copyfile("code/c.bin", "web/a.bin")
    with pytest.raises(ms.SamplerConfigError, match=r"a\.bin has changed"):
        rows(one, 1)


def order_over(sizes, longest_lane=256):
    shards = [Shard(str(n), size, content=Content(size, f"h{n}", f"t{n}")) for n, size in enumerate(sizes)]
    return MixSettings(0, [Source("all", shards, longest_lane)], {0: np.ones(1)}, None).order()


def lane_of(order, shard, epoch):
    now = order.account.standing
    return now.lanes(np.array([shard]), np.array([now.counts_in(shard, epoch)[-1]]))[0]


@pytest.mark.parametrize("topic", ["every other shard", "the first half", "stretches of 300 rows"])
def test_the_steps_of_a_corpus_sorted_by_topic_are_mixed_as_a_full_shuffles_are(topic):
    order, size = order_over([8192] * 2048), 1024
    assert lane_of(order, 0, 0) == 256
    width = {"every other shard": 8192, "the first half": 2**23, "stretches of 300 rows": 300}[topic]
    for start in (0, 2**23):
        shares = (order.take(range(start, start + 200 * size)).reshape(-1, size) // width % 2).mean(axis=1)
        assert abs(shares.mean() - 0.5) < 0.01
        assert shares.std() < 1.2 * 0.5 / size**0.5  # A random draw's.


def test_neighbours_in_a_lane_come_a_round_apart_and_lanes_in_a_new_order_each_round():
    order = order_over([4 * lanes.LANES + 3])
    indices = order.take(range(order.total_samples))
    where = np.argsort(indices)
    assert np.array_equal(indices[where], np.arange(len(indices)))
    gaps = where[1:-3:4] - where[0:-3:4]
    assert gaps.min() > 0
    assert abs(gaps.mean() - lanes.LANES) < 2
    assert abs(np.corrcoef(where[0:-3:4], where[1:-3:4])[0, 1]) < 0.02
    assert abs(np.corrcoef(where[0:-7:4], where[4:-3:4])[0, 1]) < 0.02


def test_an_epoch_keeps_its_lanes_when_its_source_grows(monkeypatch):
    monkeypatch.setattr(standing, "LANES", 50)
    before, state = begun(7)
    write_unique("web/new", 4, 2 * SIZE - 1)
    one = loader(state)
    assert is_each_once(before, rows(one, 33))
    order = one.batch_sampler.order
    assert [lane_of(order, *pair) for pair in ((0, 0), (2, 0), (0, 1))] == [4, 8, 8]


def test_state_grows_with_the_shards_and_the_edits_but_not_with_both():
    for number in range(10, 310):
        write_unique(f"web/part-{number:05d}", number, 3 * L + 1, "npy")
    sizes, state = [], None
    for number in range(20):
        write_unique(f"web/late-{number}", 400 + number, SIZE, "npy")
        one = loader(state)
        rows(one, 1)
        sizes.append(len(json.dumps(state := one.state_dict())))
    assert state["version"] == 3
    assert sizes[0] < 100 * 300
    assert sizes[-1] - sizes[0] < 20 * 150
    assert loader(state).state_dict() == state
