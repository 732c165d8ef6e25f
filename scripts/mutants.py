"""Breaks the engine on purpose, one bug at a time, and fails unless the test named beside each bug catches it.

    python scripts/mutants.py [WORDS ...]     # All the bugs, or those whose description has one of these.

A bug is put in as its module is imported, so no file changes, and a test that starts a new Python doesn't see it.
"""

import gc
import importlib.machinery
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parent.parent


class Mutant(NamedTuple):
    file: str
    right: str
    wrong: str
    test: str  # A file under tests/, and after it what pytest's -k takes.

    @property
    def path(self):
        return ROOT / "megasamplers" / self.file


MUTANTS = {
    "a pass runs one step over": Mutant(
        "sampling/plan.py",
        "return self.steps.floor(self.order",
        "return self.steps.ceil(self.order",
        "sampling/test_engine.py a_pass_ends_with",
    ),
    "a straddling step is given to the earlier epoch": Mutant(
        "sampling/plan.py", "self.steps.ceil(start + 1) - 1", "start", "sampling/test_engine.py a_pass_ends_with"
    ),
    "a long pass repeats a step between chunks": Mutant(
        "sampling/plan.py",
        "steps = position + steps * size,",
        "steps = position + (steps - (steps > 200)) * size,",
        "sampling/test_engine.py seamless",
    ),
    "len() forgets the short batch": Mutant(
        "sampling/plan.py",
        "ceil_div(stop - start, self.layout.round)",
        "(stop - start) // self.layout.round",
        "sampling/test_conformance.py len_is_true_after",
    ),
    "the wrong stride": Mutant(
        "sampling/layout.py",
        "row * steps.layout.data_parallel_size + rank",
        "row + rank * steps.layout.micro_batch_size",
        "sampling/test_engine.py two_layouts",
    ),
    "a new size begins a step late": Mutant(
        "sampling/steps.py",
        "size, position - 1) + 1)",
        "size, position) + 1)",
        "sampling/test_engine.py steps_are_numbered",
    ),
    "a step is dealt as rank 0's": Mutant(
        "sampling/sampler.py",
        "plan.layout.share(self._ranks.rank)",
        "plan.layout.share(0)",
        "sampling/test_dealer.py a_dealt_step",
    ),
    "state is saved in mid-step": Mutant(
        "sampling/cursor.py",
        "self.step_start if position is None",
        "self.count if position is None",
        "loading/test_loader.py leaves_the_state_at and StopIteration",
    ),
    "a seek leaves the pass running": Mutant(
        "sampling/cursor.py",
        "plan or self.plan, None, None",
        "plan or self.plan, self.running, None",
        "sampling/test_conformance.py overtaken",
    ),
    "a seek forgets the loaded order": Mutant(
        "sampling/sampler.py",
        "count, past, insist=insist",
        "count, None, insist=insist",
        "compat/test_differences.py a_seek_after_a_load",
    ),
    "a load forgets the earlier sizes": Mutant(
        "sampling/planning.py",
        "before = past.steps if past else",
        "before = past.steps if False else",
        "sampling/test_engine.py steps_are_numbered",
    ),
    "the original rank count is ignored": Mutant(
        "sampling/settings.py",
        "self.original.data_parallel_size or layout",
        "layout",
        "compat/test_differences.py misaligned_count",
    ),
    "damaged state loads": Mutant(
        "sampling/state.py", "state.get(key) != due[key]", "False", "sampling/test_dealer.py no_edit_of_one_value"
    ),
    "restarts' skips are cut in reverse": Mutant(
        "sampling/skips.py",
        "_composed(lists or [[]])",
        "_composed(lists[::-1] or [[]])",
        "cli/test_costs.py 300_restarts",
    ),
    "every epoch has the first one's seed": Mutant(
        "orders/bucketed.py", "self.seed + epoch", "self.seed", "orders/test_orders.py torch_randperm_defines"
    ),
    "a load keeps today's buckets": Mutant(
        "orders/bucketed.py", "return saved  #", "return self  #", "compat/test_differences.py more_ranks_read"
    ),
    "a load takes any seed": Mutant(
        "orders/fitted.py", '("seed", "block_size")', '("block_size",)', "compat/test_differences.py another_seed"
    ),
    "a cut is off by one": Mutant(
        "orders/base.py",
        'positions, "right")',
        'positions, "left")',
        "sampling/test_engine.py skipped_steps_vanish",
    ),
    "sources start again at a change": Mutant(
        "orders/mix.py", "counts + self._before.take(nodes)", "counts", "orders/test_blended.py every_source_goes_on"
    ),
    "rounding is forgotten at a change": Mutant(
        "corpus/mixes.py", "np.float64), True,", "np.float64), False,", "corpus/test_corpus.py rare_source"
    ),
    "a source keeps its first epoch's rows": Mutant(
        "corpus/order.py",
        "cuts.standing.epochs(shards, counts)[0]",
        "0",
        "corpus/test_corpus.py (any_restarts and 0-chunk)",
    ),
    "a moved source passes for a new one": Mutant(
        "corpus/account/matching.py",
        "for needs_name in (True, False):",
        "for needs_name in (True,):",
        "corpus/test_corpus.py (any_restarts and 0-chunk)",
    ),
    "an edit forgets what each shard has left": Mutant(
        "corpus/account/standing.py",
        "Dealer(shards, self.left[shards], self.rows[shards])",
        "Dealer(shards, self.rows[shards], self.rows[shards])",
        "corpus/test_shards.py arrives_late",
    ),
    "an edit gives an epoch other lanes": Mutant(
        "corpus/account/standing.py",
        "np.where(counts < self._lane_until[shards], self.lane[shards], self._next_lane[shards])",
        "self._next_lane[shards]",
        "corpus/test_shards.py keeps_its_lanes",
    ),
    "a lane's tail begins with a row that it has given": Mutant(
        "corpus/account/lanes.py", " + (tails < self.passed)", "", "corpus/test_lengths.py long_tails"
    ),
    "a second change of length forgets the first": Mutant(
        "corpus/account/standing.py", "cuts[shard] * kept + ", "", "corpus/test_frozen_shards.py cut_anew"
    ),
    "tokens are counted at today's length": Mutant(
        "corpus/clock.py",
        "return Clock(earlier if",
        "return Clock(((0, length),) if length else earlier if",
        "corpus/test_lengths.py true_tokens",
    ),
    "what was read ahead outlives a reweight": Mutant(
        "loading/loader.py", "if wanted.still_wanted(fetched):", "if True:", "corpus/test_corpus.py inside_a_loop"
    ),
    "a packed row takes its neighbour's slots": Mutant(
        "rows/best_fit.py", "inside + int(self._first_row[node])", "inside", "rows/test_packed.py as_few_as"
    ),
    "the loader begins a sequential pass again": Mutant(
        "loading/loader.py", "cursor.start = Start.LAST_STEP", "pass", "loading/test_loader.py does_not_begin_again"
    ),
    "a batch is fetched in one epoch": Mutant(
        "loading/fetching.py",
        "for index, fetch.epoch in zip(indices, epochs,",
        "for index, fetch.epoch in zip(indices, epochs[:1] * len(epochs),",
        "loading/test_steps_and_epochs.py upsampled",
    ),
    "padding keeps its loss": Mutant(
        "loading/fetching.py", "without_loss(row) if pad else row", "row", "loading/test_loader.py padding_has_no_loss"
    ),
    "a step that failed is counted": Mutant(
        "loading/assembler.py", "cursor.move(start)", "pass", "loading/test_steps_and_epochs.py was_not_delivered"
    ),
    "a loop runs one step past its end": Mutant(
        "loading/assembler.py",
        "done >= steps",
        "done > steps",
        "loading/test_steps_and_epochs.py count_over_the_whole_run",
    ),
    "a guessed rank is never looked up again": Mutant(
        "ranks.py",
        "_SOURCES.index(found.source) < _SOURCES.index(earlier.source)",
        "True",
        "test_ranks.py built_before_the_group",
    ),
}


def put_in(mutant):
    loader, get_code = importlib.machinery.SourceFileLoader, importlib.machinery.SourceFileLoader.get_code
    code = compile(mutant.path.read_text().replace(mutant.right, mutant.wrong), mutant.path, "exec")
    loader.get_code = lambda self, name: code if Path(self.path) == mutant.path else get_code(self, name)


def run(tests, mutant=None):
    """pytest's exit code and output. It runs in a fork, so that torch is imported only once."""
    files, names = zip(*(test.split(" ", 1) for test in tests), strict=True)
    with tempfile.TemporaryFile("w+") as output:
        if (child := os.fork()) == 0:
            status = pytest.ExitCode.INTERNAL_ERROR
            try:
                os.dup2(output.fileno(), 1)
                if mutant:
                    put_in(mutant)
                options = ["-xq", "--tb=line", "--assert=plain", "-p", "no:cacheprovider", "--timeout=60"]
                status = pytest.main([*options, "-k", " or ".join(names), *sorted({f"tests/{file}" for file in files})])
                sys.stdout.flush()
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return status, output.read()


def main(words):
    os.chdir(ROOT)
    os.environ["OMP_NUM_THREADS"] = "1"  # As in conftest.py, which comes too late here.
    stale = [bug for bug, mutant in MUTANTS.items() if mutant.path.read_text().count(mutant.right) != 1]
    if stale:
        sys.exit(f"The code no longer has the right text exactly once for: {'; '.join(stale)}. Update {__file__}.")
    chosen = {bug: mutant for bug, mutant in MUTANTS.items() if not words or any(word in bug for word in words)}
    if not chosen:
        sys.exit(f"No bug's description has any of {words}.")
    for name in ("torch", "hypothesis.strategies", "omegaconf"):
        importlib.import_module(name)
    gc.freeze()
    status, output = run([mutant.test for mutant in chosen.values()])
    if status:
        sys.exit(f"The tests fail without any bug put in:\n{output}")
    missed = 0
    for bug, mutant in chosen.items():
        status, output = run([mutant.test], mutant)
        caught = status == pytest.ExitCode.TESTS_FAILED  # Not a test that has gone, or a module that can't be imported.
        missed += not caught
        print(f"caught  {bug}" if caught else f"MISSED  {bug}\n{output}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
