"""`layout: balanced` keeps each step's samples, and evens out what they cost."""

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.sampling.dealer import deal
from megasamplers.sampling.sampler import cursor_of

LENGTHS = np.minimum(np.random.default_rng(0).lognormal(6, 1, 20_000).astype(int) + 1, 4096)


class Counted:
    lengths, reads = LENGTHS, 0

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        self.reads += 1
        return np.ones(LENGTHS[index], int)


@pytest.mark.parametrize("packed", [False, True])
def test_the_slowest_of_64_ranks_is_within_5_percent_of_the_best_possible(packed):
    documents = Counted()
    data = ms.PackedDataset(documents, 4096) if packed else documents
    config = {"name": "shuffled", "micro_batch_size": 2, "global_batch_size": 512, "layout": "balanced"}
    plan = cursor_of(ms.build_sampler(config, data, data_parallel_rank=0, data_parallel_size=64)).plan

    reads = documents.reads  # For the fingerprint.

    def cost(index):
        lengths = [stop - start for _, start, stop in data.spans(index)] if packed else [int(LENGTHS[index])]
        return sum(6 * 4096 * length + length**2 for length in lengths)

    for step in range(1, 6):
        hands = [
            next(deal(plan, plan.layout.share(n), *plan.steps.span(step))).indices.ravel().tolist() for n in range(64)
        ]
        assert sorted(np.ravel(hands)) == sorted(plan.order.take(range(*plan.steps.span(step))))
        costs = np.array([[cost(index) for index in hand] for hand in hands])
        assert costs.sum(axis=1).max() <= 1.05 * max(costs.sum(axis=1).mean(), costs.max())
    assert documents.reads == reads


def test_lengths_come_from_the_key_or_the_loaders_dataset_and_are_needed():
    def sampler(**lengths):
        ranks = {"data_parallel_rank": 0, "data_parallel_size": 2}
        return ms.PretrainingSampler(ms.SequentialOrder(4), micro_batch_size=2, layout="balanced", **ranks, **lengths)

    assert list(sampler(lengths=[9, 8, 2, 1])) == [[0, 3]]
    dataset = type("Sized", (list,), {"lengths": [9, 8, 2, 1]})("abcd")
    assert list(ms.ResumableLoader(dataset, sampler(), collate_fn=list)) == [["a", "d"]]
    corpus = {"name": "corpus", "micro_batch_size": 1, "layout": "balanced"}
    for build in (
        lambda: list(sampler()),
        lambda: ms.ResumableLoader("abcd", sampler()),
        lambda: ms.build_sampler(corpus, ms.Corpus({"a": [1]})),
    ):
        with pytest.raises(ms.SamplerConfigError, match="needs each sample's length"):
            build()
