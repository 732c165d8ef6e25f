"""Steps, skips and state, on PretrainingSampler and EvaluationSampler."""

import copy
import logging
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import megasamplers as ms
from tests.support.samplers import KINDS, real, take


def sampler(order=None, **options):
    return ms.PretrainingSampler(order or ms.SequentialOrder(1000), **{"micro_batch_size": 2, **options})


def next_step(one):
    return next(ms.ResumableLoader(range(one.total_samples), one, collate_fn=list).global_batches())


def saved(batches, order=None, **options):
    one = sampler(order, **options)
    take(one, batches)
    return one.state_dict()


def test_a_pass_ends_with_the_last_step_inside_the_epoch_where_its_first_step_ends():
    one = sampler(ms.SequentialOrder(10), micro_batch_size=4)
    assert [list(one), one.epoch] == [[[0, 1, 2, 3], [4, 5, 6, 7]], 0]
    assert [list(one), one.epoch] == [[[8, 9, 0, 1], [2, 3, 4, 5], [6, 7, 8, 9]], 2]


def test_the_two_layouts():
    ranks = {"data_parallel_rank": 1, "data_parallel_size": 2}
    assert take(sampler(**ranks), 2) == [[2, 3], [6, 7]]
    assert take(sampler(**ranks, layout="strided"), 2) == [[1, 3], [5, 7]]
    assert list(sampler(ms.BucketedOrder(16, 2), **ranks)) == list(ms.MegatronPretrainingRandomSampler(16, 0, 2, 1, 2))


def test_a_long_pass_is_seamless_across_the_chunks_that_it_is_computed_in():
    order = ms.ShuffledOrder(150_000)
    one = sampler(order, micro_batch_size=3, data_parallel_rank=1, data_parallel_size=2)
    assert list(one) == order.take(range(150_000)).reshape(-1, 2, 3)[:, 1].tolist()


def test_a_rank_computes_only_its_own_indices():
    asked = []

    class Watched(ms.SequentialOrder):
        def indices_at(self, positions):
            asked.extend(positions.tolist())
            return super().indices_at(positions)

    batches = list(sampler(Watched(4096), data_parallel_rank=5, data_parallel_size=64))
    assert asked == [index for batch in batches for index in batch]


@pytest.mark.parametrize("batches", [20, 22])
def test_a_half_done_step_is_done_again(batches):
    assert saved(batches, global_batch_size=8)["consumed_samples"] == 40


def test_steps_are_numbered_through_a_change_of_size_however_it_comes():
    by_schedule = sampler(global_batch_size=ms.BatchSchedule.rampup(4, 4, 12, 8))
    by_state, by_count = (
        sampler(global_batch_size=8),
        sampler(global_batch_size=8, consumed_samples=12, original_global_batch_size=4),
    )
    by_state.load_state_dict(saved(6, global_batch_size=4))
    assert by_schedule.global_batch_size == 4
    for one, batches in ((by_schedule, 14), (by_state, 8), (by_count, 8)):
        take(one, batches + 1)
        assert (one.state_dict()["consumed_samples"], one.global_batch_size, next_step(one).step) == (28, 8, 6)


def test_sizes_in_the_past_need_not_suit_the_new_layout_but_those_to_come_must():
    schedule = ms.BatchSchedule.parse("0:2 4:6 10:8")
    wider = sampler(global_batch_size=schedule, micro_batch_size=4)
    for use in (len, list):
        with pytest.raises(ms.SamplerConfigError, match="global_batch_size=2"):
            use(wider)
    with pytest.raises(ms.SamplerConfigError, match="global_batch_size=6"):
        wider.load_state_dict(saved(2, global_batch_size=schedule))
    wider.load_state_dict(saved(5, global_batch_size=schedule))
    assert next_step(wider).micro_batches == [[10, 11, 12, 13], [14, 15, 16, 17]]
    with pytest.raises(ms.SamplerConfigError, match="global_batch_size=6"):
        sampler(global_batch_size="0:4 8:6", micro_batch_size=4)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (ms.ShuffledOrder(100, seed=2), "seed: 1 was saved, but it is 2"),
        (ms.ShuffledOrder(101, seed=1), "total_samples: 100 was saved, but it is 101"),
        (ms.ShuffledOrder(100, seed=1, block_size=4), "block_size"),
        (ms.RandpermOrder(100, seed=1), "'shuffled' was saved, but it is 'randperm'"),
    ],
)
def test_another_order_is_refused_with_both_values_unless_strict_is_off(order, message):
    one, state = sampler(order), saved(3, ms.ShuffledOrder(100, seed=1))
    with pytest.raises(ms.StateMismatchError, match=message):
        one.load_state_dict(state)
    assert one.consumed_samples == 0
    one.load_state_dict(state, strict=False)
    assert (one.order, take(one, 1)) == (order, [order.take([6, 7]).tolist()])


@pytest.mark.parametrize(
    "build", [lambda n: sampler(ms.SequentialOrder(n)), lambda n: ms.MegatronPretrainingSampler(n, 0, 2, 0, 1)]
)
@pytest.mark.parametrize("total", [8, 9])
def test_a_sequential_dataset_may_grow_in_its_first_epoch_only(build, total):
    before, grown = build(total), build(13)
    list(before)
    grown.load_state_dict(before.state_dict())
    assert list(grown) == [[8, 9], [10, 11]]
    with pytest.raises(ms.StateMismatchError, match="total_samples"):
        build(7).load_state_dict(build(total).state_dict())
    list(before)
    with pytest.raises(ms.StateMismatchError, match="total_samples"):
        build(13).load_state_dict(before.state_dict())


def test_state_remembers_the_layouts_that_the_run_has_had():
    one = sampler(data_parallel_rank=0, data_parallel_size=3)
    one.load_state_dict(saved(2))
    take(one, 1)
    assert [(start, layout["data_parallel_size"]) for start, layout in one.state_dict()["layouts"]] == [(0, 1), (4, 3)]


def firsts(one, count=8):
    """With SequentialOrder and steps of 2, the number that each step would have had without skips."""
    return [batch[0] // 2 + 1 for batch in take(one, count)]


@pytest.mark.parametrize(
    "skips",
    [
        {"skip_steps": [2, 4, 5]},
        {"skip_steps": [[4, 5], 2.0]},
        {"skip_steps": "2, 4-5"},
        {"skip_samples": [(2, 4), (6, 10)]},
        {"skip_samples": "[[6,10]]", "skip_steps": 2},
        {"skip_samples": ["2-4", "6-10"]},
        {"skip_steps": {1: [2], 2: ["3-4"]}},
        {"skip_steps": {"10": ["3-4"], "9": [2]}},
        {"skip_steps": [range(2, 3), range(4, 6)]},
        {"skip_samples": [range(2, 4), range(6, 10)]},
    ],
)
def test_skipped_steps_vanish_and_the_count_stays_steps_times_size(skips):
    one = sampler(**skips)
    assert (firsts(one, 4), one.consumed_samples) == ([1, 3, 6, 7], 8)


def test_skip_steps_follow_the_sizes_that_the_run_really_had():
    earlier = sampler(global_batch_size=4)
    earlier.load_state_dict(saved(3))
    one = sampler(global_batch_size=4, skip_steps=[5])
    one.load_state_dict(earlier.state_dict())
    assert [next_step(one).micro_batches for _ in range(2)] == [[[6, 7], [8, 9]], [[14, 15], [16, 17]]]


@pytest.mark.parametrize(("skips", "positions"), [([5], [[8, 10]]), (["3-8"], [[4, 16]])], ids=["to come", "just past"])
def test_a_new_batch_size_never_moves_a_skip(skips, positions):
    live = sampler(global_batch_size=2, skip_steps=skips)
    take(live, 3)
    state, expected = live.state_dict(), live.order.take(range(6, 14)).tolist()
    live.global_batch_size = 4
    for go_on in (live.__len__, lambda: sampler(global_batch_size=4, skip_steps=skips).load_state_dict(state)):
        with pytest.raises(
            ms.SamplerConfigError, match=re.escape(f"positions {positions} with the batch sizes so far")
        ):
            go_on()
    mended = sampler(global_batch_size=4, skip_samples=positions)
    mended.load_state_dict(state)
    assert [index for batch in take(mended, 4) for index in batch] == expected


def test_a_checkpoint_takes_later_skips_and_refuses_earlier_ones():
    state = saved(3, skip_steps=[2])
    for skips, expected in (([2], [5, 6]), ([2, 5], [6, 7]), ({1: [2], 2: [4]}, [6, 7]), ([2, 6], [5, 7])):
        one = sampler(skip_steps=skips)
        one.load_state_dict(state)
        assert firsts(one, 2) == expected
    for skips in (None, [3], [2, 4], [1, 2]):
        with pytest.raises(ms.StateMismatchError, match="skipped"):
            sampler(skip_steps=skips).load_state_dict(state)


@pytest.mark.parametrize(
    ("skips", "message"),
    [
        ({"skip_steps": [0]}, "skip_steps=0"),
        ({"skip_steps": [-3]}, "skip_steps=-3"),
        ({"skip_steps": ["9-4"]}, "skip_steps=4"),
        ({"skip_steps": [[1, 2, 3]]}, "skip_steps holds"),
        ({"skip_steps": {"start": 5, "end": 9}}, "number of each restart"),
        ({"skip_steps": {5: 9}}, "number of each restart"),
        ({"skip_steps": [range(3, 7, 2)]}, "not a range like"),
        ({"skip_steps": "4,100, 5,200"}, "one number or several"),
        ({"skip_steps": "41,200"}, "one number or several"),
        ({"skip_steps": {1: [5]}, "skip_samples": [[0, 2]]}, r"stands for \[\[8, 10\]\]"),
        ({"skip_samples": [4, 8]}, "list of ranges"),
        ({"skip_samples": [[8, 4]]}, "skip_samples holds"),
    ],
)
def test_bad_skips_are_named(skips, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        sampler(**skips)


def test_evaluation_pads_the_ranks_to_equal_full_batches_and_always_starts_at_0():
    group = [ms.EvaluationSampler(5, micro_batch_size=2, data_parallel_rank=r, data_parallel_size=2) for r in range(2)]
    assert [list(one) for one in group] == [[[0, 1], [4, -1]], [[2, 3], [-1, -1]]]
    assert [next(iter(group[1])) for _ in range(3)] == [[2, 3]] * 3
    alone = ms.EvaluationSampler(5, micro_batch_size=3)
    alone.load_state_dict(group[0].state_dict())
    assert [index for batch in alone for index in real(batch)] == [0, 1, 2, 3, 4]


def test_one_log_line_says_what_the_sampler_is_and_where_it_starts(caplog):
    with caplog.at_level(logging.INFO, "megasamplers"):
        take(sampler(ms.ShuffledOrder(10, seed=3), consumed_samples=24), 20)
    (line,) = caplog.messages
    assert all(part in line for part in ("PretrainingSampler", "step 13", "epoch 2", "consumed_samples=24", "seed=3"))


junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 70)
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "x", "short", "fitted", "skipping"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["kind", "order", "x"]), inner, max_size=2)
    ),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=1000)
@given(st.sampled_from(KINDS), st.data())
def test_damaged_state_is_refused_without_a_trace_or_else_works(kind, data):
    one = kind()
    take(one, 7)
    good = one.state_dict()
    node = state = copy.deepcopy(good)
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3))):
            break
        node = node[key]
    if data.draw(st.integers(0, 5)):
        node[key] = data.draw(junk)
    else:
        del node[key]
    try:
        one.load_state_dict(state)
    except ms.SamplerConfigError:
        assert one.state_dict() == good
    else:
        assert all(index < 57 for batch in take(one, 12) for index in real(batch))


def test_a_second_skip_in_a_plain_list_is_pointed_out_because_the_log_has_other_numbers(caplog):
    def sampler(**skips):
        return ms.build_sampler({"name": "sequential", "micro_batch_size": 1, **skips}, 9)

    state = sampler(skip_steps=[3], consumed_samples=1).state_dict()
    for added in ([3, 5], ["3-4"]):
        sampler(skip_steps=added).load_state_dict(state)
        assert "To go by the log" in caplog.text
        caplog.clear()
    for skips, rest in (
        ({"skip_steps": {1: [3], 2: [5]}}, [1, 3, 4, 6]),
        ({"skip_steps": [3], "skip_samples": [[5, 6]]}, [1, 3, 4, 6]),
        ({"skip_steps": [2, 3]}, [3, 4, 5, 6]),
    ):
        (resumed := sampler(**skips)).load_state_dict(state)
        assert [index for (index,) in resumed][:4] == rest
        assert not caplog.text
