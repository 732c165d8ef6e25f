"""The trainer and the comparison, on forked ranks."""

import pytest
import torch

from megasamplers.rehearse.records import Step, append_step, read_steps
from megasamplers.rehearse.report import compare
from megasamplers.rehearse.trainer import save_atomically
from tests.support.rehearsal import rehearse_forked


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        ("sampler=shuffled sampler.seed=7 resume.micro_batch_size=8 data.synthetic=true", [32] * 7),
        ("sampler.rampup_batch_size=[8,8,48]", [8, 8, 16, 24, 32, 32, 32, 32, 32]),
        ("sampler=vision sampler.data_sharding=false sampler.step_batch_size_schedule=0:16,32:48", [16, 16, *[48] * 4]),
        ("sampler=sequential sampler.skip_steps=[2] data.max_samples=128", [32] * 7),
        ("sampler=sequential sampler.drop_last=false", [32, 32, 32, 4] * 2),
        ("sampler=random_batch ranks=1 resume.ranks=2", [32] * 6),
        ("sampler=blend sampler.weights=[0.5,web,0.3,code,0.2,books]", [32] * 7),
        ("sampler=token_budget sampler.max_sentences=5 resume.ranks=2", [10] * 20),
        ("sampler=token_budget sampler.max_sentences=5 sampler.batches_per_step=4 sampler.skip_steps=[2]", [20] * 9),
        ("resume.bare_count=true sampler.original_data_parallel_size=2 sampler.original_micro_batch_size=2", [32] * 7),
    ],
)
def test_every_training_sampler_resumes_to_the_same_steps_and_weights(tmp_path, overrides, sizes):
    report = rehearse_forked(tmp_path, *overrides.split())
    assert report.agree, report.as_text()
    assert [len(step.samples) for step in report.interrupted] == sizes


def test_padding_crosses_from_workers_under_a_long_temporary_path_and_is_not_counted(tmp_path, monkeypatch):
    (long_path := tmp_path / ("x" * 110)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long_path))
    padded = ("sampler=batch", "sampler.drop_last=false", "sampler.pad_samples_to_global_batch_size=true")
    report = rehearse_forked(tmp_path, *padded, "sampler.num_workers=1", "sampler.timeout=60")
    assert report.agree, report.as_text()
    assert [len(step.samples) for step in report.interrupted] == [32, 32, 32, 4] * 2


def test_a_bare_count_fails_and_the_report_gives_the_remedy(tmp_path):
    report = rehearse_forked(tmp_path, "resume.bare_count=true")
    assert not report.agree and report.differences.samples_repeated > 0
    assert report.as_text().endswith("sampler.original_data_parallel_size=2 sampler.original_micro_batch_size=2")


@pytest.mark.parametrize(
    ("samples", "weight", "found"),
    [
        ([[0, 1], [1, 1]], 0.0, (2, 2, [2])),
        ([[0, 2], [1, 3]], 0.0, (0, 0, [1, 2])),
        ([[0, 1]], 0.0, (0, 2, [2])),
        ([[0, 1], [2, 3], [2, 3]], 0.0, (2, 0, [3])),
        ([[0, 1], [2, 3]], -1e-8, (0, 0, [])),
        ([[0, 1], [2, 3]], float("nan"), (0, 0, [])),
    ],
)
def test_any_one_kind_of_difference_is_a_disagreement(samples, weight, found):
    expected, actual = ([Step(n, step, 0.0) for n, step in enumerate(run, 1)] for run in ([[0, 1], [2, 3]], samples))
    weights = {"a": torch.zeros(1), "b": torch.zeros(2)}
    differences = compare(expected, actual, weights, weights | {"b": torch.tensor([0.0, weight])})
    assert differences[:3] == found
    assert not differences.within(1e-9)


def test_a_step_counts_only_when_every_rank_has_recorded_all_of_it(tmp_path):
    for rank, step in [(0, Step(1, [3], 0.5)), (1, Step(1, [2], 0.5)), (0, Step(2, [4], 0.4))]:
        append_step(tmp_path, rank, step)
    with (tmp_path / "rank-1.jsonl").open("a") as file:
        file.write("[2, [5")
    assert read_steps(tmp_path, 2) == [Step(1, [2, 3], 0.5)]


def test_a_write_that_fails_part_way_leaves_the_old_checkpoint(tmp_path):
    save_atomically({"step": 1}, tmp_path / "checkpoint.pt")
    with pytest.raises(TypeError, match="pickle"):
        save_atomically({"step": 2, "unsavable": (step for step in ())}, tmp_path / "checkpoint.pt")
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True) == {"step": 1}
