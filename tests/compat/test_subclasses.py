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


class Counting(ms.BaseMegatronSampler):
    def __iter__(self):
        yield from shuffle(self.epoch)[self.consumed_samples % 6 // 2 :]
        self.epoch += 1


@pytest.mark.parametrize("workers", [0, 1])
def test_under_the_loader_an_assigned_epoch_moves_on_with_the_position(workers):
    sampler = Counting(6, 0, 2, 0, 1)
    sampler.epoch = 3
    loader = ms.ResumableLoader(range(6), sampler, collate_fn=list, num_workers=workers)
    assert next(iter(loader)) == shuffle(3)[0]
    assert [list(loader) for _ in range(3)] == [shuffle(3)[1:], shuffle(4), shuffle(5)]
    sampler.epoch = 40
    assert list(loader) == shuffle(40)


def test_a_loop_that_counts_epochs_from_0_resumes_from_state():
    unbroken, resumed = Counting(6, 0, 2, 0, 1), Counting(6, 0, 2, 0, 1)
    unbroken.epoch = resumed.epoch = 0
    batches_of(unbroken)
    resumed.load_state_dict(unbroken.state_dict())
    assert batches_of(resumed) == batches_of(unbroken) == shuffle(1)


def test_a_loop_that_knows_nothing_of_skips_or_the_old_layout_is_refused():
    class Own(Random):
        __iter__ = peers.nemo().MegatronPretrainingRandomSampler.__iter__

    for build in (
        lambda: Own(16, 8, 2, 0, 4, original_data_parallel_size=2),
        lambda: Own(16, 0, 2, 0, 4).load_state_dict(Random(16, 8, 2, 0, 2).state_dict()),
        lambda: Own(16, 0, 2, 0, 4, skip_steps=[1]),
    ):
        with pytest.raises(ms.SamplerConfigError, match="__iter__ of its own"):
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
