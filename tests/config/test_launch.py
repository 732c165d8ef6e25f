"""A launcher reads the commands' config, and holds its sizes against the trainer's."""

import pytest

from megasamplers import BatchSchedule, SamplerConfigError
from megasamplers.config.launch import TrainerSizes, split_command, without_sizes

SIZES = TrainerSizes(seq_length=8, micro_batch_size=2, data_parallel_size=4, global_batch_size=16)


def test_a_file_and_its_overrides_end_where_the_trainers_words_begin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKERS", "3")
    text = (
        "sampler:\r\n  Name: corpus\r\n  sources: {web: a}\r\n  seq-length: 8\r\n  num_workers: ${oc.env:WORKERS}\r\n"
    )
    (tmp_path / "lr=1.YML").write_text(text, encoding="utf-8-sig")
    rest = ["train.py", "model.yaml", "lr=2"]
    assert split_command(["lr=1.YML", "sources.code=b.json", "seq_length=null", *rest]) == (
        {"name": "corpus", "sources": {"web": "a", "code": "b.json"}, "num_workers": "3", "seed": 0},
        rest,
    )
    assert split_command(["seed=7", "lr=1.YML"])[0]["seed"] == 7
    assert split_command(["data_path=a", "--job=x.yaml"]) == ({"data_path": "a"}, ["--job=x.yaml"])


def test_a_source_keeps_a_name_that_yaml_takes_for_a_boolean(tmp_path):
    (file := tmp_path / "data.yaml").write_text("sources: {no: a, off: b}\nweights: {no: 1, off: 1}\nshuffle: no")
    settings = {"sources": {"no": "a", "off": "b"}, "weights": {"no": 2, "off": 1}, "shuffle": False, "seed": 0}
    assert split_command([str(file), "weights.no=2"]) == (settings, [])


@pytest.mark.parametrize(
    ("words", "message"),
    [("no.yaml", "Can't read no.yaml"), ("list.yaml", "holds no config"), ("list.yaml b.yaml", "one config file")],
)
def test_a_file_that_is_no_config_is_refused(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.yaml").write_text("- web\n")
    with pytest.raises(SamplerConfigError, match=message):
        split_command([*words.split(), "train.py"])


def test_sizes_that_agree_are_removed_however_they_are_written():
    given = {"seq_length": "8", "micro_batch_size": 2.0, "data_parallel_size": 4, "global_batch_size": 16, "seed": 1}
    assert without_sizes(given, SIZES, "It") == {"seed": 1}
    growing = SIZES._replace(global_batch_size=BatchSchedule([(0, 8), (125, 16)]))
    for step in (
        {"global_batch_size": "0:8 1K:16"},
        {"step_batch_size_schedule": "0:8,1000:16"},
        {"global_batch_size": 16, "rampup_batch_size": [8, 8, 125]},
    ):
        assert without_sizes(step, growing, "It") == {}
    with pytest.raises(SamplerConfigError, match="=16, but It has a global batch of 8, then 16 from sample 125"):
        without_sizes(given, growing, "It")


@pytest.mark.parametrize("key", SIZES._fields)
def test_a_size_that_disagrees_is_refused(key):
    with pytest.raises(SamplerConfigError, match=rf"{key}=32, but It has .*{getattr(SIZES, key)}\.\n.*{key}=null"):
        without_sizes(SIZES._asdict() | {key: 32}, SIZES, "It")
