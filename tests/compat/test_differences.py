"""Each row of the migration guide's table of differences, and the hooks that NVIDIA's callers use."""

import logging
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import megasamplers as ms
from megasamplers.compat import bridge, megatron_lm, nemo2
from tests.support.datasets import Noise
from tests.support.samplers import take

Sequential, Random = ms.MegatronPretrainingSampler, ms.MegatronPretrainingRandomSampler
Batch, RandomBatch = ms.MegatronPretrainingBatchSampler, ms.MegatronPretrainingRandomBatchSampler


def flat(batches):
    return [index for batch in batches for index in batch]


@pytest.mark.parametrize(
    ("sampler", "length"),
    [
        (lambda: Sequential(10, 0, 2, 0, 2), 2),
        (lambda: Sequential(12, 0, 2, 0, 1, global_batch_size=8), 4),
        (lambda: Random(4, 0, 1, 0, 1, drop_last=False), 4),
        (lambda: megatron_lm.MegatronPretrainingSampler(10, 0, 2, 0, 2), 2),
    ],
)
def test_len_is_the_number_of_batches(sampler, length):
    assert len(sampler()) == sum(1 for _ in sampler()) == length


def test_the_rest_of_a_random_epoch_opens_the_next_pass():
    sampler = Random(10, 0, 2, 0, 1, global_batch_size=4)
    first, second = flat(sampler), flat(sampler)
    assert (len(first), len(second)) == (8, 12)
    assert sorted(first + second[:2]) == sorted(second[2:]) == list(range(10))


def test_the_resume_offset_applies_once():
    sampler = Batch(8, 4, 2, 2, 0, 1, True)
    assert (flat(sampler), flat(sampler)) == ([4, 5, 6, 7], list(range(8)))
    assert sampler.consumed_samples == 16


@pytest.mark.parametrize(("total", "count", "first"), [(8, 8, range(8)), (8, 12, range(4, 8)), (9, 1, range(1, 9))])
def test_sequential_samplers_take_any_count(total, count, first):
    sampler = Sequential(total, count, 2, 0, 1)
    assert (flat(sampler), flat(sampler)) == (list(first), list(range(8)))


@pytest.mark.parametrize(
    "options", [{}, {"drop_last": False}, {"drop_last": False, "pad_samples_to_global_batch_size": True}]
)
@pytest.mark.parametrize("ramp", [None, [2, 2, 50]])
def test_a_run_from_an_odd_count_resumes_from_its_state_and_each_epoch_starts_at_0(options, ramp):
    def build(count):
        return Sequential(13, count, 2, 0, 1, global_batch_size=6, rampup_batch_size=ramp, **options)

    unbroken = build(3)
    for _ in range(8):
        assert list(unbroken)[-1]
        resumed = build(0)
        resumed.load_state_dict(unbroken.state_dict())
        assert next(iter(resumed))[0] == 0
        if ramp is None:
            assert take(build(unbroken.consumed_samples), 20) == take(resumed, 20)


@pytest.mark.parametrize("module", [nemo2, megatron_lm, bridge])
def test_those_that_said_no_samples_left_still_do(module):
    with pytest.raises(RuntimeError, match="no samples left"):
        module.MegatronPretrainingSampler(8, 8, 2, 0, 1)


def test_a_misaligned_count_is_an_error_unless_the_original_layout_is_given():
    with pytest.raises(ms.SamplerConfigError, match="original_data_parallel_size"):
        Random(24, 4, 2, 0, 3)
    first = [next(iter(Random(24, 4, 2, rank, 3, original_data_parallel_size=2))) for rank in range(3)]
    assert sorted(flat(first)) == sorted(ms.BucketedOrder(24, 2).take(range(4, 10)))


def test_a_seek_after_a_load_keeps_the_loaded_order():
    earlier, later = Random(16, 8, 2, 0, 2), Random(16, 0, 2, 0, 1)
    later.load_state_dict(earlier.state_dict())
    later.consumed_samples = 4
    assert flat(later) == earlier.order.take(range(4, 16)).tolist()


@pytest.mark.parametrize("total", [16, 19], ids=["whole rounds", "a dropped tail"])
def test_state_with_another_seed_is_refused(total):
    with pytest.raises(ms.StateMismatchError, match="seed: 1 was saved, but it is 2"):
        Random(total, 0, 2, 0, 2, seed=2).load_state_dict(Random(total, 8, 2, 0, 2, seed=1).state_dict())


def test_more_ranks_read_the_other_half_once():
    before = [Random(16, 0, 2, rank, 2) for rank in range(2)]
    seen = flat(batch for sampler in before for batch in take(sampler, 2))
    from_state = [Random(16, 0, 2, rank, 4) for rank in range(4)]
    for sampler in from_state:
        sampler.load_state_dict(before[0].state_dict())
    for group in (from_state, [Random(16, 8, 2, rank, 4, original_data_parallel_size=2) for rank in range(4)]):
        assert sorted(seen + flat(map(flat, group))) == list(range(16))


@pytest.mark.parametrize(
    "build",
    [
        lambda: RandomBatch(16, 2, 2, 4, 0, 1, True),
        lambda: bridge.MegatronPretrainingBatchSampler(16, 2, 2, 4, 0, 1, seed=0),
    ],
)
def test_a_batch_samplers_step_straddles_two_epochs(build):
    sampler = build()
    assert flat(sampler) + flat(sampler) == ms.RandpermOrder(16).take(range(2, 30)).tolist()


def test_update_global_batch_size_ends_the_pass_and_keeps_the_order():
    sampler, expected = RandomBatch(22, 0, 2, 4, 0, 1, True), flat(take(RandomBatch(22, 0, 2, 4, 0, 1, True), 12))
    walk = iter(sampler)
    seen = next(walk)
    with pytest.raises(ms.SamplerConfigError, match="4 and 6"):
        sampler.update_global_batch_size(5)
    seen += next(walk)
    sampler.update_global_batch_size(8)
    assert (list(walk), sampler.global_batch_size) == ([], 8)
    assert seen + flat(take(sampler, 5)) == expected


def test_assigning_the_size_before_the_first_batch_keeps_the_order_too():
    assigned, updated = RandomBatch(22, 24, 2, 4, 0, 1, True), RandomBatch(22, 24, 2, 4, 0, 1, True)
    assigned.global_batch_size = 8
    updated.update_global_batch_size(8)
    assert list(assigned) == list(updated)


def test_a_batch_sampler_resumed_in_a_later_epoch_goes_on_where_it_was():
    assert next(iter(Batch(10, 12, 2, 4, 0, 1, True))) == take(Batch(10, 0, 2, 4, 0, 1, True), 4)[3] == [4, 5, 6, 7]


def test_the_original_size_of_a_ramp_up_is_its_last_or_else_a_schedule():
    def build(**original):
        return Sequential(50, 28, 2, 0, 2, True, 16, [4, 4, 24], skip_steps=[2], **original)

    assert take(build(original_global_batch_size=16), 30) == take(build(original_data_parallel_size=2), 30)
    assert build(original_global_batch_size="0:4").state_dict()["steps"] == [[0, 4], [28, 16]]
    with pytest.raises(ms.SamplerConfigError, match="original_global_batch_size=4 is unclear"):
        build(original_global_batch_size=4)


def test_builders_that_count_rounds_refuse_skip_steps():
    args = SimpleNamespace(micro_batch_size=2, global_batch_size=8, dataloader_type="single")
    skip = {"skip_steps": [2]}
    for build in (
        lambda: megatron_lm.build_pretraining_data_loader(range(24), 0, args=args, **skip),
        lambda: bridge.build_pretraining_data_loader(range(24), 0, "cyclic", 2, 0, True, global_batch_size=8, **skip),
        lambda: nemo2.add_megatron_sampler(DataLoader(range(24)), 2, 8, dataloader_type="cyclic", **skip),
    ):
        with pytest.raises(ms.SamplerConfigError, match="skip_samples"):
            build()
    told = megatron_lm.build_pretraining_data_loader(range(24), 0, args=args, global_batch_size=8, **skip)
    assert flat(told.batch_sampler) == [*range(8), *range(16, 24)]


def test_padding_follows_a_new_global_batch_size():
    sampler = Batch(10, 0, 2, 8, 0, 1, False, True)
    next(iter(sampler))
    sampler.global_batch_size = 4
    assert list(sampler) == [[8, 9, -1, -1]]
    assert list(sampler) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, -1, -1]]


def test_hybrid_cp_refuses_a_size_that_does_not_divide():
    with pytest.raises(ms.SamplerConfigError, match="global_batch_size=10"):
        megatron_lm.HybridCPMegatronPretrainingSampler(40, 0, 2, 10, 0, 2)


def test_unsharded_ranks_get_equal_counts():
    group = [megatron_lm.MegatronPretrainingRandomSampler(None, 10, 0, 2, rank, 3, False) for rank in range(3)]
    assert [(len(list(sampler)), sampler.consumed_samples) for sampler in group] == [(1, 6)] * 3


def test_a_short_last_batch_counts_as_its_length():
    sampler = RandomBatch(10, 0, 1, 4, 0, 1, False)
    assert ([len(batch) for batch in sampler], sampler.consumed_samples) == ([4, 4, 2], 10)


def test_bridges_process_seed_gives_way_to_the_saved_one_with_strict_false_too():
    first = bridge.MegatronPretrainingBatchSampler(20, 8, 2, 4, 0, 1, seed=torch.initial_seed() ^ 1)
    with pytest.warns(UserWarning, match="Pass a seed"):
        second = bridge.MegatronPretrainingBatchSampler(20, 0, 2, 4, 0, 1)
    second.load_state_dict(first.state_dict(), strict=False)
    assert list(second) == list(first)


def test_bridges_process_seed_warns_and_gives_way_to_the_saved_one():
    def build(process_seed, total=20):
        with torch.random.fork_rng(), pytest.warns(UserWarning, match="seed=None"):
            torch.manual_seed(process_seed)
            return bridge.MegatronPretrainingBatchSampler(total, 0, 2, 4, 0, 1)

    first, second = build(1), build(2)
    take(first, 2)
    with pytest.raises(ms.StateMismatchError):
        second.load_state_dict(build(1, total=24).state_dict())
    assert second.seed == 2
    second.load_state_dict(first.state_dict())
    assert (second.seed, take(second, 9)) == (1, take(first, 9))
    with pytest.raises(ms.StateMismatchError, match="seed: 1 was saved, but it is 2"):
        bridge.MegatronPretrainingBatchSampler(20, 0, 2, 4, 0, 1, seed=2).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "build",
    [
        lambda: Random(3, 0, 2, 0, 2),
        lambda: Sequential(3, 0, 2, 0, 2),
        lambda: Sequential(7, 0, 2, 0, 2, global_batch_size=8),
        lambda: RandomBatch(7, 0, 2, 8, 0, 2, True),
        lambda: bridge.MegatronPretrainingBatchSampler(7, 0, 2, 8, 0, 2, seed=0),
    ],
)
def test_a_dataset_smaller_than_a_batch_is_an_error_that_points_to_shuffled(build):
    with pytest.raises(ms.SamplerConfigError, match=r"(?s)total_samples=[37].*shuffled"):
        build()


def test_an_empty_last_batch_warns_on_every_rank_and_the_loader_refuses_it():
    for rank, last in enumerate([[4], []]):
        with pytest.warns(UserWarning, match="padding"):
            sampler = Sequential(5, 0, 2, rank, 2, drop_last=False)
        with pytest.raises(ms.SamplerConfigError, match="padding"):
            ms.ResumableLoader(range(5), sampler)
        assert list(sampler)[-1] == last


def test_a_ramp_up_that_does_not_divide_falls_back_to_rounds_with_a_warning():
    with pytest.warns(UserWarning, match="Each round counts as a step"):
        assert len(Sequential(30, 0, 3, 0, 1, global_batch_size=8, rampup_batch_size=[4, 2, 10])) == 10


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_see_each_epoch(context):
    def epochs(**options):
        dataset = ms.RandomSeedDataset(Noise())
        sampler = ms.MegatronVisionPretrainingRandomSampler(dataset, 4, 0, 2, 0, 1, True)
        loader = DataLoader(dataset, batch_sampler=sampler, **options)
        return [sorted(torch.cat(list(loader)).tolist()) for _ in range(3)]

    result = epochs(num_workers=1, persistent_workers=True, multiprocessing_context=context)
    assert result == epochs()
    assert result[0] != result[1] != result[2] != result[0]


def test_random_seed_dataset_leaves_the_processs_generators_alone():
    def draws(between):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        between()
        return torch.rand(1).item(), np.random.rand(), random.random()

    assert draws(lambda: ms.RandomSeedDataset(Noise())[2]) == draws(lambda: None)


def test_a_bare_count_warns_once_on_rank_0_and_only_if_the_layout_matters(caplog):
    def warnings_from(build):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "megasamplers"):
            sampler = build()
            sampler.consumed_samples = sampler.consumed_samples
            take(sampler, 9)
        return sum("original_data_parallel_size" in record.message for record in caplog.records)

    assert warnings_from(lambda: Random(16, 8, 2, 0, 2)) == 1
    assert warnings_from(lambda: Sequential(10, 12, 2, 0, 2)) == 1
    assert warnings_from(lambda: Random(16, 8, 2, 1, 2)) == 0
    assert warnings_from(lambda: Random(16, 0, 2, 0, 2)) == 0
    assert warnings_from(lambda: Random(16, 8, 2, 0, 2, original_data_parallel_size=2)) == 0
    assert warnings_from(lambda: Sequential(16, 8, 2, 0, 2)) == 0


def test_taking_the_position_alone_warns_like_a_bare_count(caplog):
    Random(24, 0, 2, 0, 3).load_state_dict({"consumed_samples": 4}, strict=False)
    assert "original_data_parallel_size" in caplog.text


def test_overridden_hooks_decide_the_padding_and_the_slice():
    class Custom(Sequential):
        def _get_padding_indices(self, pad_samples_num):
            return [-100 - pad_samples_num] * pad_samples_num

        def get_start_end_idx(self):
            return 0, 4

    assert list(Custom(5, 0, 2, 1, 2, False, 8, None, True)) == [[0, 1, 2, 3], [4, -103, -103, -103]]


def test_a_subclass_of_the_base_may_assign_nvidias_attributes():
    class Custom(ms.BaseMegatronSampler):
        def __init__(self):
            super().__init__(10, 0, 2, 0, 2)
            self.last_batch_size, self.seed, self.micro_batch_times_data_parallel_size = 2, 5, 4

        def __iter__(self):
            self.epoch = 41
            for _ in range(2):
                self.consumed_samples += self.micro_batch_times_data_parallel_size
                yield [self.epoch, self.seed, self.consumed_samples]

    sampler = Custom()
    assert list(sampler) + list(sampler) == [[41, 5, count] for count in (4, 8, 12, 16)]
    assert sampler.state_dict()["consumed_samples"] == 16


def test_assigning_a_setting_takes_effect_as_it_does_with_nvidias():
    sampler = Random(16, 0, 2, 0, 1)
    list(sampler)
    sampler.seed = 7
    assert list(sampler) == list(Random(16, 16, 2, 0, 1, seed=7))
    sampler = Sequential(8, 0, 2, 0, 1)
    sampler.total_samples, sampler.data_parallel_size, sampler.data_parallel_rank = 12, 2, 1
    assert list(sampler) == [[2, 3], [6, 7], [10, 11]]


def test_nemos_class_hierarchy_is_kept():
    assert issubclass(ms.MegatronVisionPretrainingRandomSampler, Random)
    assert all(
        issubclass(cls, ms.BaseMegatronSampler) for cls in (Sequential, Random, ms.MegatronCorePretrainingSampler)
    )
    assert all(issubclass(cls, ms.BaseMegatronBatchSampler) for cls in (Batch, RandomBatch))
    assert issubclass(nemo2.MegatronPretrainingRandomSampler, nemo2.BaseMegatronSampler)


def test_a_mistyped_keyword_is_refused():
    with pytest.raises(TypeError, match="Did you mean original_data_parallel_size"):
        Random(16, 0, 2, 0, 1, orignal_data_parallel_size=2)


def test_the_original_sizes_hold_through_any_layouts_in_between():
    expected, seen = flat(take(Sequential(23, 0, 4, 0, 1), 60)), []
    for micro in [4, 6, 8, 3, 4, 5] * 3:
        seen += flat(take(Sequential(23, len(seen), micro, 0, 1, original_micro_batch_size=4), 1))
    assert seen == expected[: len(seen)]
