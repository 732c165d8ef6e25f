"""Subclasses that were written for NVIDIA's classes, with only the import changed."""

import pytest
import torch

import megasamplers as ms
from tests.support import peers
from tests.support.samplers import take

Sequential, Random = ms.MegatronPretrainingSampler, ms.MegatronPretrainingRandomSampler


def shuffle(seed):
    return torch.randperm(6, generator=torch.Generator().manual_seed(seed)).view(3, 2).tolist()


def batches_of(sampler):
    return list(ms.ResumableLoader(range(6), sampler, collate_fn=list))


def test_an_epoch_that_the_loop_keeps_survives_its_own_writes_to_the_count():
    def passes(base):
        class Own(base):
            def __iter__(self):
                for batch in shuffle(self.epoch):
                    self.consumed_samples += 2
                    yield batch
                self.epoch += 1
                self.consumed_samples = 0

        sampler = Own(6, 0, 2, 0, 1)
        sampler.epoch = 0
        return [list(sampler) for _ in range(3)], sampler.epoch

    assert passes(ms.BaseMegatronSampler) == passes(peers.nemo().BaseMegatronSampler)


@pytest.mark.parametrize("base", [ms.BaseMegatronSampler, Random])
def test_under_the_loader_a_loop_sees_what_it_was_given_and_what_it_wrote(base):
    class Own(base):
        passes = 0

        def __iter__(self):
            yield from shuffle(self.epoch + 10 * self.passes)
            self.passes += 1

    sampler = Own(6, 0, 2, 0, 1)
    sampler.epoch = 3
    assert [batches_of(sampler) for _ in range(3)] == [shuffle(3), shuffle(13), shuffle(23)]


def test_a_loop_that_may_not_know_of_skips_or_the_old_layout_warns():
    class Own(Random):
        __iter__ = peers.nemo().MegatronPretrainingRandomSampler.__iter__

    for build in (
        lambda: Own(16, 8, 2, 0, 4, original_data_parallel_size=2),
        lambda: Own(16, 0, 2, 0, 4).load_state_dict(Random(16, 8, 2, 0, 2).state_dict()),
        lambda: Own(16, 0, 2, 0, 4, skip_steps=[1]),
    ):
        with pytest.warns(UserWarning, match="__iter__ of its own"):
            build()


def test_a_short_seek_counts_in_a_subclass_that_wraps_the_loop():
    class Wrapping(Sequential):
        def __iter__(self):
            yield from super().__iter__()

    sampler = Wrapping(16, 0, 2, 0, 1, global_batch_size=4)
    sampler.order = "an attribute of its own"
    take(sampler, 2)
    sampler.consumed_samples = 8
    assert (next(iter(sampler)), sampler.epoch) == ([8, 9], 0)
