"""One rank's part of one step, and the state and assignments around it."""

import copy
import json

import pytest

import megasamplers as ms
from megasamplers.sampling.dealer import deal
from megasamplers.sampling.sampler import cursor_of
from tests.support.samplers import KINDS, TRAINING, real, take


@pytest.mark.parametrize("kind", TRAINING, ids=str)
def test_a_dealt_step_is_what_the_sampler_yields_and_where_each_position_is_found(kind):
    sampler = kind(rank=1, size=2)
    plan = cursor_of(sampler).plan
    chunks = [chunk for step in range(1, 13) for chunk in deal(plan, plan.layout.share(1), *plan.steps.span(step))]
    dealt = [index for chunk in chunks for batch in chunk.indices.tolist() for index in real(batch)]
    assert dealt == [index for batch in take(sampler, 40) for index in real(batch)][: len(dealt)]
    for step in range(1, 13):
        rows = [row for chunk in deal(plan, plan.layout.share(1), *plan.steps.span(step)) for row in chunk.positions]
        for number, positions in enumerate(part for row in rows for part in plan.micro_batches_of(row.tolist())):
            assert {plan.seat_of(position) for position in positions} <= {(1, number)}


def single_edits(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        if key == "version":  # Both versions have one form.
            continue
        value = node[key]
        if isinstance(value, dict | list):
            edits = single_edits(value)
        else:
            edits = (
                [not value]
                if isinstance(value, bool)
                else [value + 1, value - 1, value * 2 + 2]
                if isinstance(value, int)
                else ["x"]
            )
        for edit in edits:
            edited = copy.deepcopy(node)
            edited[key] = edit
            yield edited


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_no_edit_of_one_value_but_the_count_loads(kind):
    sampler = kind(size=2)
    take(sampler, 7)
    good = json.loads(json.dumps(sampler.state_dict(), sort_keys=True))
    sampler.load_state_dict(good)
    edits = [state for state in single_edits(good) if state["consumed_samples"] == good["consumed_samples"]]
    assert len(edits) > 20
    for state in edits:
        with pytest.raises(ms.StateMismatchError):
            sampler.load_state_dict(state)


def test_original_sizes_that_no_longer_suit_the_global_batch_give_way_to_state():
    def build(count=0):
        return ms.MegatronPretrainingRandomBatchSampler(50, count, 1, 6, 0, 2, True, original_data_parallel_size=4)

    earlier, later = ms.MegatronPretrainingRandomBatchSampler(50, 0, 1, 8, 0, 4, True), build()
    take(earlier, 2)
    later.load_state_dict(earlier.state_dict())
    assert next(iter(later)) == earlier.order.take([16, 18, 20]).tolist()
    with pytest.raises(ms.SamplerConfigError, match="Give original_global_batch_size"):
        build(count=16)


@pytest.mark.parametrize(
    ("name", "value"), [("order", ms.SequentialOrder(9)), ("seed", 5), ("total_samples", 5), ("skip_steps", [2])]
)
@pytest.mark.parametrize(
    "config",
    [{"name": "shuffled", "micro_batch_size": 2}, {"name": "token_budget", "max_tokens": 4, "lengths": [1] * 9}],
)
def test_an_assignment_that_would_change_nothing_raises(config, name, value):
    with pytest.raises(AttributeError, match=f"Assigning {name} would not"):
        setattr(ms.build_sampler(config, 9), name, value)


def test_a_subclass_refuses_what_its_base_does_and_keeps_the_attributes_that_it_gave_itself():
    class Own(ms.PretrainingSampler):
        def __init__(self):
            super().__init__(ms.ShuffledOrder(9), micro_batch_size=2)
            self.weights = 1

    sampler = Own()
    sampler.weights = 2
    with pytest.raises(AttributeError, match="Assigning seed would not"):
        sampler.seed = 5
    assert (sampler.weights, list(sampler)) == (2, list(ms.PretrainingSampler(ms.ShuffledOrder(9), micro_batch_size=2)))


def test_the_assignments_that_work_take_effect():
    sampler = ms.PretrainingSampler(ms.SequentialOrder(12), micro_batch_size=2)
    sampler.total_samples, sampler.micro_batch_size, sampler.data_parallel_size, sampler.data_parallel_rank = (
        12,
        3,
        2,
        1,
    )
    assert list(sampler) == [[3, 4, 5], [9, 10, 11]]


def test_steps_keep_their_numbers_when_a_seed_is_assigned_after_a_load():
    def build(size, seed=0, count=0):
        return ms.MegatronPretrainingRandomSampler(64, count, 2, 0, 1, global_batch_size=size, seed=seed)

    earlier, later = build(2), build(8)
    take(earlier, 8)
    later.load_state_dict(earlier.state_dict())
    later.seed = 7
    step = next(ms.ResumableLoader(range(64), later, collate_fn=list).global_batches())
    assert (step.step, step.micro_batches) == (9, take(build(8, seed=7, count=16), 4))
