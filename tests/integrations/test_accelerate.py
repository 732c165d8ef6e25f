"""An Accelerator is global to its process, so each test makes its own in forked ranks."""

import importlib
import itertools
import os
import sys

import pytest
import torch

import megasamplers as ms
from tests.support.processes import run_ranks


@pytest.fixture(scope="module")
def on_ranks():
    from accelerate import Accelerator

    from megasamplers.integrations.accelerate import prepare

    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch. Pay once, before the forks.

    def run(size, function, **options):
        def main(rank):
            if size > 1:
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
                os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
            accelerator = Accelerator(cpu=True, **options)
            assert accelerator.num_processes == size
            return function(accelerator, lambda loader: prepare(accelerator, loader))

        return run_ranks(size, main, process_group=size > 1)

    return run


def loader_of(name="shuffled", samples=30, **settings):
    return ms.build_dataloader(range(samples), {"name": name, "micro_batch_size": 2, **settings})


def as_lists(batches):
    return [batch.tolist() for batch in batches]


def test_batches_are_not_split_a_second_time(on_ranks):
    def main(accelerator, prepare):
        loader = loader_of("sequential", 8)
        prepared = prepare(loader)
        assert accelerator.prepare(prepared) is prepared and accelerator.prepare(loader) is loader
        return len(prepared), as_lists(prepared), prepared.consumed_samples, loader.consumed_samples

    assert on_ranks(2, main) == [(2, [[0, 1], [4, 5]], 8, 8), (2, [[2, 3], [6, 7]], 8, 8)]


def test_accelerates_own_prepare_is_refused_where_it_would_split_again(on_ranks):
    def main(accelerator, _):
        with pytest.raises(ms.SamplerConfigError, match="integrations.accelerate.prepare"):
            accelerator.prepare(loader_of())

    on_ranks(2, main)


@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"even_batches": False},
        {"split_batches": True},
        {"dispatch_batches": True},
        {"use_stateful_dataloader": True},
    ],
    ids=str,
)
def test_a_plain_loader_is_split_once_or_refused(on_ranks, mode):
    from accelerate import DataLoaderConfiguration
    from torchdata.stateful_dataloader import StatefulDataLoader

    def main(accelerator, _):
        for kind in (torch.utils.data.DataLoader, StatefulDataLoader):
            with pytest.raises(ms.SamplerConfigError, match="a second time"):
                accelerator.prepare(kind(range(96), batch_sampler=loader_of(samples=96).batch_sampler))
        whole = loader_of(samples=96, data_parallel_rank=0, data_parallel_size=1).batch_sampler
        if "split_batches" in mode:  # Accelerate needs this to cut a batch.
            whole.batch_size = 2
        return torch.cat(list(accelerator.prepare(torch.utils.data.DataLoader(range(96), batch_sampler=whole))))

    seen = on_ranks(2, main, dataloader_config=DataLoaderConfiguration(**mode))
    assert sorted(torch.cat(seen).tolist()) == [*range(96)]


def test_accelerates_own_functions_are_refused_on_one_process_where_they_would_be_wrong(on_ranks):
    def main(accelerator, prepare):
        with pytest.raises(ms.SamplerConfigError, match="Remove that call"):
            accelerator.skip_first_batches(prepare(loader_of()), 2)
        with pytest.raises(ms.SamplerConfigError, match="padding for samples"):
            accelerator.prepare(loader_of("evaluation", 5))
        assert as_lists(accelerator.prepare(loader_of("evaluation", 4))) == [[0, 1], [2, 3]]
        loader = loader_of()
        batches = iter(accelerator.prepare(loader))
        next(batches)
        with pytest.raises(ms.SamplerConfigError, match="ahead of training"):
            loader.state_dict()
        assert len(list(batches)) == 14 and loader.state_dict()["consumed_samples"] == 30

    on_ranks(1, main)


def train(folder, resume_from=None, workers=0, **settings):
    """Seven steps of 8 samples. It saves after each batch, and returns each step's samples and the last weights."""

    def main(accelerator, prepare):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1, dtype=torch.float64)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
        loader = prepare(
            prepare(loader_of(**settings or {"name": "random", "global_batch_size": 8}, num_workers=workers))
        )
        validation = prepare(loader_of("evaluation", 3))
        if resume_from:
            accelerator.load_state(folder / resume_from)
        steps, samples = {}, []
        while loader.consumed_samples < 56:
            for batch in loader:
                with accelerator.accumulate(model):
                    inputs = batch.double()[:, None] / 30
                    accelerator.backward((model(inputs) - inputs.sin()).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                samples += accelerator.gather_for_metrics(batch.tolist(), use_gather_object=True)
                if accelerator.sync_gradients:
                    steps[loader.consumed_samples], samples = sorted(samples), []
                    list(validation)
                if not resume_from:
                    accelerator.save_state(folder / str(loader.consumed_samples))
        return steps, [parameter.item() for parameter in model.parameters()]

    return main


@pytest.mark.parametrize(("before", "after", "workers"), [(1, 2, 0), (2, 1, 1)])
@pytest.mark.quick
def test_load_state_goes_on_with_the_same_steps_and_weights(on_ranks, tmp_path, before, after, workers):
    steps, weights = on_ranks(before, train(tmp_path, None, workers), gradient_accumulation_steps=4 // before)[0]
    assert list(steps) == list(range(8, 57, 8))
    for count in (8, 12, 24):  # After a step, in mid-accumulation, and at the end of a pass.
        resumed = on_ranks(after, train(tmp_path, str(count), workers), gradient_accumulation_steps=4 // after)[0]
        assert resumed[0] == {stop: samples for stop, samples in steps.items() if stop > count}
        assert resumed[1] == pytest.approx(weights, abs=1e-9)


def test_a_token_budget_accumulates_the_same_steps_on_other_ranks(on_ranks, tmp_path):
    budget = {"name": "token_budget", "micro_batch_size": None, "lengths": [2, 3, 6] * 10, "max_tokens": 6}
    plain = itertools.chain.from_iterable(itertools.repeat(loader_of(**budget)))
    budget["batches_per_step"] = 4
    steps, weights = on_ranks(1, train(tmp_path, **budget), gradient_accumulation_steps=4)[0]
    assert list(steps.values()) == [sorted(torch.cat([next(plain) for _ in range(4)]).tolist()) for _ in steps]
    count = list(steps)[1] + 1
    while not (tmp_path / str(count)).exists():  # The first batch of step 3.
        count += 1
    resumed = on_ranks(2, train(tmp_path, str(count), **budget), gradient_accumulation_steps=2)[0]
    assert resumed[0] == dict(list(steps.items())[2:])
    assert resumed[1] == pytest.approx(weights, abs=1e-9)


def test_gather_for_metrics_counts_each_sample_once(on_ranks):
    def main(accelerator, prepare):
        for samples in range(1, 10):
            loader = prepare(loader_of("evaluation", samples))
            next(iter(loader))
            assert not accelerator.gradient_state.in_dataloader
            assert torch.cat([accelerator.gather_for_metrics(batch) for batch in loader]).tolist() == [*range(samples)]
        config = {"name": "token_budget", "lengths": [2, 2, 3, 3, 5, 5], "max_tokens": 10, "evaluation": True}
        packed = prepare(ms.build_dataloader(range(6), config, collate_fn=list))
        assert sorted(index for batch in packed for index in accelerator.gather_for_metrics(batch)) == [*range(6)]
        for samples in (1, 8, 9, 11, 14):  # The padding fills whole batches, before the last as well.
            loader = prepare(loader_of("evaluation", samples, global_batch_size=8))
            gathered = [accelerator.gather_for_metrics([batch, -batch]) for batch in loader]
            assert torch.cat([-negated for _, negated in gathered]).tolist() == [*range(samples)]
        padded = {"global_batch_size": 8, "drop_last": False, "pad_samples_to_global_batch_size": True}
        strided = prepare(loader_of("batch", 11, **padded))
        assert sorted(n for batch in strided for n in accelerator.gather_for_metrics(batch.tolist())) == [*range(11)]
        losses = [accelerator.gather_for_metrics(batch.max()) for batch in prepare(loader_of("evaluation", 6))]
        assert torch.cat(losses).tolist() == [1, 3, 5]

    on_ranks(2, main)


def test_a_ramp_up_accumulates_by_global_batches(on_ranks):
    def main(accelerator, prepare):
        synced = []
        for step in itertools.islice(prepare(loader_of(global_batch_size="0:4 4:6")).global_batches(), 3):
            accelerator.gradient_accumulation_steps = step.num_microbatches
            for _ in step:
                with accelerator.accumulate():
                    synced.append(accelerator.sync_gradients)
        return synced

    assert on_ranks(1, main) == [[False, True, False, False, True, False, False, True]]


@pytest.mark.parametrize(("placement", "device"), [(True, "meta"), (False, "cpu")])
def test_batches_go_to_the_accelerators_device(on_ranks, placement, device):
    def main(accelerator, prepare):
        accelerator.state.device = torch.device("meta")
        loader = prepare(loader_of())
        return next(iter(loader)).device.type, next(next(loader.global_batches())).device.type

    assert on_ranks(1, main, device_placement=placement) == [(device, device)]


def test_set_ups_that_would_be_silently_wrong_are_refused(on_ranks):
    def main(_, prepare):
        with pytest.raises(ms.SamplerConfigError, match="must be a ResumableLoader"):
            prepare(torch.utils.data.DataLoader(range(4)))
        with pytest.raises(ms.SamplerConfigError, match="data_parallel_size=1, but .* 2 data-parallel ranks"):
            prepare(loader_of(data_parallel_rank=0, data_parallel_size=1))
        with pytest.raises(ms.SamplerConfigError, match="gradient_accumulation_steps=2, but .* has 3 micro-batches"):
            next(iter(prepare(loader_of(global_batch_size=12))))
        ramping = prepare(loader_of(global_batch_size="0:8 8:12"))
        with pytest.raises(ms.SamplerConfigError, match="consumed_samples=8 has 3 micro-batches"):
            list(ramping)
        assert ramping.consumed_samples == 8

    on_ranks(2, main, gradient_accumulation_steps=2)


def test_without_accelerate_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    monkeypatch.delitem(sys.modules, "megasamplers.integrations.accelerate", raising=False)
    with pytest.raises(ImportError, match=r"megasamplers\[accelerate\]"):
        importlib.import_module("megasamplers.integrations.accelerate")


def test_ranks_come_from_the_accelerators_mesh(on_ranks, monkeypatch):
    from accelerate import Accelerator, ParallelismConfig

    monkeypatch.setattr(Accelerator, "multi_device", True)  # It allows a mesh on GPUs only.

    def main(_, prepare):
        return [batch.tolist() for batch in prepare(loader_of("sequential", 8, global_batch_size=4))]

    config = ParallelismConfig(dp_shard_size=2, tp_size=2)
    assert on_ranks(4, main, parallelism_config=config) == [[[0, 1], [4, 5]]] * 2 + [[[2, 3], [6, 7]]] * 2


@pytest.mark.parametrize(("given", "expected"), [("auto", 2), (7, 7)])
def test_deepspeed_is_told_the_micro_batch_size(on_ranks, monkeypatch, given, expected):
    """With Accelerate's own plug-in. DeepSpeed itself is not installed."""
    from accelerate import DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    def main(_, prepare):
        key = "train_micro_batch_size_per_gpu"
        plugin = DeepSpeedPlugin(hf_ds_config={key: given, "zero_optimization": {"stage": 2}})
        monkeypatch.setattr(AcceleratorState, "deepspeed_plugin", plugin)
        return prepare(loader_of()).batch_size, plugin.get_value(key)

    assert on_ranks(1, main) == [(2, expected)]
