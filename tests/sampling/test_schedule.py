import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import megasamplers as ms
from megasamplers.sampling.steps import Steps

seeded = settings(derandomize=True, database=None, deadline=None)
Schedule = ms.BatchSchedule


@seeded
@given(st.dictionaries(st.integers(1, 90), st.integers(1, 12), max_size=5), st.sampled_from([None, 1, 7, 24]))
def test_steps_agree_with_a_walk_of_one_step_at_a_time(sizes, cut):
    schedule, ends = Schedule({0: 5, **sizes}.items()), [0]
    while ends[-1] < 200:
        end = ends[-1] + schedule.size_at(ends[-1])
        ends.append(min(end, (ends[-1] // cut + 1) * cut) if cut else end)
    steps = Steps(cut=cut).continued(0, schedule.thresholds)
    assert [steps.after(count) for count in range(len(ends))] == ends
    for position in range(200):
        assert steps.count(position) == sum(0 < end <= position for end in ends)
        assert steps.ceil(position) == min(end for end in ends if end >= position)
    assert all(steps.continued(end, schedule.thresholds).stages == steps.stages for end in ends)


def test_a_ramp_up_in_numbers():
    schedule = Schedule.rampup(4, 4, 12, 8)
    assert [schedule.consumed_after(steps) for steps in range(6)] == [0, 4, 8, 12, 20, 28]
    assert [schedule.steps_in(count) for count in (27, 28, 29)] == [4, 5, 5]
    assert Schedule.rampup(8, 4, 100, 8) == Schedule.rampup(4, 4, 0, 8) == Schedule.constant(8)


@pytest.mark.parametrize(
    "text", ["0:768 250B:1536", " 250b:1536,0:768, ", "0 : 768\r\n0.25T: 1.536k", "0:768 2.5e11:1_536"]
)
def test_a_schedule_reads_as_people_type_it(text):
    assert Schedule.parse(text, seq_length="4096") == Schedule([(0, 768), (61_035_156, 1536)])


def test_a_long_run_is_not_walked_step_by_step():
    assert Schedule.parse("0:1 1T:2").steps_in(3 * 10**12) == 2 * 10**12


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Schedule.parse("5:8"), "first threshold"),
        (lambda: Schedule.parse("0:8 0:4"), "two sizes"),
        (lambda: Schedule.parse("0:8 12"), "'12' must be THRESHOLD:SIZE"),
        (lambda: Schedule.parse("0:8 1X:4"), "'1X' is not a number"),
        (lambda: Schedule.parse("0:2.5"), "whole number"),
        (lambda: Schedule.parse("0:8 1e999999999:4"), "out of range"),
        (lambda: Schedule.parse("0:0"), "global_batch_size=0"),
        (lambda: Schedule.parse(""), "must be text like"),
        (lambda: Schedule.constant(2**24 + 1), r"2\^24"),
        (lambda: Schedule.rampup(4, 3, 10, 8), "never lands"),
        (lambda: Schedule.rampup(16, 4, 10, 8), "never lands"),
        (lambda: Schedule.rampup(1, 1, 10**12, 2**24), "increments"),
    ],
)
def test_bad_schedules_are_named(build, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        build()


@settings(seeded, max_examples=400)
@given(st.text("0123456789:, .-_eEkKMBT\n", max_size=20) | st.text(max_size=10))
def test_any_text_gives_a_schedule_or_a_clear_error(text):
    with contextlib.suppress(ms.SamplerConfigError):
        schedule = Schedule.parse(f"0:4 {text}")
        assert schedule.steps_in(schedule.consumed_after(50)) == 50
