"""A source gives each of its rows once before it gives any again, whatever a restart does."""

import json
import logging
import random
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest

import megasamplers as ms
from tests.support.corpora import documents, write_pair, write_sources

SIZES = {"web": 60, "code": 23, "math": 7, "books": 41}


def loader(names="web code math", state=None, sizes=SIZES, **config):
    corpus = ms.Corpus({name: [(name, row) for row in range(sizes[name])] for name in names.split()})
    one = ms.build_dataloader(
        corpus, {"name": "corpus", "micro_batch_size": 2, "global_batch_size": 12, "collate_fn": list} | config
    )
    if state:
        one.load_state_dict(json.loads(json.dumps(state)))
    return one


def steps(one, count):
    walk = one.global_batches()
    return [sorted(row for batch in next(walk) for row in batch) for _ in range(count)]


def shares(rows):
    return Counter(name for step in rows for name, _ in step)


def saved(count=3, names="web code math", **config):
    one = loader(names, **config)
    steps(one, count)
    return one.state_dict()


@pytest.mark.parametrize("packing", ["chunk", "best_fit"])
@pytest.mark.parametrize("seed", range(12))
def test_no_token_repeats_or_is_lost_through_any_restarts(tmp_path, seed, packing):
    rng, state, seen = random.Random(seed), None, {}
    paths = write_sources(tmp_path, web=90, code=40, math=12, books=60)
    for restart in range(9):
        if rng.random() < 0.3:
            which = rng.randrange(4)
            for end in (".bin", ".idx"):
                shutil.move(paths[which] + end, f"{paths[which]}-moved{end}")
            paths[which] += "-moved"
        if not restart or rng.random() < 0.7:
            weights = {place: rng.choice([0.1, 1, 3]) for place in rng.sample(range(4), rng.randint(1, 4))}
        micro, size = rng.choice([(1, 1), (2, 3), (3, 2), (1, 6)])
        config = {
            "name": "corpus",
            "data_path": {paths[place]: weight for place, weight in weights.items()},
            "seq_length": 24,
            "packing": packing,
            "micro_batch_size": micro,
            "global_batch_size": rng.choice([6, 12]),
            "layout": rng.choice(["mixed", "balanced", "strided"]),
            "collate_fn": list,
        }
        group = [
            ms.build_dataloader(None, config, data_parallel_rank=rank, data_parallel_size=size) for rank in range(size)
        ]
        for one in group if state else ():
            one.load_state_dict(state)
        walks = [one.global_batches() for one in group]
        for _ in range(rng.randint(1, 5)):
            if rng.random() < 0.3:
                change = {paths[rng.choice(list(weights))]: 1}, rng.choice([None, 60, 99])
                for one in group:
                    one.reweight(*change)
            for row in (row for walk in walks for batch in next(walk) for row in batch):
                source = int(row["tokens"][0]) // 10**6 - 1
                assert row["dataset_id"] == list(weights).index(source)
                seen.setdefault(source, Counter())[tuple(row["tokens"].tolist())] += 1
        state = json.loads(json.dumps(group[0].state_dict()))
        assert all(one.state_dict() == state for one in group)
        # At every restart, what a source has given is some whole epochs and a part of the next, with no row twice.
        for source, given in seen.items():
            (rows,) = ms.Corpus.from_data_path(paths[source], 24, packing=packing).sources.values()
            epochs = [
                Counter(tuple(rows.get_in_epoch(i, e)["tokens"].tolist()) for i in range(len(rows)))
                for e in range(given.total() // len(rows) + 1)
            ]
            assert sum(epochs[:-1], Counter()) <= given <= sum(epochs, Counter())


@pytest.mark.parametrize(
    "config", [{}, {"max_epochs": {"math": 4}, "train_samples": 240, "skip_steps": [4, 9]}], ids=str
)
def test_resuming_at_every_step_equals_never_stopping(config):
    config = {"weights": {"web": 6, "code": 3, "math": 2}, "changes": {100: {"code": 1, "web": 1}}, **config}

    def step(one, number):
        if number == 2:
            one.reweight({"web": 1})
            one.reweight({"code": 5, "web": 1}, at_step=6)
        return steps(one, 1)[0]

    unbroken, state = loader(**config), None
    for number in range(1, 17):
        resumed = loader(
            ["web code math", "math web code"][number % 2], state, micro_batch_size=number % 3 + 1, **config
        )
        assert step(resumed, number) == step(unbroken, number)
        state = resumed.state_dict()


def test_an_edit_holds_from_the_saved_position_and_one_line_says_so(caplog):
    state = saved(5, weights={"web": 6, "code": 3, "math": 1})
    with caplog.at_level(logging.WARNING, "megasamplers"):
        loader(state=state, weights={"web": 0.6, "code": 0.3, "math": 0.1})
        one = loader("books web code", state, weights={"books": 2, "web": 1, "code": 3})
    (line,) = caplog.messages
    assert all(part in line for part in ("step 6", "added ['books']", "removed ['math']", "code: 0.5"))
    assert shares(steps(one, 10)) == {"books": 40, "web": 20, "code": 60}
    for ends in (lambda: one.total_steps(1), lambda: one.global_batches(epochs=1)):
        with pytest.raises(ms.SamplerConfigError, match="sources have changed"):
            ends()


def test_reweighted_weights_outlive_a_restart_unless_the_config_was_edited():
    one = loader()
    one.reweight({"math": 1})
    steps(one, 2)
    assert shares(steps(loader(state=one.state_dict()), 2)) == {"math": 24}
    assert shares(steps(loader(state=one.state_dict(), changes={36: {"web": 1}}), 2)) == {"math": 12, "web": 12}
    assert shares(steps(loader(state=one.state_dict(), weights={"web": 0, "code": 1, "math": 0}), 2)) == {"code": 24}


def test_an_edit_that_a_past_change_would_hide_is_refused():
    first, changes = {"web": 1, "code": 1, "math": 1}, {12: {"web": 1}}
    state = saved(weights=first, changes=changes)
    for names, weights in (("web code math", first | {"code": 5}), ("web code math books", first | {"books": 1})):
        with pytest.raises(ms.StateMismatchError, match="entry for 12 in changes or stages overrides"):
            loader(names, state, weights=weights, changes=changes)
    for harmless in (loader("web code", state, weights={"web": 1, "code": 1}, changes=changes), loader("web", state)):
        assert shares(steps(harmless, 1)) == {"web": 12}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_reweight_inside_a_loop_takes_effect_from_the_next_step_whatever_was_read_ahead(options):
    def run(**options):
        one, rows = loader(global_batch_size=4, **options), []
        for _ in range(2):
            length, before = len(one), len(rows)
            for number, batch in enumerate(one):
                rows.append(batch)
                if number % 7 == 0 or number == length - 3:
                    one.reweight({("web", "code", "math")[number % 3]: 1})
            assert len(rows) - before == length
        return rows

    rows = run(**options)
    assert rows == run()
    assert (shares(rows[2:8]), shares(rows[8:16])) == ({"web": 12}, {"code": 16})


def test_a_change_far_enough_ahead_reads_nothing_twice(tmp_path):
    def collate(rows):
        with open(tmp_path / "reads", "a") as file:
            file.write("x")
        return rows

    one = loader(num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    for number, _ in enumerate(one):
        if number == 1:
            one.reweight({"math": 1}, at_step=4)
    assert len((tmp_path / "reads").read_text()) == number + 1
    one.reweight({"math": 1}, at_step=4)  # A restarted script asks again.
    with pytest.raises(ms.SamplerConfigError, match="at_step=4 has passed"):
        one.reweight({"web": 1}, at_step=4)


def test_a_rare_source_gets_its_due_when_the_weights_change_at_every_step():
    nudged = {1024 * n: {"web": 0.6 + n % 7 * 1e-4, "code": 0.3996 - n % 7 * 1e-4, "math": 0.0004} for n in range(1000)}
    order = loader(changes=nudged).batch_sampler.order
    assert abs(np.count_nonzero(order.take(range(1_024_000)) >= 83) - 409.6) <= 2


def test_a_long_history_makes_a_small_state():
    sizes, rng = {f"s{n}": 5 for n in range(100)}, random.Random(0)
    changes = {12 * n: {name: rng.random() for name in sizes} for n in range(1000)}
    one = loader(" ".join(sizes), sizes=sizes, changes=changes, consumed_samples=12000)
    assert len(json.dumps(one.state_dict())) < 10**6


def test_locate_inverts_the_mix_through_changes():
    order = loader(
        changes={17: {"math": 3, "web": 1}, 40: {"code": 1}, 41: {"web": 1, "code": 1e-2}}
    ).batch_sampler.order
    positions = np.arange(700)
    assert list(map(order.locate, order.take(positions).tolist(), order.sample_epochs(positions).tolist())) == list(
        range(700)
    )
    assert order.locate(89, epoch=50) is None


def test_every_rank_sees_every_source():
    for rank in range(8):
        sizes = {"micro_batch_size": 1, "global_batch_size": 8, "data_parallel_rank": rank, "data_parallel_size": 8}
        assert 25 < shares(steps(loader("web code", weights={"web": 1, "code": 1}, **sizes), 100))["web"] < 75


def test_temperature_sets_the_weights_and_is_refused_beside_them():
    assert shares(steps(loader("web code", sizes={"web": 900, "code": 100}, temperature=2), 10)) == {
        "web": 90,
        "code": 30,
    }
    with pytest.raises(ms.SamplerConfigError, match="Keep one"):
        loader(temperature=2, weights={"web": 1, "code": 1, "math": 1})


EVEN = {"weights": {"web": 1, "code": 1, "math": 1}, "max_epochs": 2}


@pytest.mark.parametrize("changes", [None, {60: {"web": 1, "math": 5}}], ids=str)
def test_max_epochs_caps_each_source_gives_the_rest_to_others_and_warns_past_the_end(changes):
    one = loader(**EVEN, train_samples=144, changes=changes)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        drawn = shares(steps(one, 12))
    assert 12 <= drawn["math"] <= 14 and (changes or 44 <= drawn["code"] <= 46)
    with pytest.warns(UserWarning, match="more often than max_epochs"):
        steps(one, 4)


def test_a_longer_run_is_capped_with_the_rows_already_given_and_the_impossible_is_refused():
    first = loader(**EVEN, train_samples=72)
    before = steps(first, 4)
    drawn = shares(before + steps(loader(state=first.state_dict(), **EVEN, train_samples=168), 10))
    assert (11 <= drawn["math"] <= 14, 43 <= drawn["code"] <= 46) == (True, True)
    assert shares(steps(loader(**EVEN, train_samples=180), 15)) == {"web": 120, "code": 46, "math": 14}
    with pytest.raises(ms.SamplerConfigError, match="max_epochs can't be kept"):
        loader(**EVEN, train_samples=192)
    with pytest.raises(ms.SamplerConfigError, match="Set train_samples"):
        loader(**EVEN)


def test_a_bare_count_goes_on_and_warns(caplog):
    assert steps(loader(consumed_samples=24), 2) == steps(loader(), 4)[2:]
    assert "alone, which can't show" in caplog.text


def on_disk(data_path, **config):
    return ms.build_dataloader(
        None, {"name": "corpus", "data_path": data_path, "seq_length": 8, "micro_batch_size": 4} | config
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"seed": 1}, "seed was 0, and is 1"),
        ({"split": "9,1"}, "split was"),
        ({"packing": "best_fit", "oversized": "skip"}, "packing was"),
    ],
)
def test_known_data_with_other_options_is_refused_also_under_a_new_path(tmp_path, config, message):
    old, new = (write_pair(tmp_path / name, documents(50)) for name in ("old", "new"))
    state = on_disk(old, consumed_samples=8).state_dict()
    on_disk(new).load_state_dict(state)
    with pytest.raises(ms.StateMismatchError, match=message):
        on_disk(new, **config).load_state_dict(state)


def test_a_known_name_with_other_data_is_refused(tmp_path):
    docs = documents(50)
    state = on_disk(write_pair(tmp_path / "a", docs), consumed_samples=8).state_dict()
    docs[31][0] += 1
    with pytest.raises(ms.StateMismatchError, match="holds other data than before: sample was"):
        on_disk(write_pair(tmp_path / "a", docs)).load_state_dict(state)
    with pytest.raises(ms.StateMismatchError, match="rows was 23, and is 24"):
        loader(state=saved(), sizes=SIZES | {"code": 24})
    with pytest.raises(ms.StateMismatchError, match="seed: 0 was saved"):
        loader(state=saved(), seed=1)


def test_a_weight_is_a_share_of_tokens_and_a_schedule_counts_tokens(tmp_path):
    long, short = (
        write_pair(tmp_path / "l", documents(9, 0, 1, 90, 80)),
        write_pair(tmp_path / "s", documents(300, 0, 10**6, 2)),
    )
    run = list(on_disk([1, long, 1, short], step_batch_size_schedule="0:4 64:8").global_batches(steps=6))
    assert [step.consumed_samples for step in run] == [4, 8, 16, 24, 32, 40]
    assert sum(int((batch["tokens"] < 10**6).sum()) for step in run for batch in step) == 160


def test_a_held_out_part_is_the_same_in_every_pass_and_ignores_the_course_of_training(tmp_path):
    paths = write_sources(tmp_path, web=300, code=100)
    config = {
        "split": "8,2",
        "skip_steps": [1],
        "consumed_samples": 8,
        "changes": {4: {"code": 1}},
        "global_batch_size": "0:4 64:12",
    }

    def rows(one):
        return [
            row for batch in one for row, pad in zip(batch["tokens"].tolist(), one.is_padding, strict=True) if not pad
        ]

    valid = on_disk(paths, part="valid", **config)
    next(iter(valid))
    assert rows(valid) == rows(valid)
    assert sorted(rows(valid)) == sorted(row["tokens"].tolist() for row in valid.dataset)
    assert not {*np.ravel(rows(valid))} & {*np.ravel(rows(on_disk(paths, split="8,2")))}
    weighted = rows(on_disk([1, paths[0], 3, paths[1]], part="valid", **config))
    alone = on_disk([1, paths[0], 3, paths[1]], part="valid", split="8,2", micro_batch_size=1)
    assert weighted == rows(alone)
    assert abs(sum(row[0] < 2 * 10**6 for row in weighted) - len(weighted) / 4) <= 1


def test_an_edit_wins_over_a_reweight_also_where_a_skip_begins():
    one = loader(skip_steps=[3])
    steps(one, 2)
    one.reweight({"web": 1})
    resumed = loader(state=one.state_dict(), skip_steps=[3], weights={"web": 0, "code": 1, "math": 0})
    assert shares(steps(resumed, 2)) == {"code": 24}


def test_other_caps_leave_reweighted_weights_in_force():
    one = loader(max_epochs=40, train_samples=240)
    one.reweight({"web": 1})
    for train_samples in (480, 960):
        steps(one, 1)
        one = loader(state=one.state_dict(), max_epochs=40, train_samples=train_samples)
    assert shares(steps(one, 2)) == {"web": 24}


@pytest.mark.parametrize(
    "change", [{"global_batch_size": 24}, {"global_batch_size": 4}, {"skip_steps": ["3-5"]}], ids=str
)
def test_a_reweight_that_is_still_to_come_stays_with_its_step(change):
    one = loader(weights={"web": 0, "code": 0, "math": 1})
    one.reweight({"web": 1}, at_step=5)
    one.reweight({"code": 1}, at_step=7)
    steps(one, 2)
    resumed = loader(state=one.state_dict(), weights={"web": 0, "code": 0, "math": 1}, **change)
    assert [[*shares([step])] for step in steps(resumed, 6)] == [["math"]] * 2 + [["web"]] * 2 + [["code"]] * 2


def test_a_reweight_by_step_survives_a_later_load_and_is_refused_under_a_dispatcher():
    one = loader()
    one.reweight({"math": 1}, at_step=4)
    one.load_state_dict(saved(3))
    assert shares(steps(one, 1)) == {"math": 12}
    ms.DispatchLoader(one)
    with pytest.raises(ms.SamplerConfigError, match="Use the key changes"):
        one.reweight({"web": 1})


def test_a_seek_into_a_past_with_a_removed_source_is_refused():
    one = loader("web code", saved(3))
    expected = steps(one, 2)
    with pytest.raises(ms.StateMismatchError, match="used math, which has since been removed"):
        one.consumed_samples = 12
    one.consumed_samples = 36
    assert steps(one, 2) == expected


def test_caps_count_skipped_rows_and_each_source_that_passes_one_warns():
    one = loader(**EVEN, train_samples=96, skip_steps=["2-5"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps(one, 8)
        assert not caught
        steps(one, 9)
    assert len({str(warning.message) for warning in caught}) == 3


def test_a_held_out_part_is_never_taken_for_another(tmp_path):
    web, code = write_sources(tmp_path, web=300, code=100)
    config = {"name": "corpus", "micro_batch_size": 1, "part": "valid"}
    with pytest.raises(ms.SamplerConfigError, match="holds the part train"):
        ms.build_dataloader(ms.Corpus.from_data_path(web, 8, split="9,1"), config)
    for data_path in (f"VALID: 1 0.9:1 {web}", {"train": None, "validation": [web]}):
        with pytest.raises(ms.SamplerConfigError, match="only for valid"):
            on_disk(data_path)
    valid = on_disk({"train": [1, web], "validation": [code]}, part="valid", weights={"web": 2}, split="9,1")
    assert (valid.dataset.names, valid.dataset.sources[code].document_range) == ([code], (0, 100))
    valid.load_state_dict(on_disk([web, code], split="9,1", part="valid").state_dict())


def test_another_range_of_known_data_may_be_added_unless_it_overlaps(tmp_path):
    (web,) = write_sources(tmp_path, web=300)
    state = on_disk(f"1 0:0.5 {web}", consumed_samples=8).state_dict()
    on_disk(f"1 0:0.5 {web} 1 0.5:1 {web}").load_state_dict(state)
    with pytest.raises(ms.StateMismatchError, match="split was"):
        on_disk(f"1 0:0.5 {web} 1 0.4:1 {web}").load_state_dict(state)


def test_a_sampler_alone_keeps_its_datasets_fingerprint_and_one_without_is_refused():
    config, rows = {"name": "shuffled", "micro_batch_size": 1}, ms.ChunkedDataset(documents(9), 4)
    state = ms.build_sampler(config, rows).state_dict()
    with pytest.raises(ms.StateMismatchError, match="seed was 0"):
        ms.build_sampler(config, ms.ChunkedDataset(documents(9), 4, seed=1)).load_state_dict(state)
    with pytest.raises(ms.StateMismatchError, match="none to compare"):
        ms.build_dataloader(range(len(rows)), config).load_state_dict(state)
