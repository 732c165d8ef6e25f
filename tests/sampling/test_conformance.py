"""The promises, for every sampler."""

import copy
import io
import json
import pickle

import pytest
import torch

import megasamplers as ms
from tests.support.samplers import KINDS, TRAINING, forever, real, steps_of, take

every = pytest.mark.parametrize("kind", KINDS, ids=str)
training = pytest.mark.parametrize("kind", TRAINING, ids=str)
STEPS = 16  # More than three epochs of 57 samples in steps of 12.


def only(condition):
    return pytest.mark.parametrize("kind", [kind for kind in KINDS if condition(kind)], ids=str)


def history(sampler, batches):
    """Each batch of an unbroken run, with the count and the state after it."""
    walk = forever(sampler)
    return [(next(walk), sampler.consumed_samples, sampler.state_dict()) for _ in range(batches)]


@training
def test_state_from_any_batch_resumes_a_fresh_sampler_at_the_last_complete_step(kind):
    run = history(kind(rank=1, size=2), 50)
    after = {0: 0} | {count: number + 1 for number, (_, count, _) in enumerate(run)}
    for _, count, state in run[:40]:
        fresh = kind(rank=1, size=2)
        fresh.load_state_dict(json.loads(json.dumps(state)))
        assert 0 <= count - state["consumed_samples"] < (4 * 24 if kind.packed and not kind.whole_steps else 12)
        assert fresh.state_dict() == state
        assert history(fresh, 10) == run[after[state["consumed_samples"]] :][:10]


@training
def test_a_bare_count_resumes_at_every_step(kind):
    run = history(kind(rank=1, size=2), 50)
    for number, (_, count, state) in enumerate(run[:40]):
        if count == state["consumed_samples"]:
            written = kind(rank=1, size=2)
            written.consumed_samples = count
            assert history(written, 10) == run[number + 1 :][:10]
            if kind.takes_any_count or count < 57:
                assert history(kind(rank=1, size=2, count=count), 10) == run[number + 1 :][:10]


@only(lambda kind: not kind.from_zero and not kind.packed)
@pytest.mark.parametrize("step", [12, ms.BatchSchedule.parse("0:12 20:24 90:12")], ids=["constant", "schedule"])
def test_restarting_at_every_step_on_another_layout_keeps_each_steps_samples(kind, step):
    expected = steps_of(kind.group(2, step=step), STEPS)
    state, layouts = kind(size=2, step=step).state_dict(), [(1, 3), (3, 4), (4, 1), (1, 12), (2, 3)]
    for number in range(STEPS):
        micro, size = layouts[number % len(layouts)]
        group = kind.group(size, micro=micro, step=step)
        for sampler in group:
            sampler.load_state_dict(state)
        assert steps_of(group, 1) == [expected[number]]
        state = group[0].state_dict()


@only(lambda kind: not kind.from_zero and not kind.packed)
def test_the_original_sizes_do_for_a_bare_count_what_state_does(kind):
    expected = steps_of(kind.group(2), STEPS + 6)
    for number in range(1, STEPS if kind.takes_any_count else 4):
        group = kind.group(2)
        steps_of(group, number)
        originals = {"original_data_parallel_size": 2, "original_micro_batch_size": 2}
        resumed = kind.group(4, micro=3, count=group[0].consumed_samples, **originals)
        assert steps_of(resumed, 6) == expected[number:][:6]


@only(lambda kind: not kind.from_zero and not kind.packed)
@pytest.mark.parametrize("done", [1, 4, 7])
@pytest.mark.parametrize("new_step", [4, 20])
def test_another_global_batch_size_neither_repeats_nor_skips(kind, done, new_step):
    updated, resumed = kind(micro=1), kind(micro=1, step=new_step)
    seen = sum(map(len, steps_of([updated], done)))
    resumed.load_state_dict(updated.state_dict())
    updated.update_global_batch_size(new_step)
    streams = [
        [i for batch in take(sampler, 260) for i in real(batch)] for sampler in (kind(micro=1), resumed, updated)
    ]
    arranged = sorted if kind.permutes_steps else list  # 120 samples are whole steps of every size here.
    assert arranged(streams[0][seen:][:120]) == arranged(streams[1][:120]) == arranged(streams[2][:120])


@every
@pytest.mark.parametrize(("total", "size"), [(57, 1), (57, 3), (42, 6), (60, 2)])
def test_ranks_have_equal_counts_and_state_and_len_is_true(kind, total, size):
    group = kind.group(size, total=total)
    for _ in range(4):
        lengths, walks = [len(sampler) for sampler in group], [iter(sampler) for sampler in group]
        assert lengths == [len(sampler) for sampler in group] == [lengths[0]] * size
        yielded = 0
        for batches in zip(*walks, strict=True):
            yielded += 1
            assert all(type(batch) is list and all(type(i) is int or i is None for i in batch) for batch in batches)
            assert [len(sampler) for sampler in group] == lengths
            assert all(sampler.state_dict() == group[0].state_dict() for sampler in group)
        assert yielded == lengths[0]


@only(lambda kind: kind.true_len and not kind.from_zero)
def test_len_is_true_after_a_resume_and_after_an_abandoned_pass(kind):
    for batches in range(1, 20):
        sampler, fresh = kind(size=2), kind(size=2)
        take(sampler, batches)
        fresh.load_state_dict(sampler.state_dict())
        for one in (sampler, fresh):
            assert len(one) == sum(1 for _ in one)


@only(lambda kind: not kind.packed and not kind.from_zero)
def test_the_ranks_together_load_the_order(kind):
    group = kind.group(3)
    for start, step in zip(range(0, 60, 12), steps_of(group, 5), strict=True):
        stop = min(start + 12, 57) if kind.short else start + 12
        assert step == sorted(real(group[0].order.take(range(start, stop)).tolist()))


@every
def test_iter_alone_changes_nothing(kind):
    sampler, expected = kind(), take(kind(), 4)
    walk = iter(sampler)
    first, before = next(walk), (sampler.state_dict(), sampler.consumed_samples, len(sampler))
    iter(sampler)
    assert (sampler.state_dict(), sampler.consumed_samples, len(sampler)) == before
    assert [first, next(walk), next(walk), next(walk)] == expected


@every
@pytest.mark.parametrize("end", ["seek", "load", "new pass", "close"])
def test_a_pass_ends_when_it_is_overtaken(kind, end):
    sampler = kind()
    state, walk = sampler.state_dict(), iter(sampler)
    next(walk)
    {
        "seek": lambda: setattr(sampler, "consumed_samples", 0),
        "load": lambda: sampler.load_state_dict(state),
        "new pass": lambda: next(iter(sampler)),
        "close": walk.close,
    }[end]()
    count = sampler.consumed_samples
    assert list(walk) == []
    assert sampler.consumed_samples == count


@every
def test_an_abandoned_pass_goes_on_from_the_last_complete_step_unless_it_starts_again(kind):
    sampler, expected = kind(size=2), take(kind(size=2), 4)
    take(sampler, 2 if kind.whole_steps else 4)
    assert next(iter(sampler)) == expected[0 if kind.rewinds or kind.from_zero else 2 if kind.whole_steps else 3]


@every
@pytest.mark.parametrize("clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy], ids=["pickle", "deepcopy"])
def test_a_copy_made_in_mid_pass_goes_on_as_the_original_does(kind, clone):
    sampler = kind(size=2)
    walk = iter(sampler)
    for _ in range(4):
        next(walk)
    twin = clone(sampler)
    assert twin.order == sampler.order
    assert take(twin, 30) == take(sampler, 30)


@every
def test_state_loads_with_weights_only(kind):
    sampler, file = kind(), io.BytesIO()
    take(sampler, 7)
    torch.save(sampler.state_dict(), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == sampler.state_dict()


@every
def test_a_refused_state_leaves_even_the_running_pass_alone(kind):
    sampler, expected = kind(), take(kind(), 2)
    walk = iter(sampler)
    next(walk)
    good = sampler.state_dict()
    truncated = [{key: value for key, value in good.items() if key != lost} for lost in good]
    take(other := kind(total=70), 8)  # A corpus would go on from data that has given nothing.
    for bad in [
        other.state_dict(),
        {**good, "version": 4},
        {**good, "consumed_samples": -1},
        None,
        *truncated,
    ]:
        with pytest.raises(ms.StateMismatchError):
            sampler.load_state_dict(bad)
    assert sampler.state_dict() == good
    assert next(walk) == expected[1]


@only(lambda kind: not kind.packed)
def test_a_global_batch_that_does_not_divide_is_the_same_error_on_every_rank(kind):
    messages = set()
    for rank in range(5):
        with pytest.raises(ms.SamplerConfigError, match="(?s)global_batch_size=12 .* 10 and 20") as error:
            kind(rank=rank, size=5)
        messages.add(str(error.value))
    assert len(messages) == 1


@every
@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"rank": -1}, "data_parallel_rank"),
        ({"rank": 2, "size": 2}, "data_parallel_rank"),
        ({"size": 0}, "data_parallel_size"),
        ({"count": -12}, "consumed_samples"),
        ({"count": 2**62 + 12}, "consumed_samples"),
    ],
)
def test_bad_arguments_are_refused_at_construction(kind, arguments, name):
    with pytest.raises(ms.SamplerConfigError, match=name):
        kind(**arguments)


@every
def test_no_sampler_has_the_batch_size_that_makes_lightning_rebuild_it(kind):
    assert not hasattr(kind(), "batch_size")
    assert {"consumed_samples", "data_parallel_rank", "total_samples"} <= set(vars(kind()))


@every
@pytest.mark.parametrize("workers", [0, 2])
def test_under_a_loader_the_batches_and_states_are_the_samplers_own(kind, workers):
    sampler = kind() if kind.short else kind(rank=1, size=2)
    loader = ms.ResumableLoader(range(57), sampler, collate_fn=list, num_workers=workers)
    alone = copy.deepcopy(loader.batch_sampler)
    walks = forever(loader), forever(alone)
    for _ in range(4 if workers else 35):
        batch, indices = map(next, walks)
        assert [row for row, pad in zip(batch, loader.is_padding, strict=True) if not pad] == real(indices)
        assert (loader.consumed_samples, loader.state_dict()) == (alone.consumed_samples, alone.state_dict())
