import numpy as np
import pytest
import torch

import megasamplers as ms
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


def test_the_stream_of_batches_survives_any_change_of_ranks():
    expected, seen, state = stream(group(1), 200), [], None
    for size in (3, 1, 7, 2, 64, 5):
        samplers = group(size) if size != 2 else group(size, consumed_samples=state["consumed_samples"])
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
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        group(1, **options)
