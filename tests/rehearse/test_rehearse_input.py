"""Settings and data as people give them. Nothing here launches a run."""

import codecs
import functools

import pytest

from megasamplers.cli import main
from megasamplers.config.overrides import with_overrides
from megasamplers.rehearse.corpus import Corpus, read_corpus
from megasamplers.rehearse.settings import Data, read_settings
from tests.support.rehearsal import scenario_of

TEXT = "".join(f"Zeile {number}: größer, 更大.\n" for number in range(400))


def corpus_of(**settings):
    return read_corpus(Data(**{"max_samples": 500, "seq_length": 32} | settings))[1]


def refusal(capsys, *arguments):
    assert main(["rehearse", *arguments]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.startswith("error: ") and printed.err.count("\n") <= 2
    return printed.err


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (
            ["ranks=4.0", "data.max_samples=1e3", "sampler.micro_batch_size=4.0", "sampler.seed=1_000"],
            ["ranks=4", "data.max_samples=1000", "sampler.micro_batch_size=4", "sampler.seed=1000"],
        ),
        (["Sampler= Random-Batch ", "+sampler.seed = 7"], ["sampler=random_batch", "sampler.seed=7"]),
        (["sampler.step_batch_size_schedule=0:8 64:32"], ["sampler.step_batch_size_schedule='0:8 64:32'"]),
        (["resume.ranks=${ranks}", "data.path='a b.txt'"], ["resume.ranks=2", "data.path=a b.txt"]),
    ],
)
def test_overrides_as_typed_give_the_clean_settings(typed, clean):
    assert read_settings(typed) == read_settings(clean) != defaults()


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("seed", "1e3", 1000),
        ("seed", "int(3.2)", 3),
        ("weights", "[1,no,2,2024-01-01]", [1, "no", 2, "2024-01-01"]),
        ("weights", "{a:1, 'b':2}", {"a": 1, "b": 2}),
        ("weights", "{a:${..block_size},b:2}", {"a": 1, "b": 2}),
        ("weights", "1,2", "1,2"),
        ("changes", "[[8,{a:1,b:2}]]", [[8, {"a": 1, "b": 2}]]),
        ("step_batch_size_schedule", r"0:8\ 64:32", "0:8 64:32"),
        ("step_batch_size_schedule", "0: 8, 64: 32", "0: 8, 64: 32"),
    ],
)
def test_every_command_reads_a_value_alike(key, text, value):
    assert read_settings(["sampler=blend", f"sampler.{key}={text}"]).sampler[key] == value
    assert with_overrides({"block_size": 1}, [f"sampler.{key}={text}"])[key] == value


@functools.cache
def defaults():
    return read_settings([])


def test_the_users_sampler_settings_win_over_the_rehearsals_defaults():
    sampler = read_settings(["sampler.micro_batch_size=1", "sampler=shuffled", "sampler.skip_steps=[3, 5]"]).sampler
    chosen = [sampler[key] for key in ("name", "micro_batch_size", "global_batch_size", "skip_steps")]
    assert chosen == ["shuffled", 1, 32, [3, 5]]


@pytest.mark.parametrize("name", ["mes données, (v2).txt", "${x}=[red]$(y) it's.txt", "1e3"])
def test_a_file_name_is_taken_as_it_is(name):
    assert read_settings([f"data.path={name}"]).data.path == name


@pytest.mark.parametrize("saved", [codecs.BOM_UTF8 + TEXT.encode(), TEXT.replace("\n", "\r\n").encode()], ids=range(2))
def test_text_gives_the_same_samples_however_it_was_saved(tmp_path, saved):
    (tmp_path / "text").write_bytes(saved)
    corpus, clean = Corpus(**corpus_of(path=str(tmp_path / "text"))), TEXT.encode()
    assert len(corpus) == (len(clean) - 1) // 32
    assert bytes(token for sample in corpus for token in sample["tokens"].tolist()) == clean[: 32 * len(corpus)]
    assert bytes(token for sample in corpus for token in sample["labels"].tolist()) == clean[1 : 32 * len(corpus) + 1]


def test_a_synthetic_spec_of_any_shape_becomes_bytes(tmp_path):
    spec = tmp_path / "my spec.yaml"
    spec.write_text("a: {tensor_factory: arange, args: {end: 3, dtype: uint8}}\nb: [{shape: [1], dtype: bfloat16}]")
    corpus = Corpus(**corpus_of(synthetic=str(spec), seq_length=7))
    assert corpus[499]["tokens"].tolist() == [0, 1, 2, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("folder", "Is a directory"),
        ("huge", "larger than the limit of 256 MiB"),
        (b" \n", "is empty"),
        (b"short", "too short"),
        (b"one sample or two " * 10, "too short"),
        (b"under three steps " * 100, "too short"),
        (b"caf\xe9 " * 1000, "not UTF-8"),
        (b"\0a" * 5000, "NUL bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cant_be_used_is_refused(tmp_path, capsys, content, message):
    path = tmp_path / "text.txt"
    if content == "folder":
        path.mkdir()
    elif content == "huge":
        with path.open("wb") as file:
            file.truncate(256 * 2**20 + 1)
    elif content:
        path.write_bytes(content)
    error = refusal(capsys, f"data.path={path}")
    assert message in error and str(path) in error and "data.path" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("shuffled", "KEY=VALUE"),
        ("sampler=shufled", "Did you mean shuffled?"),
        ("sampler.sede=7", "Did you mean sampler.seed?"),
        ("+seed=7", "Did you mean sampler.seed?"),
        ("sampler.colour=7", "is not a setting. `megasamplers"),
        ("sampler=token_budget sampler.lengths=L.NPY", "The data has its own"),
        ("resume.rank=3", "Did you mean resume.ranks?"),
        ("rank=3", "Did you mean ranks?"),
        ("sampler=sequential sampler.seed=7", "not a setting of sequential"),
        ("ranks=2.5", "ranks can't be used"),
        ("ranks=true", "ranks can't be used"),
        ("ranks=${nowhere}", "nowhere"),
        ("resume.ranks=0", "resume.ranks=0 is too small"),
        ("ranks=1e6", "The limit is 64"),
        ("tolerance=nan", "tolerance=nan is not a number"),
        ("sampler.skip_steps=[3", "brackets that don't match"),
        ("resume.ranks=3", "resume.ranks=3: global_batch_size=32 is not a multiple"),
        ("sampler.rampup_batch_size=[2,2,30]", "With ranks=2: global_batch_size=2 is not a multiple"),
        ("train.kill_after_step=33", "The limit is 32"),
        ("train.checkpoint_every=8", "The limit is 7"),
        ("sampler.data_parallel_size=8", "Set ranks and resume.ranks"),
        ("sampler.multiprocessing_context=spawn", "leaves their semaphores behind"),
        ("sampler=evaluation", "no position to resume from"),
        ("sampler=token_budget", "Set resume.ranks=2"),
        ("sampler.global_batch_size=null", "Set sampler.global_batch_size"),
        ("sampler=sequential sampler.drop_last=false", "leaves some rank"),
        ("data.synthetic=true data.path=text.txt", "both set"),
        ("data.synthetic={shape:[2]}", "data.synthetic"),
    ],
)
@pytest.mark.filterwarnings("ignore:With drop_last=False")
def test_bad_settings_are_refused_before_anything_starts(capsys, arguments, message):
    assert message in refusal(capsys, *arguments.split())


def test_the_kill_is_in_the_first_epoch_after_a_checkpoint_even_with_little_data():
    job = scenario_of("data.max_samples=96").killed.job
    assert (job.steps, job.hold_after_step, job.checkpoint_every) == (6, 2, 1)
