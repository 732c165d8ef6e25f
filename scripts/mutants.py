"""Breaks the engine on purpose, one bug at a time in a copy, and fails unless the core tests catch every one."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = [
    *("tests/test_frozen.py", "tests/sampling/test_engine.py", "tests/compat/test_differences.py"),
    *("tests/loading/test_loader.py", "tests/test_ranks.py", "tests/orders", "tests/sampling"),
    "tests/compat/test_against_nvidia.py",
]
MUTANTS = {  # The bug: the file, what is right, and what is wrong.
    "a pass runs one step over": (
        "sampling/plan.py",
        "return self.steps.floor(self.order",
        "return self.steps.ceil(self.order",
    ),
    "a straddling step is given to the earlier epoch": ("sampling/plan.py", "self.steps.ceil(start + 1) - 1", "start"),
    "a chunk repeats its last batch": (
        "sampling/plan.py",
        "position, count = ends[-1],",
        "position, count = ends[-1] - span * (count > 200),",
    ),
    "len() forgets the short batch": (
        "sampling/plan.py",
        "ceil_div(stop - start, self.layout.round)",
        "(stop - start) // self.layout.round",
    ),
    "the wrong stride": (
        "sampling/layout.py",
        "range(rank, self.round, self.data_parallel_size)",
        "range(rank, rank + self.micro_batch_size)",
    ),
    "a new size begins a step early": (
        "sampling/steps.py",
        "position - 1) + 1)\n\n    def _count",
        "position) + 1)\n\n    def _count",
    ),
    "state is saved in mid-step": (
        "sampling/engine.py",
        "write_state(plan, self._last_complete_step(plan))",
        "write_state(plan, self.consumed_samples)",
    ),
    "a seek leaves the pass running": (
        "sampling/engine.py",
        "self._running = self._last_pass = None",
        "self._last_pass = None",
    ),
    "a seek forgets the loaded order": (
        "sampling/engine.py",
        "self._begin_at(self._found(), count, plan if self._has_past else None)",
        "self._begin_at(self._found(), count, None)",
    ),
    "a load forgets the earlier sizes": (
        "sampling/samplers.py",
        "before = past.steps if past else",
        "before = past.steps if False else",
    ),
    "every epoch has the first one's seed": ("orders/bucketed.py", "self.seed + epoch", "self.seed"),
    "a load keeps today's buckets": ("orders/bucketed.py", "return saved  #", "return self  #"),
    "a load takes any seed": ("orders/fitted.py", '("seed", "block_size")', '("block_size",)'),
    "a cut is off by one": ("orders/skipping.py", 'positions, "right")', 'positions, "left")'),
    "sources start again at a change": ("orders/blended.py", "turn + self._drawn_before[stage][source]", "turn"),
    "the original rank count is ignored": ("sampling/samplers.py", "self._original_ranks or layout", "layout"),
    "the loader begins a sequential pass again": ("loading/loader.py", "batch_sampler._rewinds = False", "pass"),
    "a batch is seeded by one epoch": (
        "loading/_fetching.py",
        "if epoch_at(count - 1) != epoch_at(start):",
        "if False:",
    ),
    "padding keeps its loss": ("loading/_fetching.py", "without_loss(row) if pad else row", "row"),
    "a guessed rank is never looked up again": (
        "ranks.py",
        "_SOURCES.index(found.source) < _SOURCES.index(earlier.source)",
        "True",
    ),
}


def tests_pass(file=None, right="", wrong=""):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("megasamplers", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        if file:
            path = Path(folder, "megasamplers", file)
            if path.read_text().count(right) != 1:
                sys.exit(f"{file} no longer has {right!r} exactly once. Update this script.")
            path.write_text(path.read_text().replace(right, wrong))
        command = [sys.executable, "-m", "pytest", "-x", "-q", "--timeout=60", *TESTS]
        environment = {**os.environ, "MEGASAMPLERS_PEERS": str(ROOT / ".venv/peers")}
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True).returncode == 0


if __name__ == "__main__":
    if not tests_pass():
        sys.exit("The tests fail without any bug put in.")
    missed = 0
    for bug, change in MUTANTS.items():
        survived = tests_pass(*change)
        missed += survived
        print(f"{'MISSED' if survived else 'caught'}  {bug}", flush=True)
    sys.exit(1 if missed else 0)
