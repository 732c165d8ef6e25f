import enum
import importlib
import itertools
import sys

import pytest
import torch

import megasamplers as ms
from megasamplers import BatchSchedule
from tests.support import peers

pytestmark = pytest.mark.filterwarnings("ignore:::megatron")

MODULE = "megatron.core.num_microbatches_calculator"
RAMP = BatchSchedule.rampup(4, 4, 24, 12)


@pytest.fixture
def external_iterator():
    return importlib.import_module("megasamplers.integrations.megatron").external_iterator


@pytest.fixture(params=["ramp-up", "step schedule"])
def live(request, monkeypatch, external_iterator):
    """Megatron's module, of either release, with a calculator that has the sizes of RAMP."""
    old = request.param == "ramp-up"
    module = importlib.import_module(MODULE) if old else peers.megatron_calculator()
    monkeypatch.setitem(sys.modules, MODULE, module)
    sizes = {"rampup_batch_size": [4, 4, 24]} if old else {"step_batch_size_schedule": "0:4 12:8 24:12"}
    module.init_num_microbatches_calculator(
        rank=1, global_batch_size=12, micro_batch_size=2, data_parallel_size=1, **sizes
    )
    yield module
    module.unset_num_microbatches_calculator()


def loader_of(name="sequential", dataset=range(200), **settings):
    return ms.build_dataloader(dataset, {"name": name, "micro_batch_size": 2, "global_batch_size": RAMP, **settings})


def check_every_step(schedule, calculator, until):
    consumed = steps = 0
    while consumed <= until:
        calculator.update(consumed, consistency_check=True)
        assert schedule.size_at(consumed) == calculator.get_current_global_batch_size(), (schedule, consumed)
        assert (schedule.consumed_after(steps), schedule.steps_in(consumed)) == (consumed, steps)
        consumed, steps = consumed + calculator.get(), steps + 1


def test_a_ramp_up_agrees_with_megatrons_calculator_at_every_step():
    calculator = importlib.import_module(MODULE).RampupBatchsizeNumMicroBatchesCalculator
    grid = itertools.product([1, 2, 5], [1, 3, 4], [1, 7, 10, 33, 100, 999], [1, 2, 3, 7, 11, 49])
    for start, increment, samples, rises in [*grid, (32, 32, 5_859_375, 47)]:
        final = start + increment * rises
        theirs = calculator(final, 1, 1, False, 1, start, increment, samples)
        check_every_step(BatchSchedule.rampup(start, increment, samples, final), theirs, samples + 3 * final)


@pytest.mark.parametrize(
    ("text", "seq_length", "until"),
    [
        ("0:4", None, 20),
        ("0:3 1:5 2:7 50:2", None, 99),
        ("1k:16,0:4, 2.5K:8", None, 3000),
        ("0:1K 4.1M:2k", None, 5 * 10**6),
        ("0:768 250B:1536 0.5t:3072", 2**16, 8 * 10**6),
    ],
)
def test_a_step_schedule_agrees_with_megatrons_calculator_at_every_step(text, seq_length, until):
    theirs = peers.megatron_calculator().StepBatchsizeNumMicroBatchesCalculator(
        micro_batch_size=1,
        data_parallel_size=1,
        decrease_batch_size_if_needed=False,
        rank=1,
        schedule=text,
        seq_length=seq_length,
    )
    check_every_step(BatchSchedule.parse(text, seq_length), theirs, until)


@pytest.mark.parametrize("start", [0, 20])
@pytest.mark.parametrize("timing", ["before the fetch", "after the fetch", "after the step"])
def test_no_sound_timing_of_the_updates_trips_the_check(live, timing, start):
    steps, consumed = loader_of(consumed_samples=start).global_batches(), start
    if timing == "after the step":
        live.update_num_microbatches(start)
    for _ in range(7):
        if timing == "before the fetch":
            live.update_num_microbatches(consumed)
        step = next(steps)
        if timing == "after the fetch":
            live.update_num_microbatches(consumed)
        assert step.num_microbatches == live.get_num_microbatches()
        consumed = step.consumed_samples
        if timing == "after the step":
            live.update_num_microbatches(consumed)


def test_a_seek_doesnt_trip_the_check_and_the_check_doesnt_move_the_calculator(live):
    loader = loader_of()
    steps = loader.global_batches()
    next(steps)
    loader.consumed_samples = 40
    assert (next(steps).num_microbatches, live.get_num_microbatches()) == (6, 2)


@pytest.mark.parametrize("settings", [{}, {"name": "batch"}, {"global_batch_size": None}])
def test_the_external_iterator_serves_megatrons_training_loop(live, external_iterator, settings):
    iterator, consumed = external_iterator(loader_of(**settings)), 0
    for _ in range(8):
        live.update_num_microbatches(consumed)
        step = torch.cat([next(iterator) for _ in range(live.get_num_microbatches())])
        start, consumed = consumed, consumed + live.get_current_global_batch_size()
        assert step.tolist() == list(range(start, consumed))
        assert iterator.save_state()["consumed_samples"] == consumed


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("settings", "count", "message"),
    [
        ({"global_batch_size": 12}, 0, "global_batch_size=4, but the loader has 12"),
        ({"global_batch_size": 4}, 12, "global_batch_size=8, but the loader has 4"),
        ({"micro_batch_size": 1}, 0, "micro_batch_size=2, but the loader has 1"),
        ({"data_parallel_rank": 0, "data_parallel_size": 2}, 0, "data_parallel_size=1, but the loader has 2"),
    ],
)
def test_a_calculator_that_disagrees_is_an_error_before_the_step_is_read(
    live, external_iterator, external, settings, count, message
):
    loader = loader_of(**settings)
    with pytest.raises(ms.SamplerConfigError, match=f"consumed_samples={count}, .* has {message}"):
        for _ in itertools.islice(external_iterator(loader) if external else loader.global_batches(), 20):
            live.update_num_microbatches(loader.consumed_samples)
    assert loader.consumed_samples == count


def test_a_calculator_that_is_never_updated_is_an_error(live, external_iterator):
    for iterator, count in ((loader_of().global_batches(), 20), (external_iterator(loader_of()), 12)):
        with pytest.raises(ms.SamplerConfigError, match=f"says 2 micro-batches, .* consumed_samples={count},"):
            list(itertools.islice(iterator, 20))


def test_an_external_iterator_that_would_lose_step_with_megatron_is_refused(live, external_iterator):
    with pytest.raises(ms.SamplerConfigError, match="ends in a short step"):
        next(external_iterator(loader_of(drop_last=False)))
    live.update_num_microbatches(40)
    with pytest.raises(ms.SamplerConfigError, match="resume the loader from the same checkpoint"):
        next(external_iterator(loader_of()))


def test_evaluation_may_have_sizes_of_its_own(live, external_iterator):
    class Validation(list):
        index_split = enum.Enum("Split", "train valid").valid

    sizes = {"micro_batch_size": 3, "global_batch_size": 6}
    opted_out = loader_of(**sizes)
    opted_out.check_calculator = False
    for loader, gradients in (
        (loader_of("evaluation", **sizes), True),
        (loader_of(dataset=Validation(range(20)), **sizes), True),
        (loader_of(**sizes), False),
        (opted_out, True),
    ):
        with torch.set_grad_enabled(gradients):
            assert next(loader.global_batches()).num_microbatches == 2
            assert len(next(external_iterator(loader))) == 3
