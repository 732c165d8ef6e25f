"""Every drop-in beside the released class of the same name."""

import inspect
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import megasamplers as ms
from megasamplers.compat import bridge, megatron_lm, nemo2
from tests.support import peers
from tests.support.datasets import Noise
from tests.support.samplers import take

pytestmark = pytest.mark.filterwarnings("ignore:With drop_last=False", "ignore:.*pin_memory")
seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)

SAMPLERS = [
    *((ms, peers.nemo, name) for name in ms.__all__ if "Megatron" in name and "Vision" not in name),
    (ms, peers.nemo_vision, "MegatronVisionPretrainingRandomSampler"),
    *((nemo2, peers.nemo2, name) for name in nemo2.__all__ if "Sampler" in name),
    *((megatron_lm, peers.megatron_lm, name) for name in megatron_lm.__all__ if "Sampler" in name),
    *((bridge, peers.bridge, name) for name in bridge.__all__ if "Sampler" in name),
]
OTHERS = [
    (ms, peers.nemo_vit_dataset, "RandomSeedDataset"),
    (megatron_lm, peers.megatron_lm, "RandomSeedDataset"),
    (bridge, peers.bridge, "RandomSeedDataset"),
    (nemo2, peers.nemo2, "add_megatron_sampler"),
    (megatron_lm, peers.megatron_lm, "build_pretraining_data_loader"),
    (bridge, peers.bridge, "build_pretraining_data_loader"),
]


def each(entries):
    ids = [f"{oracle.__name__}.{name}" for _, oracle, name in entries]
    return pytest.mark.parametrize(("module", "oracle", "name"), entries, ids=ids)


@each(SAMPLERS + OTHERS)
def test_arguments_have_nvidias_names_order_and_defaults(module, oracle, name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(module, name)) == positional(getattr(oracle(), name))


@st.composite
def arguments(draw):
    micro, size, rounds = draw(st.integers(1, 4)), draw(st.sampled_from([1, 1, 2, 3, 8, 73])), draw(st.integers(1, 3))
    if draw(st.integers(0, 5)) == 0:
        micro = size = 1  # The only layout on which the random samplers take drop_last=False.
    step = micro * size * rounds
    return {
        "dataset": None,
        "total_samples": draw(st.integers(1, 6 * step + 57)),
        "consumed_samples": draw(st.integers(0, 20)) * step,
        "micro_batch_size": micro,
        "global_batch_size": draw(st.sampled_from([step, step, None])),
        "data_parallel_rank": draw(st.integers(0, size - 1)),
        "data_parallel_size": size,
        "drop_last": draw(st.booleans()),
        "pad_samples_to_global_batch_size": draw(st.sampled_from([False, False, True])),
        "data_sharding": draw(st.booleans()),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.sampled_from([0, 1234, -5, 2**32 - 2, 2**40 + 3])),
    }


def accepted_by(cls, values):
    return {name: values[name] for name in inspect.signature(cls).parameters if name in values}


def build_both(ours, theirs, values):
    """Both samplers, or None where NVIDIA's refuses the arguments, in which case ours must too."""
    try:
        released = theirs(**values)
    except (RuntimeError, AssertionError, TypeError):
        with pytest.raises(ms.SamplerConfigError):
            ours(**values)
        return None
    return ours(**values), released


def same_attributes(ours, theirs):
    public = {name: value for name, value in vars(theirs).items() if name not in ("epoch", "consumed_samples")}
    assert {name: getattr(ours, name) for name in public} == public
    for hook in ("get_start_end_idx", "get_start_end_idx_global_batch"):
        if hasattr(theirs, hook):
            assert getattr(ours, hook)() == getattr(theirs, hook)()


def is_sequential(oracle, name):
    return "Random" not in name and "Base" not in name and (oracle is not peers.bridge or "Batch" not in name)


@each([entry for entry in SAMPLERS if is_sequential(*entry[1:]) and "Validation" not in entry[2]])
@seeded
@given(values=arguments(), start=st.integers(0, 1000))
def test_sequential_samplers_yield_nvidias_batches_from_any_count(module, oracle, name, values, start):
    ours, theirs = getattr(module, name), getattr(oracle(), name)
    values = accepted_by(theirs, values | {"consumed_samples": start % values["total_samples"]})
    round_ = values["micro_batch_size"] * values["data_parallel_size"]
    step = values.get("global_batch_size") or round_
    if values["drop_last"] and values["total_samples"] - values["consumed_samples"] < step:
        return  # NVIDIA's yields no whole step. The differences have tests of their own.
    if both := build_both(ours, theirs, values):
        same_attributes(*both)
        for released in (both[1], *(theirs(**values | {"consumed_samples": 0}) for _ in range(2))):
            expected = list(released)
            if values["drop_last"] and "Batch" not in name and "Hybrid" not in name:
                expected = expected[: len(expected) - len(expected) % (step // round_)]
            assert list(both[0]) == expected


@each([entry for entry in SAMPLERS if not is_sequential(*entry[1:]) and "Base" not in entry[2]])
@seeded
@given(values=arguments())
def test_shuffling_samplers_yield_nvidias_batches_over_several_epochs(module, oracle, name, values):
    ours, theirs = getattr(module, name), getattr(oracle(), name)
    values = accepted_by(theirs, values)
    round_ = values["micro_batch_size"] * values["data_parallel_size"]
    step, total = values.get("global_batch_size") or round_, values["total_samples"]
    ragged = not values.get("drop_last", True)
    if total < (step if "Batch" in name else round_):
        return
    if ragged:  # Counts then differ in what they say about a short batch, and only whole epochs can be compared.
        values["consumed_samples"] = 0
    if both := build_both(ours, theirs, values):
        same_attributes(*both)
        mine, released = both
        expected = []
        for _ in range(3):
            if oracle in (peers.megatron_lm, peers.bridge) and "Random" in name:
                epoch = total - total % round_  # Without sharding, low ranks would get one batch more.
                walk = iter(released)
                expected += [next(walk) for _ in range((epoch - released.consumed_samples % epoch) // round_)]
            else:
                expected += list(released)
        assert take(mine, len(expected)) == expected
        if not ragged:
            assert mine.consumed_samples == released.consumed_samples
        if step == round_ and hasattr(released, "epoch"):
            assert mine.epoch == released.epoch


@pytest.mark.parametrize("total", [1, 2, 3, 42, 57])
@pytest.mark.parametrize("size", [1, 2, 5, 73])
def test_full_validation_keeps_nvidias_unequal_counts(total, size):
    for rank in range(size):
        ours = megatron_lm.MegatronFullValidationSampler(total, rank, size)
        theirs = peers.megatron_lm().MegatronFullValidationSampler(total, rank, size)
        same_attributes(ours, theirs)
        assert (len(ours), list(ours), list(ours)) == (len(theirs), list(theirs), list(theirs))


def test_nemo2s_sequential_len_stays_a_whole_epoch():
    values = (103, 48, 2, 1, 2, True, 8)
    assert (
        len(nemo2.MegatronPretrainingSampler(*values)) == len(peers.nemo2().MegatronPretrainingSampler(*values)) == 24
    )


@pytest.mark.parametrize("ramp", [[4, 4, 20], [2, 2, 30]])
def test_a_ramp_up_changes_no_micro_batch(ramp):
    values = (200, 0, 2, 1, 2, True, 16, ramp)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rampup_batch_size leads")
        ours = list(ms.MegatronPretrainingSampler(*values))
    assert len(ours) > 45
    assert ours == list(peers.nemo().MegatronPretrainingSampler(*values))[: len(ours)]


@pytest.mark.parametrize("name", ["MegatronPretrainingRandomSampler", "MegatronPretrainingRandomBatchSampler"])
@pytest.mark.parametrize(("micro", "size"), [(1, 3), (3, 4), (2, 1)])
@pytest.mark.parametrize("done", [1, 8, 13])
def test_a_count_written_by_nvidias_code_resumes_elsewhere_with_the_same_global_batches(name, micro, size, done):
    def global_batches(module, micro, size, count, steps, **originals):
        sizes = {"micro_batch_size": micro, "global_batch_size": 12, "data_parallel_size": size}
        per_step, result = 1 if "Batch" in name else 12 // (micro * size), [[] for _ in range(steps)]
        for rank in range(size):
            sampler = getattr(module, name)(103, count, data_parallel_rank=rank, drop_last=True, **sizes, **originals)
            for number, batch in enumerate(take(sampler, steps * per_step)):
                result[number // per_step] += batch
        return [sorted(step) for step in result]

    originals = {"original_data_parallel_size": 2, "original_micro_batch_size": 2}
    expected = global_batches(peers.nemo(), 2, 2, 0, done + 10)[done:]
    assert global_batches(ms, micro, size, 12 * done, 10, **originals) == expected


@each(OTHERS[:3])
def test_random_seed_datasets_give_nvidias_augmentations(module, oracle, name):
    ours, theirs = module.RandomSeedDataset(Noise(), 11), oracle().RandomSeedDataset(Noise(), 11)
    for epoch in (0, 1, 5):
        ours.set_epoch(epoch)
        theirs.set_epoch(epoch)
        assert [ours[i].tolist() for i in range(5)] == [theirs[i].tolist() for i in range(5)]


def rows(loader, passes=1):
    return [torch.as_tensor(batch).tolist() for _ in range(passes) for batch in loader]


@pytest.mark.parametrize("kind", ["single", "cyclic", "batch"])
@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("sharding", [True, False])
def test_bridges_builder_loads_the_same_batches(kind, drop_last, sharding):
    options = {
        "data_parallel_rank": 1,
        "data_parallel_size": 2,
        "global_batch_size": 8,
        "seed": 3,
        "drop_last": drop_last,
    }
    builders = (bridge.build_pretraining_data_loader, peers.bridge().build_pretraining_data_loader)
    ours, theirs = (build(list(range(45)), 8, kind, 2, 0, sharding, collate_fn=list, **options) for build in builders)
    assert rows(ours) == rows(theirs)


@pytest.mark.parametrize("kind", ["single", "cyclic", "batch"])
@pytest.mark.parametrize("mode", ["train", "validation"])
def test_add_megatron_sampler_loads_the_same_batches(kind, mode, monkeypatch):
    monkeypatch.setitem(sys.modules, "nemo.collections.common.data.data_samplers", peers.nemo())
    options = {"consumed_samples": 8, "dataloader_type": kind, "dataloader_mode": mode, "rank": 1, "world_size": 2}
    builders = (nemo2.add_megatron_sampler, peers.nemo2().add_megatron_sampler)
    ours, theirs = (build(DataLoader(list(range(42))), 2, 8, **options) for build in builders)
    assert rows(ours) == rows(theirs)
    assert isinstance(ours, ms.ResumableLoader) == (mode == "train")


def test_add_megatron_sampler_records_the_indices_for_predictions():
    loader = nemo2.add_megatron_sampler(DataLoader(range(5)), 2, 2, drop_last=False, dataloader_mode="predict")
    assert rows(loader) == loader.batch_sampler.seen_batch_indices == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("kind", ["single", "cyclic"])
@pytest.mark.parametrize("split", ["train", "valid"])
@pytest.mark.parametrize(("hybrid", "full"), [(False, False), (True, False), (False, True)])
def test_megatron_lms_builder_loads_the_same_batches(kind, split, hybrid, full, monkeypatch):
    released = peers.megatron_lm()
    splits = SimpleNamespace(**{name: SimpleNamespace(name=name) for name in ("train", "valid", "test")})
    dataset = type("Dataset", (list,), {"split": getattr(splits, split)})(range(45))
    args = SimpleNamespace(dataloader_type=kind, micro_batch_size=2, global_batch_size=8, num_workers=0)
    vars(args).update(eval_micro_batch_size=1, eval_global_batch_size=4, data_sharding=True)
    vars(args).update(hybrid_context_parallel=hybrid, full_validation=full)
    ranks = SimpleNamespace(get_data_parallel_rank=lambda: 1, get_data_parallel_world_size=lambda: 2)
    for name, value in {"get_args": lambda: args, "Split": splits, "mpu": ranks}.items():
        monkeypatch.setattr(released, name, value)
    expected = rows(released.build_pretraining_data_loader(dataset, 8))
    build = megatron_lm.build_pretraining_data_loader
    assert rows(build(dataset, 8, args=args, data_parallel_rank=1, data_parallel_size=2)) == expected


def test_the_builders_pass_none_and_external_loaders_through():
    marker = object()
    assert megatron_lm.build_pretraining_data_loader(None, 0) is None
    assert megatron_lm.build_pretraining_data_loader(marker, 0, dataloader_type="external") is marker
    assert bridge.build_pretraining_data_loader(None, 0, "single", 1, 0, True) is None
    assert bridge.build_pretraining_data_loader(marker, 0, "external", 1, 0, True) is marker


def test_megatron_lms_builder_works_from_keywords_alone_with_workers():
    loader = megatron_lm.build_pretraining_data_loader(range(9), 4, micro_batch_size=2, num_workers=1)
    assert rows(loader, passes=2) == [[4, 5], [6, 7], [0, 1], [2, 3], [4, 5], [6, 7]]


def with_released_loop(ours, theirs):
    """A user's subclass that has copied NVIDIA's loop."""
    return type("Custom", (ours,), {"__iter__": theirs.__iter__})


@each([entry for entry in SAMPLERS if "Base" not in entry[2]])
def test_a_subclass_with_nvidias_own_loop_finds_every_attribute_that_it_needs(module, oracle, name):
    theirs = getattr(oracle(), name)
    values = {"dataset": None, "total_samples": 43, "consumed_samples": 8, "micro_batch_size": 2, "seed": 3}
    values |= {"global_batch_size": 8, "data_parallel_rank": 1, "data_parallel_size": 2, "drop_last": True}
    values = accepted_by(theirs, values | {"data_sharding": True})
    custom = with_released_loop(getattr(module, name), theirs)
    if hasattr(theirs, "_active_total_samples"):
        custom._active_total_samples = theirs._active_total_samples
    ours, released = custom(**values), theirs(**values)
    for _ in range(3):
        assert list(ours) == list(released)
        assert ours.consumed_samples == getattr(released, "consumed_samples", 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_with_its_own_loop_resumes_under_the_loader(workers):
    class Reversed(
        with_released_loop(ms.MegatronPretrainingRandomSampler, peers.nemo().MegatronPretrainingRandomSampler)
    ):
        def __iter__(self):
            return (batch[::-1] for batch in super().__iter__())

    def loader():
        sampler = Reversed(22, 0, 2, 0, 1, global_batch_size=4)
        return ms.ResumableLoader(range(22), sampler, collate_fn=list, num_workers=workers)

    expected = [batch[::-1] for batch in take(peers.nemo().MegatronPretrainingRandomSampler(22, 0, 2, 0, 1), 30)]
    first, second = loader(), loader()
    assert take(first, 15) == expected[:15]
    second.load_state_dict(first.state_dict())
    assert take(second, 16) == expected[14:]
