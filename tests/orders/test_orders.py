"""What holds for every order."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import megasamplers as ms
from megasamplers.orders.base import spec_of
from megasamplers.orders.budget.order import BudgetOrder
from megasamplers.orders.fitted import FittedOrder
from megasamplers.orders.saved import order_from_spec

ORDERS = {
    "sequential": lambda: ms.SequentialOrder(57),
    "bucketed": lambda: ms.BucketedOrder(57, 4, seed=3),
    "randperm": lambda: ms.RandpermOrder(57, seed=3),
    "shuffled small": lambda: ms.ShuffledOrder(57, seed=3),
    "shuffled": lambda: ms.ShuffledOrder(301, seed=3),
    "blocks": lambda: ms.ShuffledOrder(57, seed=3, block_size=8),
    "large blocks": lambda: ms.ShuffledOrder(820, seed=3, block_size=260),
    "skipping": lambda: ms.ShuffledOrder(57).skipping([(0, 3), (50, 120)]),
    "fitted": lambda: FittedOrder(ms.RandpermOrder(54), 57, [(0, 50), (1, 60), (2, 48)]),
    "blended": lambda: ms.BlendedOrder([ms.ShuffledOrder(20), ms.SequentialOrder(7)], [2, 1], {31: [1, 5]}),
    "packed": lambda: BudgetOrder([1 + i % 9 for i in range(57)], 8, None, 1, True, 0, "skip"),
}
every = pytest.mark.parametrize("build", ORDERS.values(), ids=ORDERS)


@every
def test_take_gives_the_same_whatever_the_shape_or_sequence_of_its_positions(build):
    order, size = build(), 4 * build().total_samples
    stream = order.take(range(size))
    assert stream.dtype == np.int64
    positions = np.random.default_rng(0).integers(size, size=(6, 7))
    for given_as in (positions, positions.astype(np.uint16), positions.tolist(), torch.tensor(positions)):
        assert (build().take(given_as) == stream[positions]).all()
    assert (order.take(range(size - 1, 3, -5)) == stream[size - 1 : 3 : -5]).all()
    assert order.take([]).tolist() == order.take(range(0)).tolist() == []
    assert (positions == np.random.default_rng(0).integers(size, size=(6, 7))).all()


@pytest.mark.parametrize("name", [name for name in ORDERS if name != "blended"])
def test_locate_is_the_inverse_of_take(name):
    order = ORDERS[name]()
    for epoch in range(3):
        positions = range(order.epoch_start(epoch), order.epoch_start(epoch + 1))
        assert {order.epoch_at(position) for position in positions} <= {epoch}
        where = {index: p for index, p in zip(order.take(positions).tolist(), positions, strict=True) if index >= 0}
        assert len(where) == (order.take(positions) >= 0).sum()
        for index in range(0, order.total_samples + 2, 1 + order.total_samples // 60):
            assert order.locate(index, epoch) == where.get(index)


@every
def test_orders_are_immutable_picklable_and_comparable(build):
    order = build()
    order.take(range(5))
    twin = pickle.loads(pickle.dumps(order))
    assert (twin, hash(twin)) == (build(), hash(build()))
    assert (twin.take(range(200)) == order.take(range(200))).all()
    assert sum(order == other() for other in ORDERS.values()) == 1
    with pytest.raises(AttributeError):
        order.total_samples = 3
    if not isinstance(order, BudgetOrder):
        assert order_from_spec(spec_of(order)) == order


@every
@pytest.mark.parametrize("positions", [[-1], [0.5], range(-1, 3), [2**62 + 1], [2**70], ["a"], [True]])
def test_bad_positions_are_refused(build, positions):
    with pytest.raises(ms.SamplerConfigError, match="position"):
        build().take(positions)


@every
def test_the_far_end_of_the_stream_can_be_reached(build):
    order = build()
    assert order.take([2**62 - 1]).item() < order.total_samples


@pytest.mark.parametrize(("total", "buckets", "seed"), [(1, 1, 0), (57, 4, 9), (1000, 8, 2**32 - 1), (2000, 1, -3)])
def test_torch_randperm_defines_nvidias_orders(total, buckets, seed):
    size, expected = total // buckets, []
    for epoch in range(3):
        entries = torch.randperm(size, generator=torch.Generator().manual_seed(seed + epoch)).tolist()
        expected += [bucket * size + entry for entry in entries for bucket in range(buckets)]
    order = ms.BucketedOrder(total, buckets, seed) if buckets > 1 else ms.RandpermOrder(total, seed)
    assert order.take(range(len(expected))).tolist() == expected


def test_a_pickle_leaves_the_permutation_behind():
    order = ms.RandpermOrder(10**5)
    order.take([10**5 - 1])
    assert len(pickle.dumps(order)) < 1000


cuts = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 12)).map(lambda c: (c[0], c[0] + c[1])), max_size=4)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(cuts, max_size=3))
def test_skipping_deletes_positions_and_composes(rounds):
    order = ms.ShuffledOrder(23)
    expected = order.take(range(400)).tolist()
    for ranges in rounds:
        order = order.skipping(ranges)
        expected = [index for p, index in enumerate(expected) if not any(a <= p < b for a, b in ranges)]
    assert order.take(range(len(expected))).tolist() == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ms.SequentialOrder(0), "total_samples=0"),
        (lambda: ms.ShuffledOrder(2**62 + 1), r"2\^62"),
        (lambda: ms.ShuffledOrder(5, block_size=0), "block_size"),
        (lambda: ms.ShuffledOrder(5, seed=-1), "seed"),
        (lambda: ms.RandpermOrder(2**32), r"(?s)2\^32 - 1.*shuffled"),
        (lambda: ms.BucketedOrder(2**33, 2), "shuffled"),
        (lambda: ms.BucketedOrder(3, 4), "num_buckets"),
        (lambda: ms.SequentialOrder(5).skipping([(4, 2)]), "ends before it starts"),
        (lambda: ms.SequentialOrder(5).skipping([4, 2]), "must be a list"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        build()
