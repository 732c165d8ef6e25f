"""Runs jobs under megatron-core 0.19.2, which takes ten seconds to import, and not beside the installed one.

One server process imports it, and forks the ranks of each job.
"""

import collections
import contextlib
import gc
import importlib
import io
import json
import multiprocessing
import os
import runpy
import shlex
import socket
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from megasamplers import SamplerConfigError
from megasamplers.cli import main as megasamplers
from tests.support.megatron_data import VOCABULARY
from tests.support.peers import PEERS, ROOT
from tests.support.processes import run_ranks

SCRIPT = str(ROOT / "tests/support/megatron_script.py")
TINY_MODEL = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --max-position-embeddings 8"
ARGUMENTS = f"""
    --distributed-backend gloo --transformer-impl local --use-cpu-initialization --no-one-logger
    --no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion
    --no-gradient-accumulation-fusion --no-persist-layer-norm --no-save-rng --no-load-rng {TINY_MODEL}
    --tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --num-workers 0 --micro-batch-size 2 --lr 1e-3
    --eval-iters 1 --eval-interval 4 --save-interval 100 --ckpt-format torch --override-opt_param-scheduler
"""
# 96 rows, of the 280 in an epoch of the two sources. A later argument overrides an earlier one.
DATA = "--data-path 3 web 1 code --split 80,10,10"
RUN = f"{DATA} --global-batch-size 8 --train-iters 12"
CYCLIC = f"{RUN} --dataloader-type cyclic"
INTERLEAVED = "--num-layers 4 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"


def until(iteration):
    return f"--load saved --save saved --exit-interval {iteration}"


def joined(*jobs, **keywords):
    return {iteration: rows for job in jobs for iteration, rows in job.rows(**keywords).items()}


def repeats(*jobs):
    tokens = [token for job in jobs for token in job.tokens()]
    return len(tokens) - len({*tokens})


def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        return megasamplers(shlex.split(line)), output.getvalue()


@dataclass
class Job:
    notes: list  # What the script noted, rank after rank.
    output: str

    def seen(self, key="tokens", training=True):
        """For each iteration, each micro-batch's `key`, by rank and then in order."""
        found = {}
        for note in sorted(self.notes, key=lambda note: (note["iteration"], note["rank"])):
            if key in note and note["training"] == training:
                found.setdefault(note["iteration"], []).append(note[key])
        return found

    def rows(self, key="tokens", training=True):
        """For each iteration, its rows in an order that doesn't depend on the ranks."""
        seen = self.seen(key, training)
        return {iteration: sorted(row for batch in batches for row in batch) for iteration, batches in seen.items()}

    def tokens(self):
        return [token for rows in self.rows().values() for row in rows for token in row]


class Server:
    def __init__(self, prepare=None):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (prepare,))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.shutdown()

    def run(self, ranks, function, *arguments, **environment):
        """Calls a module's function on each rank, in today's folder. A rank's error is an AssertionError here."""
        return self._pool.submit(_run, os.getcwd(), ranks, environment, function, arguments).result()

    def pretrain(self, arguments, ranks=1, keys=None, **environment):
        """Stock Megatron, or with `keys` (which may be empty) the same command under the launcher."""
        return self.run(ranks, launch, arguments, keys, **environment)

    def refusals(self, ranks, function, *arguments):
        """Each rank's error. A rank that has one stays alive, so its end can't be what stops the others."""
        return [note["refusal"] for note in self.run(ranks, _refused, function, arguments).notes if "refusal" in note]


def _start(prepare):
    warnings.simplefilter("ignore")
    sys.path[:0] = [str(PEERS / "megatron-lm"), str(ROOT / "scripts/recipes")]
    import megatron_without_gpu

    megatron_without_gpu.apply()
    runpy.run_path(SCRIPT)  # For its imports.
    for name in ("megatron.core.tokenizers.text.models", "megasamplers.integrations.megatron"):
        importlib.import_module(name)
    from megatron.training import argument_utils

    # Each job would parse Megatron's source again for the help of its arguments, which takes longer than training.
    argument_utils.ArgumentGroupFactory._get_field_docstrings = lambda *_: collections.defaultdict(str)
    if prepare:
        prepare()
    gc.freeze()


def _run(folder, ranks, environment, function, arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as notes:

        def main(rank):
            os.chdir(folder)
            os.environ.update(environment, NOTES=notes, RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            with open(f"{notes}/output", "a", buffering=1) as output:
                for stream in (1, 2):
                    os.dup2(output.fileno(), stream)
                with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                    try:
                        function(*arguments)
                    except SystemExit as stop:  # How Megatron ends at --exit-interval.
                        assert not stop.code, f"exit code {stop.code}: {Path(output.name).read_text()[-2000:]}"

        run_ranks(ranks, main, process_group=False)
        lines = [line for file in sorted(Path(notes).glob("*.jsonl")) for line in file.read_text().splitlines()]
        return Job([json.loads(line) for line in lines], Path(notes, "output").read_text())


def _refused(function, arguments):
    try:
        function(*arguments)
    except SamplerConfigError as error:
        with open(f"{os.environ['NOTES']}/{os.environ['RANK']}.jsonl", "a") as file:
            print(json.dumps({"refusal": str(error)}), file=file)


def launch(arguments, keys=None, provider=None):
    """With `provider`, the script has that in place of its own, which it is given first."""
    sys.argv = [SCRIPT, *ARGUMENTS.split(), *shlex.split(arguments)]
    if provider:
        importlib.import_module("megasamplers.integrations.megatron").install(**keys)
        script = runpy.run_path(SCRIPT)
        script["train"](lambda sizes: provider(script["datasets"], sizes))
    elif keys is None:
        runpy.run_path(SCRIPT, run_name="__main__")
    else:
        sys.argv = ["megasamplers", "megatron", *shlex.split(keys), *sys.argv]
        runpy.run_module("megasamplers", run_name="__main__")
