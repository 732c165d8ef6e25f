import collections
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, get_worker_info

import megasamplers as ms
from megasamplers.loading.fetching import Fetched
from tests.support.datasets import Breaks, Noise
from tests.support.samplers import take

Random, Batch = ms.MegatronPretrainingRandomSampler, ms.MegatronPretrainingBatchSampler
WORKERS = [
    {},
    {"num_workers": 2},
    {"num_workers": 2, "persistent_workers": True},
    {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
]


def loader(total=16, step=None, **options):
    return ms.ResumableLoader(
        range(total), Random(total, 0, 2, 0, 1, global_batch_size=step), collate_fn=list, **options
    )


def test_prefetched_batches_do_not_count():
    one = loader(64, num_workers=1)
    walk = iter(one)
    next(walk)
    assert (one.state_dict()["consumed_samples"], one.consumed_samples, len(one)) == (2, 2, 32)


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_abandoned_passes_seeks_and_loads_are_exact_with_any_workers(options):
    expected, one = take(Random(14, 0, 2, 0, 1), 40), loader(14, step=4, **options)
    assert take(one, 3) == expected[:3]
    state = one.state_dict()
    assert state["consumed_samples"] == 4
    assert take(one, 15) == expected[2:17]
    walk = iter(one)
    next(walk)
    one.batch_sampler.consumed_samples = 20
    assert (list(walk), one.consumed_samples, take(one, 2)) == ([], 20, expected[10:12])
    one.load_state_dict(state)
    assert (len(one), list(one)) == (4, expected[2:6])


def test_a_sequential_sampler_does_not_begin_again_under_the_loader():
    one = ms.ResumableLoader(range(8), ms.MegatronPretrainingSampler(8, 0, 2, 0, 1), collate_fn=list)
    assert [next(iter(one)) for _ in range(5)] == [[0, 1], [2, 3], [4, 5], [6, 7], [0, 1]]


@pytest.mark.parametrize("options", WORKERS[:3], ids=str)
def test_each_sample_is_augmented_by_the_epoch_of_its_own_position(options):
    def build(count, micro=2):
        dataset = ms.RandomSeedDataset(Noise(6))
        original = {"original_micro_batch_size": 2, "global_batch_size": 4}
        sampler = ms.MegatronVisionPretrainingRandomSampler(dataset, 6, count, micro, 0, 1, True, **original)
        return ms.ResumableLoader(Subset(dataset, range(6)), sampler, **options)

    reference, expected = ms.RandomSeedDataset(Noise(6)), []
    for position, index in enumerate(ms.RandpermOrder(6).take(range(24)).tolist()):
        reference.set_epoch(position // 6)
        expected.append(reference[index].tolist())
    assert torch.cat(take(build(0), 12)).tolist() == torch.cat(take(build(0, micro=4), 6)).tolist() == expected
    assert torch.cat(take(build(8), 8)).tolist() == expected[8:]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_generators_are_left_alone(workers):
    before = torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate()
    take(loader(num_workers=workers), 10)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (np.random.get_state()[1].tolist(), random.getstate())


def test_workers_draw_other_numbers_in_each_pass_and_on_each_rank():
    def draws(rank):
        sampler = ms.PretrainingSampler(
            ms.SequentialOrder(4), micro_batch_size=2, data_parallel_rank=rank, data_parallel_size=2
        )
        return [batch[0, 1].item() for batch in take(ms.ResumableLoader(Noise(), sampler, num_workers=1), 2)]

    assert len({*draws(0), *draws(1)}) == 4


def test_a_worker_sees_the_users_dataset_and_runs_the_users_hook():
    def start(worker):
        get_worker_info().dataset[0] = 100 + worker

    sampler = ms.EvaluationSampler(2, micro_batch_size=2)
    loader = ms.ResumableLoader([0, 1], sampler, num_workers=1, worker_init_fn=start, multiprocessing_context="fork")
    assert next(iter(loader)).tolist() == [100, 1]


@pytest.mark.parametrize(
    ("error", "options"),
    [(KeyError("bad"), WORKERS[0]), (KeyError("bad"), WORKERS[2]), (StopIteration(), WORKERS[0]), (None, WORKERS[2])],
    ids=["raises", "raises in a worker", "StopIteration", "worker dies"],
)
def test_a_failure_leaves_the_state_at_the_last_complete_step(error, options, tmp_path):
    switch, delivered = tmp_path / "broken", []
    switch.touch()
    sampler = ms.PretrainingSampler(ms.SequentialOrder(16), micro_batch_size=2, global_batch_size=4)
    one = ms.ResumableLoader(Breaks(switch, error), sampler, collate_fn=list, **options)
    with pytest.raises((KeyError, RuntimeError)):
        for batch in one:
            delivered += batch
            if len(delivered) == 6:  # A worker that died sooner could be noticed before these were delivered.
                switch.write_text("now")
    assert (delivered, one.state_dict()["consumed_samples"]) == (list(range(6)), 4)
    switch.unlink()
    assert [index for batch in one for index in batch] == list(range(4, 16))


def rows(total):
    return [{"value": float(index), "loss_mask": torch.ones(3)} for index in range(total)]


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_a_mean_over_the_evaluation_set_does_not_depend_on_the_ranks(size):
    dataset, batches = rows(5), []
    for rank in range(size):
        sampler = ms.EvaluationSampler(5, micro_batch_size=2, data_parallel_rank=rank, data_parallel_size=size)
        batches += ms.ResumableLoader(dataset, sampler)
    values, weights, padding = (
        torch.cat([batch[key] for batch in batches]) for key in ("value", "loss_mask", "is_padding")
    )
    assert (values * weights[:, 0]).sum() / weights[:, 0].sum() == values[~padding].mean() == 2
    assert all(row["loss_mask"].all() for row in dataset)


@pytest.mark.parametrize("cls", [ms.MegatronPretrainingSampler, ms.MegatronCorePretrainingSampler])
def test_padding_has_no_loss_wherever_the_mask_is_made(cls):
    def last(dataset, collate_fn):
        one = ms.ResumableLoader(dataset, cls(3, 0, 2, 0, 1, False, 4, None, True), collate_fn=collate_fn)
        batch = list(one)[-1]
        assert one.is_padding == [False, True]
        return batch

    Row = collections.namedtuple("Row", "loss_mask")
    assert last(rows(3), lambda samples: torch.cat([row["loss_mask"] for row in samples])).tolist() == [
        1,
        1,
        1,
        0,
        0,
        0,
    ]
    assert last(range(3), lambda samples: {"loss_mask": np.ones(len(samples))})["loss_mask"].tolist() == [1, 0]
    assert last([Row([1, 1])] * 3, list) == [Row([1, 1]), Row([0, 0])]
    assert [row["is_padding"] for row in last(rows(3), list)] == [False, True]
    assert last(range(3), list) == [2, 2]


def test_global_batches_are_endless_numbered_and_iterable():
    sampler = ms.PretrainingSampler(ms.SequentialOrder(6), micro_batch_size=2, global_batch_size="0:2 2:4")
    one = ms.ResumableLoader(range(6), sampler, collate_fn=list)
    steps = one.global_batches()
    seen = [(step.step, step.consumed_samples, step.num_microbatches, list(step)) for step in map(next, [steps] * 3)]
    assert seen == [(1, 2, 1, [[0, 1]]), (2, 6, 2, [[2, 3], [4, 5]]), (3, 10, 2, [[0, 1], [2, 3]])]
    one.consumed_samples = 2
    step = next(steps)
    assert (step.step, next(step), next(step)) == (2, [2, 3], [4, 5])
    assert [list(chunk) for chunk in step.iterators(2)] == [step.micro_batches] * 2


@pytest.mark.parametrize(
    ("sample", "collate_fn", "expected"),
    [
        (lambda i: (i, f"n{i}", [i, -i]), None, lambda i: [[i], (f"n{i}",), [[i], [-i]]]),
        (lambda i: (i, -i), None, lambda i: [[i], [-i]]),
        (lambda i: torch.tensor([i, i]), list, lambda i: [[i, i]]),
        (int, lambda s: (torch.tensor(s), torch.tensor(s)), lambda i: ([i], [i])),
        (
            int,
            lambda s: {"x": np.array(s), "meta": s, "mask": torch.ones(1), "n": 7},
            lambda i: {"x": [i], "meta": [i], "mask": [1], "n": 7},
        ),
    ],
)
def test_a_batch_samplers_share_is_collated_once_and_split(sample, collate_fn, expected):
    def plain(node):
        if isinstance(node, dict):
            return {key: plain(value) for key, value in node.items()}
        return (
            type(node)(map(plain, node)) if isinstance(node, list | tuple) else getattr(node, "tolist", lambda: node)()
        )

    one = ms.ResumableLoader([sample(i) for i in range(4)], Batch(4, 0, 1, 4, 1, 2, True), collate_fn=collate_fn)
    assert plain(next(one.global_batches()).micro_batches) == [expected(1), expected(3)]


def test_a_share_that_has_no_rows_or_would_leave_ranks_unequal_is_refused():
    with pytest.raises(ms.SamplerConfigError, match="can't be split"):
        next(ms.ResumableLoader(range(4), Batch(4, 0, 1, 4, 0, 1, True), collate_fn=sum).global_batches())
    with pytest.raises(ms.SamplerConfigError, match="padding"):
        ms.ResumableLoader(range(7), Batch(7, 0, 1, 4, 0, 2, False)).global_batches()


def test_pinning_reaches_the_batch_inside_the_answer():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    assert Fetched(2, {"x": Pinnable()}, []).pin_memory().batch == {"x": "pinned"}


def test_a_loader_with_live_workers_can_be_pickled():
    one = loader(**WORKERS[2])
    take(one, 2)
    assert take(pickle.loads(pickle.dumps(one)), 3) == take(one, 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: loader(shuffle=True), "shuffle=True"),
        (lambda: loader(batch_size=4), "batch_size=4"),
        (lambda: loader(in_order=False), "in_order=False"),
        (lambda: loader(num_workers=-1), "num_workers"),
        (lambda: ms.ResumableLoader(range(4), [[0]]), "batch_sampler"),
        (lambda: ms.ResumableLoader(range(4), Random(8, 0, 2, 0, 1)), "4 samples"),
    ],
)
def test_options_that_would_break_the_order_are_refused(build, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        build()


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_under_a_plain_loader_with_workers_a_sampler_counts_what_has_arrived(options):
    def sampler():
        return ms.PretrainingSampler(ms.ShuffledOrder(22), micro_batch_size=2, global_batch_size=4)

    def run(one, **options):
        loader, seen = torch.utils.data.DataLoader(range(22), batch_sampler=one, **options), []
        for stop in (4, 99, 2, 99):
            for _, batch in zip(range(stop), loader, strict=False):
                seen.append((batch.tolist(), one.consumed_samples, one.state_dict()["consumed_samples"]))
            seen.append(one.consumed_samples)
        return seen

    assert run(sampler(), **options) == run(sampler())
