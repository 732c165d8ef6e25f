"""Orders that users write."""

import json

import numpy as np
import pytest

import megasamplers as ms
from tests.support.samplers import take


class Rotated(ms.Order):
    def __init__(self, total_samples, shift=1):
        self.total_samples, self.shift = total_samples, shift

    def indices_at(self, positions):
        return (positions + self.shift) % self.total_samples


class Listed(ms.Order):
    def __init__(self, table):
        self.table, self.total_samples = table, len(table)

    def indices_at(self, positions):
        return self.table[positions % self.total_samples]


def sampler(order, **options):
    return ms.PretrainingSampler(order, micro_batch_size=2, **options)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Rotated(7, 3),
        lambda: Listed(np.array([3, 1, 2, 0])),
        lambda: ms.BlendedOrder([Rotated(5), Rotated(5, 2), ms.ShuffledOrder(3)], [1, 2, 1]).skipping([(1, 2)]),
    ],
)
def test_state_loads_into_an_equal_order(build):
    unbroken, resumed = sampler(build()), sampler(build())
    take(unbroken, 3)
    resumed.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    assert take(resumed, 9) == take(unbroken, 9)
    assert resumed.order.take([resumed.order.locate(1, epoch=2)]).tolist() == [1]


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (Rotated(7, 3), Rotated(7, 4), "shift: 3 was saved, but it is 4"),
        (Rotated(7), ms.ShuffledOrder(7), "'Rotated' was saved, but it is 'shuffled'"),
        (ms.ShuffledOrder(7), Rotated(7), "'shuffled' was saved, but it is 'Rotated'"),
        (Rotated(7), type("Other", (Rotated,), {})(7), "'Rotated' was saved, but it is 'Other'"),
        (Listed(np.arange(4)), Listed(np.arange(4)[::-1]), "table"),
        (
            ms.BlendedOrder([Rotated(5), Rotated(5, 2)], [1, 1]),
            ms.BlendedOrder([Rotated(5, 2), Rotated(5)], [1, 1]),
            "shift",
        ),
    ],
)
def test_another_order_is_refused(saved, live, message):
    with pytest.raises(ms.StateMismatchError, match=message):
        sampler(live).load_state_dict(sampler(saved, consumed_samples=4).state_dict())


def test_an_order_that_could_not_be_saved_is_refused_before_training():
    with pytest.raises(ms.SamplerConfigError, match="Rotated can't be saved"):
        sampler(Rotated(7, shift=object()))
