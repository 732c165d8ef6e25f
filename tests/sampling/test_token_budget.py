import warnings

import numpy as np
import pytest
import torch

import megasamplers as ms
from megasamplers.compat.fairseq import LoaderBatchGen
from tests.support.processes import run_ranks
from tests.support.samplers import take

LENGTHS = np.random.default_rng(0).integers(1, 30, size=200)


def group(size, lengths=LENGTHS, **options):
    options = {"max_tokens": 100, **options}
    return [
        ms.TokenBudgetSampler(lengths, data_parallel_rank=r, data_parallel_size=size, **options) for r in range(size)
    ]


def stream(samplers, steps):
    return [batch for step in zip(*(take(sampler, steps) for sampler in samplers), strict=True) for batch in step]


def test_each_epoch_has_every_sample_once_within_the_limits_and_with_new_partners():
    (sampler,) = group(1, max_sentences=12, required_batch_size_multiple=4)
    epochs = [list(sampler), list(sampler)]
    for batches in epochs:
        assert sorted(index for batch in batches for index in batch) == list(range(200))
        assert all(len(batch) * LENGTHS[batch].max() <= 100 and len(batch) <= 12 for batch in batches)
        assert all(len(batch) < 4 or len(batch) % 4 == 0 for batch in batches)
    assert [len(batch) for batch in epochs[0]] != [len(batch) for batch in epochs[1]]
    assert len({frozenset(batch) for batches in epochs for batch in batches}) > 1.5 * len(epochs[0])
    assert (sampler.consumed_samples, sampler.epoch) == (400, 2)


@pytest.mark.filterwarnings("ignore:The batches in a step")
def test_the_stream_of_batches_survives_any_change_of_ranks():
    expected, seen, state = stream(group(1), 200), [], None
    for size in (3, 1, 7, 2, 64, 5):
        samplers = (
            group(size, batches_per_step=size) if size != 2 else group(size, consumed_samples=state["consumed_samples"])
        )
        for sampler in samplers if state and size != 2 else ():
            sampler.load_state_dict(state)
        seen += stream(samplers, 2)
        state = samplers[-1].state_dict()
    assert seen == expected[: len(seen)]
    assert state["consumed_samples"] == sum(map(len, seen))


def test_a_leftover_batch_opens_the_next_pass():
    samplers = group(2, [8] * 5, max_tokens=8)
    first, second = ([list(sampler) for sampler in samplers] for _ in range(2))
    assert [len(batches) for batches in first + second] == [2, 2, 3, 3]
    assert sorted(index for batches in first + second for (index,) in batches) == sorted([*range(5)] * 2)


def test_the_short_last_batch_is_kept():
    (sampler,) = group(1, [4] * 10, max_tokens=32, required_batch_size_multiple=8, shuffle=False)
    assert [len(batch) for batch in sampler] == [8, 2]


def test_a_sample_over_the_budget_raises_is_skipped_or_goes_alone():
    lengths = [100, 518, 100, 600]
    with pytest.raises(ms.SamplerConfigError, match=r"2 of 4 samples .* max_tokens=512.* \[1, 3\]"):
        group(1, lengths, max_tokens=512)
    assert list(group(1, lengths, max_tokens=512, oversized="skip", shuffle=False)[0]) == [[0, 2]]
    assert list(group(1, lengths, max_tokens=512, oversized=" Alone", shuffle=False)[0]) == [[0, 2], [1], [3]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_tokens": 1500}, "1536 was saved, but it is 1500"),
        ({"seed": 1}, "seed"),
        ({"lengths": LENGTHS[::-1]}, "lengths"),
    ],
)
def test_state_from_another_plan_is_refused(change, message):
    with pytest.raises(ms.StateMismatchError, match=message):
        group(1, **{"max_tokens": 1536, **change})[0].load_state_dict(group(1, max_tokens=1536)[0].state_dict())


def test_endless_is_one_pass_over_the_same_stream():
    (sampler,) = group(1, endless=True)
    walk = iter(sampler)
    assert [next(walk) for _ in range(150)] == stream(group(1), 150)
    with pytest.raises(TypeError, match="endless"):
        len(sampler)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 64])
def test_evaluation_counts_each_sample_once_under_a_loader(size):
    dataset, seen, counts = [{"index": index} for index in range(200)], [], set()
    for sampler in group(size, evaluation=True):
        batches = list(ms.ResumableLoader(dataset, sampler))
        seen += [index for batch in batches for index in batch["index"][~batch["is_padding"]].tolist()]
        counts.add(len(batches))
    assert (sorted(seen), len(counts)) == (list(range(200)), 1)


def test_global_batches_hold_one_batch_a_step():
    steps = ms.ResumableLoader(range(200), group(2)[1], collate_fn=list).global_batches()
    for number, expected in enumerate(take(group(2)[1], 30), 1):
        step = next(steps)
        assert (step.step, step.micro_batches) == (number, [expected])


def loaded(samplers, state):
    for sampler in samplers:
        sampler.load_state_dict(state)
    return samplers


def state_after(batches, size=1, **options):
    sampler = group(size, **options)[0]
    take(sampler, batches)
    return sampler.state_dict()


def loader_of(sampler):
    return ms.ResumableLoader(range(200), sampler, collate_fn=list)


def test_batches_per_step_gives_the_same_steps_on_any_ranks_that_divide_it():
    expected, state = stream(group(1), 96), state_after(0)
    for number, size in enumerate([8, 2, 1, 4] * 3):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            samplers = loaded(group(size, batches_per_step=8), state)
        steps = [next(loader_of(sampler).global_batches()) for sampler in samplers]
        assert [step.micro_batches for step in steps] == [expected[8 * number :][rank:8:size] for rank in range(size)]
        assert {(step.step, step.consumed_samples) for step in steps} == {
            (number + 1, sum(map(len, expected[: 8 * number + 8])))
        }
        take(samplers[0], 8 // size - 1)  # State leaves out a step that has only begun.
        state = samplers[0].state_dict()


def test_other_ranks_without_batches_per_step_are_refused_with_advice_that_works():
    state, expected = state_after(3, size=8), stream(group(1), 32)
    with pytest.raises(ms.StateMismatchError, match=r"from 8 to 2, .* 0\.25 times the tokens.\n.* batches_per_step=8"):
        loaded(group(2), state)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded(group(8), state), loaded(group(2, batches_per_step=2), state), loaded(group(2), state_after(0, size=8))
        steps = [next(loader_of(one).global_batches()) for one in loaded(group(2, batches_per_step=8), state)]
    assert [(step.step, step.micro_batches) for step in steps] == [(4, expected[24::2]), (4, expected[25::2])]


def test_an_evaluations_last_step_has_only_the_rounds_that_it_needs():
    loader = loader_of(group(2, [8] * 200, max_tokens=160, evaluation=True, batches_per_step=8)[1])
    assert (len(loader), [len(step) for step in loader.global_batches(epochs=1)]) == (5, [4, 1])


@pytest.mark.parametrize(("batches_per_step", "rounds_repeated"), [(None, 0), (3, 0), (4, 1)])
def test_a_dispatched_budget_repeats_only_an_unfinished_step_of_whole_rounds(batches_per_step, rounds_repeated):
    def build():
        return ms.DispatchLoader(loader_of(group(1, batches_per_step=batches_per_step, endless=True)[0]))

    def main(rank):
        expected = stream(group(1), 24)[rank::2]
        for rounds in range(1, 8):
            first, second = build(), build()
            assert take(first, rounds) == expected[:rounds]
            second.load_state_dict(first.state_dict())
            assert take(second, 4) == expected[rounds - rounds % 2 * rounds_repeated :][:4]

    run_ranks(2, main)


def test_a_batch_generator_goes_on_inside_a_step_only_where_a_round_ends():
    def generator(size):
        return LoaderBatchGen(loader_of(group(size, batches_per_step=8)[0]))

    first, second = generator(1), generator(2)
    next(first)
    with pytest.raises(ms.StateMismatchError, match="inside a step"):
        second.setstate(first.getstate())
    next(first)
    second.setstate(first.getstate())
    assert [next(second) for _ in range(5)] == stream(group(1), 12)[2::2]


@pytest.mark.parametrize(
    ("skip_steps", "gone"), [([1], [1]), ([2, "8-21"], [2, *range(8, 22)]), ({1: [2], 2: ["4-5"]}, [2, 5, 6])]
)
@pytest.mark.parametrize("size", [1, 4])
def test_skips_cut_out_whole_steps_and_the_rest_moves_up(skip_steps, gone, size):
    batches = stream(group(1), 160)
    kept = [batch for number, batch in enumerate(batches) if number // 4 + 1 not in gone][:80]
    ends = np.cumsum([0, *map(len, batches)])[::4].tolist()
    for skips in (
        {"skip_steps": skip_steps},
        {"skip_steps": {}, "skip_samples": [ends[step - 1 : step + 1] for step in gone]},
    ):
        samplers = group(size, batches_per_step=4, **skips)
        assert stream(samplers, 80 // size) == kept
        assert samplers[0].consumed_samples == sum(map(len, kept))


def test_a_skip_may_be_added_for_the_future_only():
    state, expected = state_after(4, size=2), stream(group(1), 14)
    assert stream(loaded(group(2, skip_steps=[5]), state), 2) == expected[10:]
    with pytest.raises(ms.StateMismatchError, match="ranges skipped before"):
        loaded(group(2, skip_steps=[4]), state)
    with pytest.raises(ms.StateMismatchError, match="ranges skipped before"):
        loaded(group(2), state_after(4, size=2, skip_steps=[2]))


@pytest.mark.filterwarnings("ignore:The batches in a step")
def test_other_steps_that_would_move_a_skip_are_refused_with_the_positions_to_use():
    state, batches = state_after(2, size=2, skip_steps=[4]), stream(group(1), 12)
    cut = [sum(map(len, batches[:number])) for number in (6, 8)]
    with pytest.raises(
        ms.SamplerConfigError, match=rf"positions \[\[{cut[0]}, {cut[1]}\]\] with the batch sizes so far"
    ):
        loaded(group(1, skip_steps=[4]), state)
    for options in ({"skip_samples": [cut], "batches_per_step": 1}, {"skip_steps": [4], "batches_per_step": 2}):
        assert stream(loaded(group(1, **options), state), 6) == batches[4:6] + batches[8:]


def test_padding_waste_is_reported_and_is_under_2_percent_on_a_million_log_normal_lengths():
    (small,) = group(1)
    assert small.padding_waste == pytest.approx(1 - LENGTHS.sum() / sum(len(b) * LENGTHS[b].max() for b in small))
    lengths = np.random.default_rng(0).lognormal(5, 1, 10**6).astype(int).clip(1, 8192)
    assert ms.TokenBudgetSampler(lengths, max_tokens=16384).padding_waste < 0.02


def test_lengths_may_be_a_list_an_array_a_memory_map_or_a_tensor(tmp_path):
    np.save(tmp_path / "lengths.npy", LENGTHS.astype(">u2"))
    forms = [
        LENGTHS.tolist(),
        LENGTHS.astype(float),
        np.load(tmp_path / "lengths.npy", "r"),
        torch.tensor(LENGTHS).int(),
    ]
    for lengths in forms:
        assert (list(group(1, lengths)[0]), group(1, lengths)[0].state_dict()) == (
            list(group(1)[0]),
            group(1)[0].state_dict(),
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": []}, "lengths"),
        ({"lengths": [1, -2]}, r"lengths\[1\]"),
        ({"lengths": [1, 2.5, 3]}, r"lengths\[1\]"),
        ({"lengths": [1, float("nan")]}, r"lengths\[1\]"),
        ({"lengths": [[1], [2, 3]]}, "flat"),
        ({"max_tokens": None}, "Set at least one"),
        ({"oversized": "skp"}, "Did you mean skip"),
        ({"lengths": [200], "oversized": "skip"}, "Every sample"),
        ({"lengths": [1] * 9, "consumed_samples": 4}, "0 and 9"),
        ({"endless": True, "evaluation": True}, "Choose one"),
        ({"batches_per_step": 0}, "batches_per_step=0"),
        ({"size": 4, "batches_per_step": 6}, "(?s)batches_per_step=6 .* data_parallel_size=4.* 4 or 8"),
        ({"evaluation": True, "skip_steps": [1]}, "uses every sample"),
        ({"lengths": [25] * 9, "shuffle": False, "skip_samples": [[0, 5]]}, r"(?s)whole batches.* \[0, 8\]"),
        ({"lengths": [25] * 9, "shuffle": False, "skip_samples": [[5, 8]]}, r"(?s)whole batches.* \[4, 8\]"),
        ({"skip_steps": {1: [2]}, "skip_samples": [[0, 4]]}, "either may have come first"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        group(**{"size": 1, **options})
