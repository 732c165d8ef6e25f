import itertools
import json
import random

import numpy as np
import pytest
import torch

from megasamplers import ResumableLoader, SamplerConfigError, StateMismatchError, check_ranks_agree
from megasamplers.compat.fairseq import build_dataloader
from tests.support import peers
from tests.support.processes import run_ranks

SIZES = np.random.default_rng(0).integers(1, 9, 57)


class Speech:
    num_workers = 0

    def __init__(self, order=lambda: SIZES.argsort(kind="stable"), sizes=SIZES):
        self.ordered_indices, self.sizes = order, sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        return index

    def num_tokens(self, index):
        return self.sizes[index]

    def collater(self, samples):
        return {"ids": samples}


def by_length(permutation):
    """What these datasets usually do: shuffle, and then sort stably."""

    def order():
        indices = np.asarray(permutation(len(SIZES)))
        return indices[SIZES[indices].argsort(kind="stable")]

    return order


def ids(batches):
    return [batch["ids"] for batch in batches]


def stream(loader):
    while True:
        yield from (batch["ids"] for batch in loader)


def on_ranks(size, dataset, *args, **kwargs):
    return [
        build_dataloader(dataset, *args, data_parallel_rank=r, data_parallel_size=size, **kwargs) for r in range(size)
    ]


def dealt(loaders, steps):
    return [batch for step in itertools.islice(zip(*map(stream, loaders), strict=True), steps) for batch in step]


@pytest.mark.parametrize(
    "indices",
    [SIZES.argsort(), np.arange(57)[::-1].copy(), np.array([50, 3, 9, 3, 21])],
    ids=["sorted", "own", "subset"],
)
def test_batches_are_fairseqs_cuts_of_the_datasets_own_order(indices):
    loader = build_dataloader(Speech(lambda: indices), False, 24, 5, 2)
    expected = [batch.tolist() for batch in peers.fairseq().batch_by_size_vec(indices, SIZES[indices], 24, 5, 2)]
    assert isinstance(loader, ResumableLoader)
    assert len(loader) == len(expected)
    assert ids(loader) == ids(loader) == expected


def test_shuffling_changes_the_order_of_whole_batches_with_the_epoch_and_the_seed():
    plain, loader = ids(build_dataloader(Speech(), False, 16)), build_dataloader(Speech(), True, 16)
    epochs = [plain, ids(loader), ids(loader), ids(build_dataloader(Speech(), True, 16, seed=1))]
    assert all(sorted(epoch) == sorted(plain) for epoch in epochs)
    assert len(set(map(str, epochs))) == 4


@pytest.mark.parametrize("size", [2, 3, 7, 73])
def test_limits_are_per_rank_and_no_batch_is_discarded(size):
    alone = dealt(on_ranks(1, Speech(), True, 16), 3 * size)
    assert dealt(on_ranks(size, Speech(), True, 16), 3) == alone
    assert len({len(ids(loader)) for loader in on_ranks(size, Speech(), True, 16)}) == 1


def test_fixed_size_batches_keep_the_short_last_one_and_need_no_lengths():
    dataset = Speech(lambda: [4, 2, 0, 1, 3])
    dataset.num_tokens = None
    assert ids(build_dataloader(dataset, False, 1, 2, 8, batch_by_size=False)) == [[4, 2], [0, 1], [3]]


def test_an_endless_loader_walks_the_same_stream_in_one_pass():
    endless = build_dataloader(Speech(), True, 16, endless=True)
    assert ids(itertools.islice(endless, 100)) == dealt(on_ranks(1, Speech(), True, 16), 100)


def test_it_resumes_after_every_step_on_another_number_of_ranks():
    whole, loaders = dealt(on_ranks(1, Speech(), True, 24), 50), on_ranks(2, Speech(), True, 24)
    for step, _ in enumerate(itertools.islice(zip(*map(stream, loaders), strict=True), 20), 1):
        state = json.loads(json.dumps(loaders[1].state_dict()))
        resumed = on_ranks(3, Speech(), True, 24, batches_per_step=3)
        for loader in resumed:
            loader.load_state_dict(state)
        counted = on_ranks(3, Speech(), True, 24, consumed_samples=state["consumed_samples"])
        assert dealt(resumed, 2) == dealt(counted, 2) == whole[2 * step : 2 * step + 6]


def test_evaluation_counts_each_sample_once_and_starts_afresh():
    loaders = on_ranks(4, Speech(), False, None, 10, evaluation=True)
    next(iter(loaders[0]))
    batches = [batch for loader in loaders for batch in loader]
    assert len(batches) == 8
    assert sorted(i for batch in batches if not batch["is_padding"].any() for i in batch["ids"]) == list(range(57))


def test_the_datasets_workers_are_used_unless_a_keyword_says_otherwise():
    dataset = Speech()
    dataset.num_workers, dataset.collater = 1, lambda samples: torch.utils.data.get_worker_info() is not None
    loader = build_dataloader(dataset, False, None, 4)
    assert next(iter(loader)) is True
    assert loader.state_dict()["consumed_samples"] == 4
    assert next(iter(build_dataloader(dataset, False, None, 4, num_workers=0))) is False


@pytest.mark.parametrize("permutation", [np.random.permutation, torch.randperm, lambda n: random.sample(range(n), n)])
def test_a_random_order_is_the_same_on_every_call_and_leaves_the_global_generators_alone(permutation):
    def epoch(process_seed, seed):
        for reseed in (np.random.seed, torch.manual_seed, random.seed):
            reseed(process_seed)
        batches = ids(build_dataloader(Speech(by_length(permutation)), False, 16, seed=seed))
        assert np.random.random() == np.random.RandomState(process_seed).random()
        return batches

    assert epoch(1, seed=0) == epoch(2, seed=0) != epoch(1, seed=1)


def test_an_order_from_a_generator_that_cant_be_seeded_is_replaced_by_one_like_it():
    def indices(order):
        with pytest.warns(UserWarning, match="generator of its own"):
            return list(itertools.chain(*ids(build_dataloader(Speech(order), False, 16))))

    def unseeded(count):
        return np.random.default_rng().permutation(count)

    in_order, shuffled = indices(by_length(unseeded)), indices(lambda: unseeded(40))
    assert in_order == indices(by_length(unseeded))
    assert SIZES[in_order].tolist() == sorted(SIZES)
    assert shuffled == indices(lambda: unseeded(40)) != sorted(shuffled) == list(range(40))
    assert SIZES[shuffled].tolist() != sorted(SIZES[shuffled])


def test_real_ranks_with_their_own_seeds_share_one_stream():
    def main(rank):
        np.random.seed(rank)
        loader = build_dataloader(Speech(by_length(np.random.permutation)), True, 16)
        check_ranks_agree(loader)
        fixed_early = SIZES.argsort() if rank else np.arange(57)
        with pytest.raises(SamplerConfigError, match="disagree about ordered_indices_digest"):
            check_ranks_agree(build_dataloader(Speech(lambda: fixed_early), True, 16))
        return list(itertools.islice(stream(loader), 15))

    steps = zip(*run_ranks(2, main), strict=True)
    assert list(itertools.chain(*steps)) == dealt(on_ranks(1, Speech(by_length(np.random.permutation)), True, 16), 30)


@pytest.mark.parametrize(
    ("dataset", "max_tokens", "difference"),
    [
        (Speech(), 15, "max_tokens"),
        (Speech(lambda: np.arange(57)), 16, "ordered_indices_digest"),
        (Speech(sizes=SIZES * 2), 16, "batch_sizes_digest"),
    ],
)
def test_state_from_other_batches_is_refused(dataset, max_tokens, difference):
    with pytest.raises(StateMismatchError, match=difference):
        build_dataloader(dataset, True, max_tokens).load_state_dict(build_dataloader(Speech(), True, 16).state_dict())


@pytest.mark.parametrize(
    ("dataset", "settings", "message"),
    [
        (Speech(), {"max_tokens": -1}, "Set max_tokens or max_sentences"),
        (Speech(), {"batch_by_size": False}, "Set max_sentences"),
        (Speech(), {"max_tokens": 7}, "longer than max_tokens=7"),
        (Speech(), {"endless": True, "evaluation": True}, "endless and evaluation"),
        ([1, 2], {}, r"a list, has no ordered_indices\(\)"),
        (Speech(list), {}, "is empty"),
        (Speech(lambda: [0, 57]), {}, r"ordered_indices\(\)=57 is too large"),
        (Speech(lambda: [0, -1]), {}, r"ordered_indices\(\)=-1 is too small"),
        (Speech(lambda: np.random.default_rng().permutation(57)[:20]), {}, "chooses other samples on each call"),
    ],
)
def test_bad_input_is_refused_by_name(dataset, settings, message):
    with pytest.raises(SamplerConfigError, match=message):
        build_dataloader(dataset, True, **{"max_tokens": 16, **settings})
