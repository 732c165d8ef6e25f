from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import megasamplers as ms
from tests.support.samplers import take

BIG = 10**9


def blend(weights, changes=None, size=BIG, **more):
    return ms.BlendedOrder([ms.SequentialOrder(size)] * len(weights), weights, changes, **more)


def slow_source(weights, position):
    """The tree of splits, written the obvious way."""
    first, width = 0, 1 << (len(weights) - 1).bit_length()
    while width > 1:
        width //= 2
        left, both = sum(weights[first : first + width]), sum(weights[first : first + 2 * width])
        share = Fraction(round(Fraction(left, both) * 2**63), 2**63)
        before, after = (int(count * share + Fraction(1, 2)) for count in (position, position + 1))
        first, position = (first, before) if after > before else (first + width, position - before)
    return first, position


@pytest.mark.long
@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 10**12), min_size=1, max_size=9).filter(any), st.integers(0, 2**62))
def test_it_agrees_with_exact_arithmetic_at_any_position(weights, position):
    source, turn = slow_source(weights, position)
    order = blend(weights)
    assert order.take([position]).item() == source * BIG + turn % BIG
    assert order.locate(source * BIG + turn % BIG, epoch=turn // BIG) == position


@pytest.mark.parametrize("seed", range(5))
def test_at_every_prefix_each_of_37_sources_is_within_3_of_its_weight(seed):
    weights = np.random.default_rng(seed).lognormal(sigma=2, size=37)
    indices = blend(weights).take(range(50_000))
    for source, share in enumerate(weights / weights.sum()):
        own = indices // BIG == source
        assert np.abs(np.cumsum(own) - share * np.arange(1, 50_001)).max() <= 3
        assert (indices[own] % BIG == np.arange(own.sum())).all()


def test_zero_means_never_and_a_tiny_weight_is_not_rounded_away():
    order = blend([0, 0.5, 0.5])
    assert order.take(range(10_000)).min() >= BIG
    assert order.locate(0) is None
    assert blend([1e-15, 1]).locate(0) == pytest.approx(0.5e15, rel=1e-3)


def test_only_the_ratio_of_the_weights_matters():
    assert blend([0.1, 0.2, 0.7]) == blend([1, 2, 7]) == blend(["10", 20.0, np.float64(70)]) != blend([1, 2, 8])


def test_a_source_that_runs_out_is_shuffled_anew():
    small = ms.ShuffledOrder(20, seed=4)
    indices = ms.BlendedOrder([ms.ShuffledOrder(1000), small], [1, 1]).take(range(120))
    assert (indices[indices >= 1000] - 1000 == small.take(range(60))).all()


def test_every_source_goes_on_where_it_was_after_a_change():
    order = blend([1, 1, 0], {12: [2, 1, 0], 30: [0, 1, 1], 40: [1, 0, 1]}, size=100)
    indices = order.take(range(80))
    assert [np.bincount(part // 100, minlength=3).tolist() for part in np.split(indices, [12, 30, 40])] == [
        [6, 6, 0],
        [12, 6, 0],
        [0, 5, 5],
        [20, 0, 20],
    ]
    for source in range(3):
        own = indices[indices // 100 == source]
        assert (own % 100 == np.arange(len(own))).all()
    assert [order.locate(index) for index in indices.tolist()] == list(range(80))
    assert order.locate(199) is None


def resumed(saved_order, order, count=12):
    first, second = (ms.PretrainingSampler(one, micro_batch_size=2) for one in (saved_order, order))
    take(first, count // 2)
    second.load_state_dict(first.state_dict())
    return second


def test_a_checkpoint_loads_into_later_weights():
    assert take(resumed(blend([1, 1], size=100), blend([1, 1], {12: [2, 1]}, size=100)), 1) == [[6, 106]]


def test_a_source_can_be_added_with_no_weight_in_the_past():
    before, after = blend([1, 2], size=100), blend([1, 2, 0], {12: [0, 0, 1]}, size=100)
    assert (before.take(range(12)) == after.take(range(12))).all()
    assert take(resumed(before, after), 1) == [[200, 201]]


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (blend([2, 1]), "weights"),
        (blend([1, 1], {11: [2, 1]}), "weights"),
        (blend([1]), "number of sources"),
        (blend([1, 1, 1]), "weights"),
        (blend([1, 1], size=5), "source 0.*total_samples"),
        (blend([1, 1], names=["b", "a"]), "order of the sources"),
        (ms.ShuffledOrder(2 * BIG), "kind"),
    ],
)
def test_a_change_to_the_past_is_refused(order, message):
    with pytest.raises(ms.StateMismatchError, match=message):
        resumed(blend([1, 1], names=["a", "b"]), order)


def test_a_blend_loads_its_own_state_however_long_its_names_are():
    order = blend([1, 1], names=["a" * 2**24, "b"])
    assert resumed(order, order).consumed_samples == 12


def test_thousands_of_sources_need_no_table():
    weights = np.random.default_rng(0).random(5054)
    order = ms.BlendedOrder([ms.ShuffledOrder(253_265, seed) for seed in range(5054)], weights)
    position = 1_280_000_000 - 1
    assert position in [order.locate(order.take([position]).item(), epoch) for epoch in range(3)]
    assert np.abs(order.drawn(position) - position * weights / weights.sum()).max() < 7


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: blend([1, -1]), "negative"),
        (lambda: blend([0, 0]), "above zero"),
        (lambda: blend([1, float("nan")]), "weights=nan"),
        (lambda: blend([1, True]), "weights=True"),
        (lambda: blend([1, 1], {5: [1]}), r"changes\[5\] has 1 entries"),
        (lambda: blend([1, 1], {-5: [1, 1]}), "changes"),
        (lambda: blend([1, 1], {5: [1, 1], "5": [1, 2]}), "twice"),
        (lambda: blend([]), "sources"),
        (lambda: blend([1] * 100_001), "100000"),
        (lambda: blend([1, 1], size=2**62), "total_samples"),
        (lambda: ms.BlendedOrder([5], [1]), "orders holds 5"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        build()
