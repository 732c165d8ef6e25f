"""name=corpus takes over a job that Megatron's own order began. The judge is what reaches the model."""

import os
import shutil
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from megasamplers.corpus.account.dealing import Dealer
from tests.support import bridge_script
from tests.support.megatron_data import SOURCES
from tests.support.megatron_jobs import DATA, RUN, launch, repeats, until

pytestmark = pytest.mark.usefixtures("token_files")
LONG = "--max-position-embeddings 32"


def from_source(name, *jobs):
    return [token for job in jobs for token in job.tokens() if token in SOURCES[name]]


def held_out(job):
    return {token for rows in job.rows(training=False).values() for token in chain(*rows)}


def regroup():
    Path("all").mkdir()
    for name in ("web", "code"):
        shutil.rmtree(name, ignore_errors=True)  # With Megatron's tables.
        for suffix in (".bin", ".idx"):
            os.rename(name + suffix, f"all/{name}-000{suffix}")


@pytest.mark.parametrize("keys", [None, "skip_steps=2"], ids=["stock", "launcher"])
def test_a_job_is_taken_over_regrouped_and_made_longer_and_no_token_comes_twice(server, keys):
    run, corpus = f"{RUN} {LONG} --train-iters 20", f"name=corpus {keys or ''}"
    first = server.pretrain(f"{run} {until(4)}", keys=keys)
    cached = sorted(Path().glob("*/cache/*/*"))
    second = server.pretrain(f"{run} --data-path 1 web 3 code {until(8)}", 2, keys=corpus)
    assert sorted(Path().glob("*/cache/*/*")) == cached != []
    given = 32 + 8 * bool(keys)
    left = [
        int(words.split()[-1].replace(",", ""))
        for words in second.output.split("in tokens is ")[1].split(".\n")[0].split(", ")
    ]
    assert sum(left) == pytest.approx(0.8 * 2800 - 8 * given, abs=60)
    assert [len(from_source("code", job)) for job in (first, second)] == [64, 192]

    regroup()
    third = server.pretrain(f"{run} --data-path all {until(12)}", keys=corpus)
    longer = f"{run} --data-path all --seq-length 32 --load saved --train-iters 16"
    with pytest.raises(AssertionError, match="StateMismatchError: Over half of what is left of"):
        server.pretrain(longer, keys=corpus)
    fourth = server.pretrain(longer, 2, keys=f"{corpus} longer_rows=join")
    jobs = first, second, third, fourth
    assert [len(job.tokens()) for job in jobs] == [256, 256, 256, 1024] and repeats(*jobs) == 0
    trained = {*chain(*(job.tokens() for job in jobs))}
    assert all(held_out(job) and not held_out(job) & trained for job in jobs)
    if keys:
        skipped = {
            *server.pretrain(
                f"{RUN} --train-iters 20 --exit-interval 2 --data-path 3 all/web-000 1 all/code-000"
            ).tokens()
        }
        assert len(skipped - trained) == 64


def test_the_rest_is_megatrons_own_rows_and_then_the_epochs_are_ours(server):
    """The run needs 1.3 epochs of web, so Megatron keeps the second apart."""
    run = f"{RUN} --data-path web --train-iters 26"
    whole = server.pretrain(run).rows()
    first = server.pretrain(f"{run} {until(10)}")
    shutil.rmtree("web")
    second = server.pretrain(f"{run} --load saved --data-cache-path tables --train-iters 39", keys="name=corpus")
    theirs, ours = (
        {*map(tuple, chain(*(rows[n] for n in range(11, stop))))} for rows, stop in ((whole, 22), (second.rows(), 20))
    )
    assert ours < theirs and len(list(Path("tables").iterdir())) == 3 and "several epochs" not in second.output
    times = Counter(Counter(first.tokens() + second.tokens()).values())
    assert max(times) == 2 and times[1] <= 32  # Two rows are still to come, and each epoch leaves out 8 tokens.


def test_epochs_that_megatron_shuffled_together_repeat_as_they_would_have(server):
    run = f"{RUN} --data-path code --train-iters 29"
    whole, first = server.pretrain(run), server.pretrain(f"{run} {until(10)}")
    second = server.pretrain(f"{run} --load saved", keys="name=corpus")
    assert "shuffled several epochs of ['code'] together" in second.output
    assert max(Counter(first.tokens() + second.tokens()).values()) == 2
    assert len({*map(tuple, chain(*second.rows().values()))} - {*map(tuple, chain(*whole.rows().values()))}) <= 10


def test_files_and_length_may_change_at_the_takeover_itself(server):
    first = server.pretrain(f"{RUN} {until(6)}")
    regroup()
    run, keys = f"{RUN} --load saved --seq-length 4", "name=corpus sources={old:all,new:math}"
    with pytest.raises(AssertionError, match="(?s)can't take this job over.*original_data_path"):
        server.pretrain(f"{run} --data-path math", keys=keys)
    keys += " 'original_data_path=3 all/web-000 1 all/code-000'"
    second = server.pretrain(f"{run} --train-iters 60", keys=keys)
    assert repeats(first, second) == 0 and all(from_source(name, second) for name in SOURCES)


def test_at_another_length_megatrons_schedule_rules(server):
    run = f"{DATA} {LONG} --step-batch-size-schedule '0:4 256:8 1024:16' --train-samples 96"
    first = server.pretrain(f"{run} {until(10)}")
    second = server.pretrain(
        f"{run} --load saved --seq-length 16 --train-samples 128", keys="name=corpus longer_rows=join"
    )
    assert [len(rows) for rows in second.rows().values()] == [8, 8, 16, 16] and repeats(first, second) == 0


def test_max_epochs_holds_to_the_last_iteration_when_the_batch_size_has_changed(server):
    first = server.pretrain(f"{RUN} {LONG} {until(6)}")
    run = f"{RUN} {LONG} --load saved --seq-length 32 --global-batch-size 2 --train-iters 16 --data-path 1 web 3 code"
    second = server.pretrain(run, keys="name=corpus longer_rows=join max_epochs={code:0.4}")
    assert len(second.tokens()) == 640 and 0.3 < len(from_source("code", first, second)) / 960 <= 0.41


def test_the_epoch_after_megatrons_is_whole_when_it_has_left_one_file_more_than_that():
    dealer = Dealer(np.arange(2), left=np.array([7, 1]), rows=np.array([4, 4]))
    assert np.bincount(dealer.deal(np.arange(8, 16))[0]).tolist() == [4, 4]


def _other_seed(datasets, sizes):
    from megatron.training import get_args

    get_args().seed += 1
    try:
        return datasets(sizes)
    finally:
        get_args().seed -= 1


@pytest.mark.parametrize(
    ("began", "then", "keys", "message"),
    [
        ("--dataloader-type cyclic", "", "", "only single reads each file in order"),
        ("--data-path 1 web 1 web", "", "", "lists a file twice"),
        ("", "--split 90,5,5", "", "its rows made in another way: .*split"),
        ("", "", "skip_steps=6", "skip that is still to come"),
        ("--phase-transition-iterations 2", "", "", "a phase that began at iteration 2"),
    ],
)
def test_what_cannot_be_taken_over_is_refused_with_the_reason(server, began, then, keys, message):
    run = f"{DATA} --global-batch-size 8 --train-samples 96"
    for _ in range(1 + ("phase" in began)):
        server.pretrain(f"{run} {began} {until(4)}")
    with pytest.raises(AssertionError, match=f"StateMismatchError: .*{message}"):
        server.pretrain(f"{run} {then} --load saved", keys=f"name=corpus {keys}")


def test_a_script_that_departs_from_its_arguments_is_taken_over_only_from_the_launchers_checkpoint(server):
    server.pretrain(f"{RUN} --save stock --exit-interval 2")
    with pytest.raises(AssertionError, match="the script chooses its dataset's seed"):
        server.run(1, launch, f"{RUN} --load stock", {"name": "corpus"}, _other_seed)
    first = server.run(1, launch, f"{RUN} {until(6)}", {}, _other_seed)
    os.remove("code.bin")
    run = f"{RUN} --data-path web --load saved --train-iters 20"
    with pytest.raises(AssertionError, match="code is gone or has changed"):
        server.pretrain(run, keys="name=corpus")
    assert repeats(first, server.pretrain(run, keys="name=corpus allow=[unchecked_edit]")) == 0


@pytest.mark.parametrize("keys", [None, {}], ids=["stock", "install"])
def test_bridge_is_taken_over(server, keys):
    first = server.run(1, bridge_script.train, keys, "3 web 1 code", "single", 6)
    second = server.run(2, bridge_script.train, {"name": "corpus"}, "1 web 3 code", "single", None, 20)
    assert [*second.rows()] == [*range(7, 21)] and repeats(first, second) == 0
