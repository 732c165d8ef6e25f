"""Loops that end, each sample's own epoch, and what a loader must not lose on the way."""

import dataclasses
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import megasamplers as ms
from megasamplers.compat import fairseq, megatron_lm
from tests.support.datasets import Noise
from tests.support.processes import run_ranks
from tests.support.samplers import take

SHUFFLED = {"name": "shuffled", "micro_batch_size": 2, "global_batch_size": 8}


def numbers(steps):
    return [step.step for step in steps]


def test_steps_and_epochs_count_over_the_whole_run():
    earlier, loader = (ms.build_dataloader(range(22), SHUFFLED) for _ in range(2))
    assert numbers(earlier.global_batches(steps=3)) == [1, 2, 3]
    loader.load_state_dict(earlier.state_dict())
    assert [loader.total_steps(epochs) for epochs in (0, 1, 1.5, 3)] == [0, 2, 4, 8]
    assert numbers(loader.global_batches(epochs=3)) == [4, 5, 6, 7, 8]
    assert (numbers(loader.global_batches(epochs=3)), loader.consumed_samples) == ([], 64)
    assert numbers(loader.global_batches(steps=10, epochs=9)) == [9, 10]
    for bad in ({"steps": -1}, {"epochs": -1}, {"epochs": "many"}, {"steps": 1.5}):
        with pytest.raises(ms.SamplerConfigError, match=next(iter(bad))):
            loader.global_batches(**bad)


@pytest.mark.parametrize(
    "config",
    [
        {"name": "evaluation", "micro_batch_size": 4},
        {"name": "sequential", "micro_batch_size": 4, "drop_last": False},
        {"name": "token_budget", "lengths": [1, 2] * 5, "max_tokens": 4},
    ],
    ids=lambda config: config["name"],
)
def test_two_epochs_hold_each_sample_twice(config):
    steps = list(ms.build_dataloader(range(10), config, collate_fn=list).global_batches(epochs=2))
    rows = [
        row for step in steps for pair in zip(step, step.is_padding, strict=True) for row in zip(*pair, strict=True)
    ]
    assert sorted(index for index, is_padding in rows if not is_padding) == sorted([*range(10)] * 2)


class Epochs:
    fingerprint = None

    def __init__(self, size, **attributes):
        vars(self).update(size=size, **attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, 0

    def get_in_epoch(self, index, epoch):
        return index, epoch

    collate_fn = staticmethod(list)


@pytest.mark.parametrize("workers", [0, 1])
def test_in_a_blend_each_sample_comes_in_its_sources_epoch(workers):
    config = {"name": "blend", "sizes": [6, 2], "weights": [1, 1], "order": "sequential", "micro_batch_size": 4}
    loader = ms.build_dataloader(Epochs(8), config, skip_samples=[[4, 8]], num_workers=workers)
    assert take(loader, 3) == [
        [(0, 0), (6, 0), (1, 0), (7, 0)],
        [(4, 0), (6, 2), (5, 0), (7, 2)],
        [(0, 1), (6, 3), (1, 1), (7, 3)],
    ]


@pytest.mark.parametrize(
    "wrap", [lambda data: data, lambda data: Subset(data, range(100))], ids=["plain", "__getitems__"]
)
def test_an_upsampled_sample_is_augmented_anew_each_time(wrap):
    config = {"name": "blend", "sizes": [95, 5], "weights": [1, 1], "micro_batch_size": 4}
    rows = torch.cat(list(ms.build_dataloader(wrap(ms.RandomSeedDataset(Noise(100))), config)))
    reference, expected = ms.RandomSeedDataset(Noise(100)), []
    for epoch in range(10):
        reference.set_epoch(epoch)
        expected.append(reference[97].tolist())
    assert rows[rows[:, 0] == 97].tolist() == expected


def test_a_dataset_that_needs_no_epoch_is_still_asked_for_whole_batches():
    asked = []

    class Bulk(list):
        def __getitems__(self, indices):
            asked.append(len(indices))
            return indices

    list(
        ms.build_dataloader(
            Bulk(range(20)), {"name": "blend", "sizes": [19, 1], "weights": [1, 1], "micro_batch_size": 4}
        )
    )
    assert asked == [4] * 5


def test_only_a_dataset_with_get_in_epoch_is_asked_for_its_fingerprint_and_collation():
    plain = type("Plain", (list,), {"fingerprint": 1, "collate_fn": sum})(range(8))
    loader = ms.build_dataloader(plain, SHUFFLED)
    assert (torch.is_tensor(next(iter(loader))), "data" in loader.state_dict()) == (True, False)


def test_other_data_is_refused_whether_the_state_or_the_loader_comes_first():
    state = ms.build_dataloader(Epochs(8, fingerprint={"rows": (1, 2)}), SHUFFLED, consumed_samples=8).state_dict()
    same, other = Epochs(8, fingerprint={"rows": (1, 2)}), Epochs(8, fingerprint={"rows": (1, 3)})
    ms.build_dataloader(same, SHUFFLED).load_state_dict(state)
    ms.build_dataloader(other, SHUFFLED).load_state_dict(state, strict=False)
    sampler = ms.build_sampler(SHUFFLED, 8)
    sampler.load_state_dict(state)
    assert sampler.state_dict() == state
    for go_on in (ms.build_dataloader(other, SHUFFLED).load_state_dict, lambda _: ms.ResumableLoader(other, sampler)):
        with pytest.raises(ms.StateMismatchError, match=r"rows was \[1, 2\], and is \[1, 3\] now"):
            go_on(state)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Subset(ConcatDataset([range(4), Epochs(4)]), range(8)), "Subset hides the get_in_epoch"),
        (Forwarding(Epochs(8)), "Forwarding hides"),
    ],
    ids=["wrappers", "forwarding"],
)
def test_a_wrapper_that_hides_the_epochs_warns(dataset, message):
    with pytest.warns(UserWarning, match=message):
        ms.build_dataloader(dataset, SHUFFLED)


@pytest.mark.parametrize("as_row", [list, np.array, torch.tensor])
def test_padding_has_no_labels_beside_input_ids_and_keeps_any_others(as_row):
    def last(row, collate_fn=list):
        return next(
            iter(ms.build_dataloader([row] * 3, {"name": "evaluation", "micro_batch_size": 4}, collate_fn=collate_fn))
        )

    ids = as_row([5, 6])
    assert [list(row["labels"]) for row in last({"input_ids": ids, "labels": ids})] == [[5, 6]] * 3 + [[-100, -100]]
    assert list(last({"input_ids": ids, "labels": ids})[3]["input_ids"]) == [5, 6]
    assert list(last({"tokens": ids, "labels": ids})[3]["labels"]) == [5, 6]
    assert list(last({"input_ids": ids, "labels": as_row([0.5])})[3]["labels"]) == [0.5]
    made = last(5, lambda rows: dict.fromkeys(["input_ids", "labels"], torch.tensor(rows)))
    assert (made["input_ids"].tolist(), made["labels"].tolist()) == ([5] * 4, [5, 5, 5, -100])


@dataclasses.dataclass
class Collated:
    rows: torch.Tensor


BATCH = {"name": "batch", "micro_batch_size": 2, "global_batch_size": 4}


def test_a_share_that_is_collated_into_a_dataclass_is_split():
    loader = ms.build_dataloader(range(8), BATCH, collate_fn=lambda rows: Collated(torch.tensor(rows)))
    assert [batch.rows.tolist() for batch in next(loader.global_batches())] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("name", ["batch", "sequential"])
def test_a_step_that_was_not_delivered_is_not_counted(name):
    def collate(rows):
        if 6 not in rows:
            return rows
        return types.SimpleNamespace() if name == "batch" else 1 / 0

    loader = ms.build_dataloader(range(8), BATCH, name=name, collate_fn=collate)
    with pytest.raises((ms.SamplerConfigError, ZeroDivisionError)):
        list(loader.global_batches())
    assert loader.consumed_samples == 4


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_stay_on_the_cpu_under_another_default_device(workers):
    def main(rank):
        torch.set_default_device("meta")
        batches = list(ms.build_dataloader(range(4), BATCH, num_workers=workers))
        return [batch.tolist() for batch in batches], str(torch.get_default_device())

    assert run_ranks(1, main, process_group=False) == [([[0, 1, 2, 3]], "meta")]


def halves(batches):
    return (half for batch in batches for half in (batch[:2], batch[2:]))


def own_indices(sampler, size):
    return (list(range(first, first + size)) for first in range(0, sampler.total_samples, size))


@pytest.mark.parametrize("total", [8, 16, 400])
@pytest.mark.parametrize(
    "loop",
    [
        lambda self, inherited: halves(inherited),
        lambda self, inherited: (batch for batch in inherited for _ in range(2)),
        lambda self, inherited: own_indices(self, 2),
        lambda self, inherited: own_indices(self, 8),
    ],
    ids=["halves", "each twice", "own halves", "own doubles"],
)
def test_a_subclass_that_changes_the_number_of_batches_is_refused(loop, total):
    class Own(ms.MegatronPretrainingSampler):
        def __iter__(self):
            return loop(self, super().__iter__())

    with pytest.raises(ms.SamplerConfigError, match="Own.__iter__ yields (more|fewer) batches"):
        list(ms.ResumableLoader(range(total), Own(total, 0, 4, 0, 1)))


def test_a_subclass_may_filter_and_sort_inside_each_batch():
    class Own(ms.MegatronPretrainingSampler):
        def __iter__(self):
            return (batch[:0:-1] for batch in super().__iter__())

    assert take(ms.ResumableLoader(Epochs(4), Own(4, 0, 2, 0, 1)), 3) == [[(1, 0)], [(3, 0)], [(1, 1)]]


def dispatched(micro, state=None, rounds=1, size=1, total=48):
    def main(rank):
        config = {"name": "sequential", "micro_batch_size": micro, "global_batch_size": 6, "data_parallel_rank": 0}
        loader = ms.DispatchLoader(ms.build_dataloader(range(total), config, data_parallel_size=1, collate_fn=list))
        try:
            if state:
                loader.load_state_dict(state)
        except ms.StateMismatchError as error:
            return str(error)
        return take(loader, rounds), loader.state_dict()

    return run_ranks(size, main)[0]


def test_dispatch_state_from_inside_a_step_goes_on_at_the_same_sample_or_is_refused():
    _, state = dispatched(2, size=2)
    assert dispatched(1, state)[0] == [[4]]
    assert dispatched(2, state)[0] == [[4, 5]]
    assert "saved inside a step, at sample 4" in dispatched(3, state)
    # Also where the micro-batch size had changed at the start of that very step.
    _, state = dispatched(2, dispatched(3, rounds=2)[1], size=2)
    assert dispatched(2, state)[0] == [[10, 11]]
    assert dispatched(1, dispatched(1, state, rounds=0)[1])[0] == [[10]]


def test_the_dispatcher_does_not_write_the_whole_state_for_each_round(monkeypatch):
    from megasamplers.sampling import cursor

    loader, written, write = ms.DispatchLoader(ms.build_dataloader(range(400), SHUFFLED)), [], cursor.write_state
    monkeypatch.setattr(cursor, "write_state", lambda *arguments: written.append(1) or write(*arguments))
    take(loader, 100)
    assert (len(written) < 5, loader.state_dict()["loader"]["consumed_samples"]) == (True, 200)


def test_an_assigned_curr_seed_holds_until_the_next_epoch():
    dataset = megatron_lm.RandomSeedDataset(Noise(), seed=10)
    dataset.curr_seed = 1
    assert dataset[2].tolist() == megatron_lm.RandomSeedDataset(Noise(), seed=1)[2].tolist()
    dataset.set_epoch(3)
    assert dataset.curr_seed == 13


@pytest.mark.parametrize("limits", [{"max_sentences": 2}, {"max_sentences": 2, "max_tokens": 99}], ids=str)
def test_the_fairseq_loaders_padding_waste_goes_by_the_lengths(limits):
    methods = {"ordered_indices": lambda self: range(4), "num_tokens": list.__getitem__}
    loader = fairseq.build_dataloader(type("Lengths", (list,), methods)([4, 1, 3, 2]), shuffle=False, **limits)
    assert loader.batch_sampler.padding_waste == pytest.approx(1 - 10 / 14)
