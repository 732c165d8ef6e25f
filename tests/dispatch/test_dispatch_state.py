"""Resuming, abandoned passes and epochs, over each kind of loader."""

import itertools
import json

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from megasamplers import (
    DispatchLoader,
    EvaluationSampler,
    PretrainingSampler,
    ResumableLoader,
    SequentialOrder,
    ShuffledOrder,
    StateMismatchError,
    TokenBudgetSampler,
)
from tests.support.processes import run_ranks

ALONE = {"data_parallel_rank": 0, "data_parallel_size": 1}


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def resumable(order=None, global_batch_size=None, **options):
    order = order or ShuffledOrder(14)
    sampler = PretrainingSampler(order, micro_batch_size=2, global_batch_size=global_batch_size, **ALONE)
    return ResumableLoader(range(order.total_samples), sampler, **options)


def shuffled_by_epoch():
    return DistributedSampler(range(13), num_replicas=1, rank=0)


SOURCES = {
    "plain": lambda: DataLoader(range(13), 2, sampler=shuffled_by_epoch()),
    "stream": lambda: DataLoader(Stream(range(13)), 2),
    "resumable": resumable,
    "torchdata": lambda: StatefulDataLoader(range(13), 2, sampler=shuffled_by_epoch()),
    "torchdata stream": lambda: StatefulDataLoader(Stream(range(13)), 2),
}


def take(loader, count=None):
    return [batch.tolist() for batch in itertools.islice(loader, count)]


def train(loader, sized):
    """From the loop that trainers write: each batch, its real rows, the batches left by len(), and the state."""
    for epoch in itertools.count(loader.epoch):
        loader.set_epoch(epoch)
        for done, batch in enumerate(loader, start=1):
            left = len(loader) - done if sized else None
            assert not sized or (left == 0) == loader.end_of_dataloader
            yield (batch.tolist(), loader.real_rows, left), loader.state_dict()


def test_resuming_after_any_batch_equals_never_stopping():
    sources = {
        **SOURCES,
        "steps that aren't whole rounds": lambda: resumable(global_batch_size=6),
        "endless stream": lambda: ResumableLoader(
            range(9), TokenBudgetSampler([1, 2, 3] * 3, max_tokens=4, endless=True, **ALONE)
        ),
    }
    modes = [{"split_batches": True}, {"drop_last": True}, {"replicate": True}, {"skip_batches": 1}]
    cases = [(name, {}) for name in sources] + list(itertools.product(["plain", "resumable"], modes))

    def main(rank):
        states = []
        for name, options in cases:
            unbroken, sized = DispatchLoader(None if rank else sources[name](), **options), "stream" not in name
            whole = [(None, unbroken.state_dict()), *itertools.islice(train(unbroken, sized), 9)]
            for done, (_, state) in enumerate(whole[:-2]):
                resumed = DispatchLoader(None if rank else sources[name](), **options)
                resumed.load_state_dict(json.loads(json.dumps(state)))
                assert resumed.state_dict() == state
                for (batch, _), (expected, _) in zip(train(resumed, sized), whole[done + 1 : done + 3], strict=False):
                    assert batch == expected, (name, options, done)
                states.append(state)
        return states

    first, second = run_ranks(2, main)
    assert first == second


def test_torchdata_resumes_its_own_shuffle_under_workers_from_a_weights_only_checkpoint(tmp_path):
    live, resumed = (DispatchLoader(StatefulDataLoader(range(12), 2, shuffle=True, num_workers=1)) for _ in range(2))
    take(live, 2)
    torch.save(live.state_dict(), tmp_path / "state.pt")
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert len(resumed) == 4
    assert take(resumed) == take(live)


def test_state_goes_on_with_nothing_repeated_or_missed_on_a_group_of_another_size():
    def main(rank):
        pair, results = dist.new_group([1, 2]), {}
        for name, source in SOURCES.items():
            before, state = [], None
            if rank:
                loader = DispatchLoader(source(), group=pair)
                before, state = take(loader, 1), loader.state_dict()
            states = [state]
            dist.broadcast_object_list(states, src=2)
            loader = DispatchLoader(source())
            loader.load_state_dict(states[0])
            results[name] = before + [batch[: loader.real_rows].tolist() for batch in loader]
        return results

    ranks = run_ranks(3, main)
    for name in SOURCES:
        rows = sorted(row for results in ranks for batch in results[name] for row in batch)
        assert rows == list(range(14 if name == "resumable" else 13)), name


def test_an_abandoned_pass_loses_nothing_that_was_read_ahead():
    sources = [
        lambda: iter(DataLoader(range(16), 2)),
        lambda: DataLoader(Stream(iter(range(16))), 2),
        lambda: StatefulDataLoader(range(16), 2),
        lambda: resumable(SequentialOrder(16)),
        lambda: resumable(SequentialOrder(16), num_workers=1),
    ]

    def main(rank):
        for source in sources:
            loader = DispatchLoader(source())
            replaced = iter(loader)
            seen = take(replaced, 1) + take(loader, 1)
            assert take(replaced) == []
            loader.set_epoch(5)  # None of these sources has epochs to choose from.
            assert seen + take(loader) == [[row, row + 1] for row in range(2 * rank, 16, 4)]

    run_ranks(2, main)


def test_a_step_left_half_done_is_read_again_by_the_live_loader_and_by_a_restored_one():
    def main(rank):
        live, restored = (DispatchLoader(resumable(SequentialOrder(24), global_batch_size=8)) for _ in range(2))
        batches = iter(live)
        take(batches, 3)
        assert len(live) == 6
        assert live.state_dict()["loader"]["consumed_samples"] == 8
        restored.load_state_dict(live.state_dict())
        batches.close()
        assert len(live) == len(restored) == 4
        assert take(live) == take(restored) == [[row, row + 1] for row in range(8 + 2 * rank, 24, 4)]

    run_ranks(2, main)


def resumed_after(rounds, build, state=None):
    """What `rounds` rounds deliver, and the state that a fresh loader has once it has loaded the one after them."""
    loader, fresh = build(), build()
    if state:
        loader.load_state_dict(state)
    delivered = take(loader, rounds)
    fresh.load_state_dict(loader.state_dict())
    return delivered, fresh.state_dict()


def one_by_one(global_batch_size, rank=0, size=1):
    ranks = {"data_parallel_rank": rank, "data_parallel_size": size}
    sampler = PretrainingSampler(SequentialOrder(48), micro_batch_size=1, global_batch_size=global_batch_size, **ranks)
    return ResumableLoader(range(48), sampler)


@pytest.mark.parametrize(("options", "rounds", "expected"), [("sharded", 4, [16, 18]), ("replicate", 4, [6, 6])])
def test_a_loader_with_a_share_for_each_group_resumes(options, rounds, expected):
    def main(rank):
        group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]

        def build():
            return DispatchLoader(one_by_one(6, rank // 2, 2), group=group, **{options: True})

        return resumed_after(1, build, resumed_after(rounds, build)[1])[0][0][0]

    assert run_ranks(4, main) == [*expected, *(index + 1 for index in expected)]


def test_rounds_that_are_offset_from_steps_are_not_dealt_again():
    def main(rank, rounds, state):
        return resumed_after(rounds, lambda: DispatchLoader(one_by_one(4)), state)

    state = run_ranks(3, main, 3, None)[0][1]
    state = run_ranks(2, main, 2, state)[0][1]
    assert [delivered for delivered, _ in run_ranks(2, main, 1, state)] == [[[13]], [[14]]]


def test_skipped_batches_stay_skipped_after_a_save_inside_their_step():
    def build():
        return DispatchLoader(one_by_one(4), skip_batches=2)

    assert resumed_after(1, build, resumed_after(1, build)[1])[0] == [[3]]


def test_a_plain_loader_that_cannot_find_its_samplers_epoch_is_refused():
    def build():
        return DispatchLoader(DataLoader(range(14), batch_sampler=resumable().batch_sampler))

    loader = build()
    take(loader)
    with pytest.raises(StateMismatchError, match="Use a ResumableLoader"):
        build().load_state_dict(loader.state_dict())


@pytest.mark.parametrize("budget", [True, False])
def test_a_last_round_of_batches_that_differ_by_design_goes_whole(budget):
    def main(rank):
        lengths = [1] * 8 + [8]
        sampler = TokenBudgetSampler(lengths, max_tokens=8, shuffle=False, **ALONE)
        return take(DispatchLoader(ResumableLoader(lengths, sampler) if budget else [torch.ones(2), torch.ones(6)]))

    assert run_ranks(2, main) == ([[[1] * 8], [[8]]] if budget else [[[1] * 2], [[1] * 6]])


def test_a_short_round_that_goes_whole_reaches_every_rank_also_with_a_slice_fn():
    def main(rank):
        source = ResumableLoader(range(6), TokenBudgetSampler([4] * 6, max_tokens=8, shuffle=False, **ALONE))
        loader = DispatchLoader(source, slice_fn=lambda batch, rows, **_: batch[rows])
        return [loader.real_rows for _ in loader]

    assert run_ranks(2, main) == [[2, 2], [2, 0]]


def test_a_validation_loop_that_stops_early_sees_the_same_batches_each_time():
    evaluation = ResumableLoader(range(8), EvaluationSampler(8, micro_batch_size=2, global_batch_size=4, **ALONE))
    for source in (DataLoader(range(8), 2), list(DataLoader(range(8), 2)), evaluation):
        loader = DispatchLoader(source)
        assert [(take(loader, 1), len(loader)) for _ in range(3)] == [([[0, 1]], 4)] * 3


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_each_pass_tells_the_sampler_its_epoch_and_skip_batches_applies_once(kind):
    def order(epoch):
        sampler = shuffled_by_epoch()
        sampler.set_epoch(epoch)
        return list(sampler)

    loader = DispatchLoader(kind(range(13), 1, sampler=shuffled_by_epoch()), skip_batches=2)
    loader.set_epoch(3)
    assert len(loader) == 11
    assert torch.cat(list(loader)).tolist() == order(3)[2:]
    assert torch.cat(list(loader)).tolist() == order(4)
    take(loader, 2)
    loader.set_epoch(1)
    assert torch.cat(list(loader)).tolist() == order(1)


def test_a_failed_load_raises_on_every_rank_and_the_running_pass_goes_on():
    def main(rank):
        for name, source in SOURCES.items():
            expected, loader = take(DispatchLoader(source())), DispatchLoader(source())
            batches = iter(loader)
            seen, good = take(batches, 1), loader.state_dict()
            bad = [
                (None, "is not a DispatchLoader's"),
                ({key: good[key] for key in list(good)[:-1]}, "is not a DispatchLoader's"),
                ({**good, "version": 2}, "version=2"),
                ({**good, "batches": -1}, "damaged: batches=-1"),
                ({**good, "loader": None if good["loader"] else {}}, "saved over a loader with"),
                ({**good, "epoch": 1, "loader": {"nonsense": 1}}, "state"),
            ]
            if name == "resumable":
                bad.append((DispatchLoader(resumable(ShuffledOrder(14, seed=1))).state_dict(), "seed"))
            for state, message in bad:
                with pytest.raises(StateMismatchError, match=message):
                    loader.load_state_dict(state)
                assert loader.state_dict() == good
            assert seen + take(batches) == expected, name

    run_ranks(2, main)


@pytest.mark.parametrize("name", SOURCES)
def test_loading_into_a_used_loader_ends_its_pass_and_goes_back(name):
    loader = DispatchLoader(SOURCES[name]())
    batches = iter(loader)
    take(batches, 1)
    state, expected = loader.state_dict(), take(batches, 3)
    loader.load_state_dict(state)
    assert take(batches) == []
    assert take(loader, 3) == expected


def test_a_resume_that_cannot_be_exact_says_so():
    state = {"version": 1, "epoch": 0, "batches": 3, "skip": 0, "loader": None}
    used = DispatchLoader(iter(DataLoader(range(8))))
    take(used, 1)
    with pytest.raises(StateMismatchError, match="has been read from"):
        used.load_state_dict(state)
    short = DispatchLoader(DataLoader(range(2)))
    short.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(StateMismatchError, match="ended after 2 batches"):
            take(short)


def seeded():
    return torch.Generator().manual_seed(5)


SEEDS = itertools.count()
SHUFFLES = {
    "generator": lambda: DataLoader(range(9), 3, shuffle=True, generator=seeded()),
    "another seed": lambda: DataLoader(range(9), 3, shuffle=True, generator=torch.Generator().manual_seed(next(SEEDS))),
    "weighted": lambda: DataLoader(range(9), 3, sampler=WeightedRandomSampler([1] * 9, 9, generator=seeded())),
    "kept workers": lambda: DataLoader(range(9), 3, True, generator=seeded(), num_workers=1, persistent_workers=True),
    "torchdata": lambda: StatefulDataLoader(range(9), 3, shuffle=True),
    "torchdata generator": lambda: StatefulDataLoader(range(9), 3, shuffle=True, generator=seeded()),
    "torchdata workers": lambda: StatefulDataLoader(range(9), 3, shuffle=True, num_workers=1),
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_a_shuffle_with_a_generator_resumes_in_every_epoch_and_into_the_next(name):
    live = DispatchLoader(SHUFFLES[name]())
    whole = [(None, live.state_dict()), *itertools.islice(train(live, True), 10)]
    for done in (0, 1, 3, 5):
        for resumed in (DispatchLoader(SHUFFLES[name]()), live):
            resumed.load_state_dict(whole[done][1])
            after = [batch for batch, _ in itertools.islice(train(resumed, True), 5)]
            assert after == [batch for batch, _ in whole[done + 1 : done + 6]], (done, resumed is live)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_shuffle_that_cannot_be_drawn_again_is_refused_inside_an_epoch(kind):
    live, resumed = (DispatchLoader(kind(range(8), 2, sampler=RandomSampler(range(8)))) for _ in range(2))
    states = [live.state_dict() for _ in live]
    with pytest.raises(StateMismatchError, match="can't be drawn again"):
        resumed.load_state_dict(states[1])
    resumed.load_state_dict(states[-1])
    assert resumed.epoch == 1 and sorted(torch.cat(list(resumed)).tolist()) == [*range(8)]


def test_state_without_the_generator_goes_on_in_the_first_epoch_only():
    state = {"version": 1, "epoch": 0, "batches": 1, "skip": 0, "loader": None}
    resumed = DispatchLoader(SHUFFLES["generator"]())
    with pytest.raises(StateMismatchError, match="can't be drawn again"):
        resumed.load_state_dict(state | {"epoch": 1})
    with pytest.raises(StateMismatchError, match="damaged"):
        resumed.load_state_dict(state | {"shuffle": {"generator": "AAAA", "has_workers": False}})
    resumed.load_state_dict(state)
    assert take(resumed) == take(SHUFFLES["generator"]())[1:]


@pytest.mark.parametrize("kind", ["resumable", "stream"])
def test_after_a_passing_fault_reading_goes_on_from_the_last_batch_delivered(kind):
    faults = [OSError("mount lost")]

    def collate(rows):
        if 4 in rows and faults:
            raise faults.pop()
        return torch.tensor(rows)

    source = DataLoader(Stream(range(8)), 2, collate_fn=collate)
    loader = DispatchLoader(resumable(SequentialOrder(8), collate_fn=collate) if kind == "resumable" else source)
    batches = iter(loader)
    assert take(batches, 2) == [[0, 1], [2, 3]]
    with pytest.raises(OSError, match="mount lost"):
        next(batches)
    if kind == "stream":
        loader.load_state_dict(loader.state_dict())
    assert take(loader) == [[4, 5], [6, 7]]
