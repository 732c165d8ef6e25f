"""One file for the commands and the real pretrain(), each source's losses in its log, and documents kept apart."""

import json
import os
import re
import runpy
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megasamplers import build_dataloader
from megasamplers._values import replaced
from megasamplers.integrations.megatron import install
from tests.support import bridge_script
from tests.support.examples import commands, example, run_example, shape_of, under_torchrun
from tests.support.megatron_data import SOURCES, write_documents
from tests.support.megatron_jobs import ARGUMENTS, INTERLEAVED, SCRIPT, command, joined, launch, until
from tests.support.processes import run_ranks

pytestmark = pytest.mark.usefixtures("token_files")

# Three stages, of steps 1-2, 3-4 and 5-6. The excluded tokens make the loss mask uneven.
FILE = """
name: corpus
seq_length: 8
micro_batch_size: 2
global_batch_size: 8
sources: {web: web, code: code, math: math}
weights: {web: 3, code: 1}
stages: {128: {web: 1, code: 1, math: 2}, 256: {math: 1}}
train_tokens: 384
split: 80,10,10
exclude: {web: [%s]}
eod_token: 0
log_sources: true
""" % ", ".join(f'"{start}:{start + 2}"' for start in range(0, 1598, 7))  # noqa: UP031
RUN = "--global-batch-size 8 --train-iters 6 --log-interval 2 --tensorboard-dir board"


@pytest.fixture(autouse=True)
def _file(token_files):
    Path("data.yaml").write_text(FILE)


def by_source(job, iterations, training=True):
    """The mean loss and the number of tokens, from what the script noted: a label says which source it is from."""
    found, seen = defaultdict(list), job.seen("by_label", training)
    for label, loss in (pair for iteration in iterations for batch in seen[iteration] for pair in batch):
        found[next(name for name, tokens in SOURCES.items() if label in tokens)].append(loss)
    return {name: (pytest.approx(np.mean(losses), rel=1e-6), len(losses)) for name, losses in found.items()}


def board():
    events = EventAccumulator("board").Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def printed(job, iteration):
    lines = re.findall(rf"^ source (\w+) at iteration {iteration} \|(.*)", job.output, re.MULTILINE)
    return {name: {key: float(value) for key, value in re.findall(r"(\S+): (\S+)", rest)} for name, rest in lines}


def losses_in(report):
    return {name: (figures["loss"], figures["loss-tokens"]) for name, figures in report.items() if "loss" in figures}


def parallel(arguments, keys):
    """Only Transformer Engine attends across context-parallel ranks. Here each attends to its own tokens."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.training import global_vars

    def alone(self, config, *others, stock=DotProductAttention.__init__, **keywords):
        with replaced(config, context_parallel_size=1):
            stock(self, config, *others, **keywords)

    def log(scalars, step):
        with open("wandb.jsonl", "a") as file:
            print(json.dumps([step, scalars], default=float), file=file)

    DotProductAttention.__init__ = alone
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:  # The real one would start a service.
        global_vars._set_wandb_writer = lambda _: vars(global_vars).update(
            _GLOBAL_WANDB_WRITER=SimpleNamespace(log=log, config={}, finish=lambda: None)
        )
    launch(arguments, keys)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, ""),
        (4, "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --num-layers 2"),
        (2, INTERLEAVED),
        (2, "--context-parallel-size 2"),
        (2, "--context-parallel-size 2 --dataloader-inter-document-masking"),
    ],
    ids=["data", "tensor-and-pipeline", "interleaved", "context", "context-with-edges"],
)
def test_the_sources_losses_are_their_tokens_and_add_up_to_megatrons(server, ranks, layout):
    job, scalars = server.run(ranks, parallel, f"{RUN} {layout}", "data.yaml"), board()
    loader = build_dataloader(None, yaml.safe_load(FILE))
    for step in loader.global_batches(steps=6):
        rows = [row for batch in step for row in batch["tokens"].tolist()]
        assert job.rows()[step.step] == sorted(rows * (2 if "context" in layout else 1))
        report = {
            name: {
                key: value
                for key in ("tokens", "epochs", "loss", "loss-tokens")
                if (value := scalars.get(f"source-{key}/{name}", {}).get(step.step)) is not None
            }
            for name in SOURCES
        }
        assert losses_in(report) == by_source(job, [step.step])
        means, tokens = zip(*losses_in(report).values(), strict=True)
        assert np.average(means, weights=tokens) == pytest.approx(scalars["lm loss"][step.step], rel=1e-6)
        for name, progress in loader.progress().items():
            assert {key: report[name][key] for key in progress} == pytest.approx(progress)
    assert [*scalars["source-loss/math"]] == [3, 4, 5, 6] and [*scalars["source-loss/web"]] == [1, 2, 3, 4]

    for interval in ([1], [1, 2], [3, 4], [5, 6]):
        assert losses_in(printed(job, interval[-1])) == by_source(job, interval)
    assert printed(job, 6)["code"] == {
        "tokens": 64,
        "epochs": pytest.approx(loader.progress()["code"]["epochs"], abs=1e-4),
    }

    held_out = by_source(job, [4], training=False)
    logged = {name: scalars[tag][4] for name in SOURCES if (tag := f"source-loss/{name} validation") in scalars}
    assert logged == {name: loss for name, (loss, _) in held_out.items()} and [*logged] == ["web", "code"]
    total = np.average([*logged.values()], weights=[held_out[name][1] for name in logged])
    assert total == pytest.approx(scalars["lm loss validation"][4], rel=1e-6)
    assert re.search(r"on test set \| lm loss value.*source-loss/code value", job.output)

    wandb = defaultdict(dict)
    for step, values in map(json.loads, Path("wandb.jsonl").read_text().splitlines()):
        for tag, value in values.items():
            wandb[tag][step] = value
    ours = [tag for tag in scalars if tag.startswith("source-") and "vs samples" not in tag]
    for tag in ours:  # Megatron logs the test set at the last iteration too, and may end before that is flushed.
        steps = [4] if "validation" in tag else scalars[tag]
        assert [wandb[tag][step] for step in steps] == pytest.approx([scalars[tag][step] for step in steps])


def weights():
    saved = torch.load("saved/iter_0000006/mp_rank_00/model_optim_rng.pt", weights_only=False)["model"]
    Path("weights.json").write_text(json.dumps({key: one.tolist() for key, one in saved.items() if one is not None}))


def test_logging_changes_no_loss_and_no_weight_and_goes_on_after_a_restart(server):
    plain = server.pretrain(
        f"{RUN} --save saved --hidden-dropout 0 --attention-dropout 0", keys="data.yaml log_sources=false"
    )
    server.run(1, weights)
    expected = Path("weights.json").read_text()
    Path("saved").rename("plain")
    jobs = [
        server.pretrain(f"{RUN} {until(n)} --hidden-dropout 0 --attention-dropout 0", keys="data.yaml") for n in (3, 6)
    ]
    server.run(1, weights)
    assert Path("weights.json").read_text() == expected and " source " not in plain.output
    assert jobs[0].seen("loss") | jobs[1].seen("loss") == plain.seen("loss") and joined(*jobs) == plain.rows()
    assert {name: figures["tokens"] for name, figures in printed(jobs[1], 6).items()} == {
        "web": 128,
        "code": 64,
        "math": 192,
    }

    planned = json.loads(command("plan data.yaml --json")[1])["sources"]
    assert [source["tokens_drawn"] for source in planned] == [128, 64, 192]


def with_every_step_run_twice():
    from megatron.core.rerun_state_machine import RerunMode
    from megatron.training import initialize

    initialize.RerunMode = lambda _: RerunMode.REPORT_DETERMINISM_STATS  # Megatron's flag for it is misspelled.
    launch(RUN, "data.yaml")


def test_a_step_that_is_run_again_counts_once(server):
    job = server.run(1, with_every_step_run_twice)
    assert (board()["source-loss-tokens/math"][6], by_source(job, [6])["math"][1]) == (64, 128)


def installed(arguments, **keys):
    install(Path("data.yaml"), **keys)
    launch(arguments)


def with_a_scaled_loss():
    install("data.yaml")
    sys.argv = [SCRIPT, *ARGUMENTS.split(), *RUN.split()]
    script = runpy.run_path(SCRIPT)

    def forward_step(iterator, model):
        losses, loss_func = script["forward_step"](iterator, model)
        return losses, lambda losses: loss_func(2 * losses)

    script["train"](script["datasets"], forward_step)


def test_another_size_or_another_kind_of_loss_ends_every_rank(server):
    found = server.refusals(2, installed, f"{RUN} --global-batch-size 4 --tensor-model-parallel-size 2")
    assert len(found) == 2 and all("global_batch_size=8, but Megatron has a global batch of 4" in one for one in found)
    found = server.refusals(2, with_a_scaled_loss)
    assert len(found) == 2 and all("log_sources can't split this script's loss" in one for one in found)


def test_validation_reads_the_files_own_list_and_is_refused_at_once_without_data(server):
    Path("data.yaml").write_text("name: corpus\ndata_path: {train: [web], validation: [code]}\nlog_sources: true")
    job = server.pretrain(f"{RUN} --train-iters 4", keys="data.yaml")
    assert [*by_source(job, [4], training=False)] == ["code"] and "source-loss/code value" in job.output

    Path("data.yaml").write_text("name: corpus\nsources: {web: web}")
    found = server.refusals(2, installed, f"{RUN} --tensor-model-parallel-size 2")
    assert len(found) == 2 and all("no data is held out" in one for one in found)


def test_bridge_takes_the_file_but_not_log_sources(server):
    (refusal,) = server.refusals(1, bridge_script.train, {"config": "data.yaml"}, "web", "single")
    assert "log_sources is for Megatron-LM's loop" in refusal
    keys = {"config": "data.yaml", "log_sources": False}
    job = server.run(1, partial(bridge_script.train, iterations=4, workers=1), keys, "web", "single")
    steps = build_dataloader(None, yaml.safe_load(FILE)).global_batches(steps=4)
    assert job.rows() == {step.step: sorted(row for one in step for row in one["tokens"].tolist()) for step in steps}
    assert job.rows(training=False)


def counting_workers(arguments):
    from multiprocessing.process import BaseProcess

    def start(self, stock=BaseProcess.start):
        with open("workers", "a") as file:
            file.write(os.environ["RANK"])
        stock(self)

    BaseProcess.start = start
    launch(arguments, "data.yaml")


def test_ranks_that_read_no_data_start_no_workers_and_the_losses_stay_the_same(server):
    run = f"{RUN} --tensor-model-parallel-size 2 --train-iters 5"
    job = server.run(2, counting_workers, f"{run} --num-workers 1")
    assert Path("workers").read_text() == "000"  # For training, validation and the test.
    assert job.seen("loss") == server.pretrain(run, 2, keys="data.yaml").seen("loss")


def test_the_guides_file_and_command(server):
    Path("data.yaml").write_text(example("megatron-data"))
    for name, first in (("web", 0), ("code", 1)):
        Path("data", name).mkdir(parents=True)
        write_documents(f"data/{name}/0", np.arange(first, first + 50_000) % 4096, longest=40)
    assert command("plan data.yaml --steps 10")[0] == 0
    _, (*_, file, key, _, _) = under_torchrun(commands("megatron-file")[0])
    smaller = "seq_length=8 global_batch_size=null micro_batch_size=2"
    job = server.pretrain(RUN, keys=f"{file} {key} {smaller}")
    assert shape_of(example("source-line")) in shape_of(job.output)


def test_the_guides_loop():
    def main(rank):
        config = {"name": "corpus", "sources": {name: name for name in SOURCES}, "seq_length": 8, "micro_batch_size": 2}
        loader = build_dataloader(None, config, weights={"web": 1, "code": 1, "math": 0}, global_batch_size=8)
        given = {
            "loader": loader,
            "torch": torch,
            "device": "cpu",
            "train_on": lambda batch: 1.0 + (batch["labels"] > 1600),
        }
        found = run_example("source-losses", **given)
        assert (found["means"], found["sums"][1].sum()) == ({"web": 1, "code": 2}, 64)

    run_ranks(2, main)
