"""Kills on a packed, blended corpus, with edits between them, and a judge that knows nothing about the order.

Every token occurs once in the data, so counting the tokens that reached the model is enough.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from faulting.runs import TOLERANCE, Layout, RestartedRun
from megasamplers.rehearse.job import Job
from megasamplers.rehearse.records import Step
from megasamplers.rehearse.report import compare
from megasamplers.rehearse.sources import MarkedCorpus, write_pair

SEQ_LENGTH, GLOBAL_BATCH = 16, 12
DOCUMENTS = {"web": 200, "code": 120, "books": 70, "wiki": 40, "tiny": 9}  # The last has fewer rows than a step.
SPACE = 10**5  # Source n has the tokens from n x SPACE on.
DRIFT = 3  # Rows by which a source may miss its share. A mix of five rounds three times, each by less than a row.


class TokenCorpus(MarkedCorpus):
    def rows_in(self, micro_batch: Mapping[str, Any]) -> Iterator[Any]:
        """Ranks record the tokens themselves."""
        return (row.tolist() for row in micro_batch["tokens"][0].split(micro_batch["length"].tolist()))


class Ledger:
    """A source of N tokens that has given T must have given each of them T / N times, rounded down or up."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.uses = [np.zeros(size, np.int64) for size in sizes]
        self.repeated: set[tuple[int, int]] = set()
        self.lost: set[tuple[int, int]] = set()
        self.shares: dict[str, Fraction] = {}
        self.behind: list[Fraction] = []  # The rows that those shares have asked of each source, less those it gave.
        self.drift = 0.0

    def enter(self, rows: Sequence[Sequence[int]], weights: Mapping[str, int]) -> None:
        sources, tokens = np.divmod(np.concatenate(rows), SPACE)
        given = Counter(row[0] // SPACE for row in rows)
        if (shares := _shares(weights)) != self.shares:
            self.shares, self.behind = shares, [Fraction()] * len(DOCUMENTS)
        for source, (name, uses) in enumerate(zip(DOCUMENTS, self.uses, strict=True)):
            np.add.at(uses, tokens[sources == source], 1)
            epochs, rest = divmod(int(uses.sum()), len(uses))
            self.repeated |= {(source, token) for token in np.flatnonzero(uses > epochs + bool(rest))}
            self.lost |= {(source, token) for token in np.flatnonzero(uses < epochs)}
            self.behind[source] += GLOBAL_BATCH * shares.get(name, 0) - given[source]
            if given[source] and name not in shares:
                self.drift = math.inf
        self.drift = max(self.drift, *(abs(float(rows)) for rows in self.behind))


@dataclass(frozen=True)
class Config:
    """What a user would edit between two launches."""

    weights: dict[str, int]  # In the order of data_path.
    layout: str = "balanced"
    skips: tuple[tuple[int, int], ...] = ()
    skipped: list[Step] = field(default_factory=list)  # What the latest skip holds, until a checkpoint is past it.


class History:
    """What the checkpoint has made final. An edit that no checkpoint followed has left no trace, and is dropped."""

    def __init__(self, folder: Path, bare_count: bool) -> None:
        self.folder, self.bare_count, self.sizes, rng = folder, bare_count, [], np.random.default_rng(0)
        for number, (name, count) in enumerate(DOCUMENTS.items()):
            ends = np.cumsum(rng.integers(2, SEQ_LENGTH + 1, count))
            write_pair(folder / name, np.split(number * SPACE + np.arange(ends[-1]), ends[:-1]))
            self.sizes.append(int(ends[-1]))
        self.config, self.ledger = Config({"web": 5, "code": 3, "tiny": 1}), Ledger(self.sizes)
        self.position = 0  # In rows, with the skipped ones.
        self.mixes: dict[int, dict[str, int]] = {}
        self.sources: dict[str, int] = {}  # All that were ever listed, in the order in which they came.
        self.counts: Counter[str] = Counter()

    def job(self, config: Config, **more: Any) -> Job:
        data_path = {str(self.folder / name): weight for name, weight in config.weights.items()}
        sampler = {"name": "corpus", "global_batch_size": GLOBAL_BATCH, "multiprocessing_context": "fork"}
        sampler |= {"layout": config.layout, "hidden_size": 8, "skip_samples": config.skips, **more}
        corpus = {"data_path": data_path, "seq_length": SEQ_LENGTH, "packing": "best_fit"}
        return Job(corpus, sampler, steps=2**40, checkpoint_every=2**40, bare_count=self.bare_count)

    def next_config(self, rng: random.Random, seen: list[Step]) -> tuple[Config, str]:
        """`seen` is what came after the checkpoint under today's mix. Only that is skipped, so its tokens are known."""
        config = replace(self.config, layout=rng.choice(("balanced", "mixed")))
        kind, count, names = (
            rng.random(),
            rng.randint(1, 2),
            rng.sample(list(DOCUMENTS), rng.randint(1, len(DOCUMENTS))),
        )
        if kind < 0.3:
            names = list(config.weights)
        elif kind >= 0.6 and seen:
            skip = self.position, self.position + len(seen[:count]) * GLOBAL_BATCH
            return replace(config, skips=(*config.skips, skip), skipped=seen[:count]), f"skip {skip}"
        elif kind >= 0.6:
            return config, "no edit"
        weights = {name: rng.randint(0 if place else 1, 9) for place, name in enumerate(names)}
        return replace(config, weights=weights), f"weights {weights}"

    def commit(self, config: Config, steps: Sequence[Step]) -> None:
        if not self.mixes or _shares(config.weights) != _shares(self.config.weights):
            self.mixes[self.position] = config.weights
        self.counts["sources"] += bool(self.sources) and config.weights.keys() != self.config.weights.keys()
        self.counts["skipped"] += len(config.skipped)
        for step in (*config.skipped, *steps):
            self.ledger.enter(step.samples, config.weights)
            self.position += GLOBAL_BATCH
        self.sources |= dict.fromkeys(config.weights, 0)
        self.config = replace(config, skipped=[])

    def has_every_edit(self) -> bool:
        return len(self.mixes) > 1 and self.counts["sources"] > 0 and self.counts["skipped"] > 0

    def unbroken_job(self) -> Job:
        """One config that holds the whole history, and so needs no restart."""
        (_, first), *later = self.mixes.items()
        return self.job(replace(self.config, weights=self.sources | first), changes=later)


def _shares(weights: Mapping[str, int]) -> dict[str, Fraction]:
    return {name: Fraction(weight, sum(weights.values())) for name, weight in weights.items() if weight}


def _open(arguments: Mapping[str, Any]) -> TokenCorpus:
    return TokenCorpus.from_data_path(**arguments)


def check_corpus(options: Any, folder: Path, sleep: Callable[[float], None]) -> bool:
    rng, history = random.Random(options.seed), History(folder, options.bare_count)
    run, seen = RestartedRun(history.job(history.config), folder / "interrupted", sleep, _open), []
    kill = 0
    while kill < options.kills or not history.has_every_edit():  # A short run mustn't pass for want of an edit.
        kill += 1
        layout, done = Layout.draw_mostly_small(rng), len(run.steps)
        config, edit = history.next_config(rng, seen)
        run.job = history.job(config)
        moment = run.kill_once(layout, rng, in_write=kill % 3 == 0, most_steps=4)
        if len(run.steps) > done:
            history.commit(config, run.steps[done:])
            seen = run.lost
        print(
            f"kill {kill}: {layout} {config.layout}, {edit}, {moment}; the checkpoint is of step {len(run.steps)}",
            flush=True,
        )

    # A lost token shows when its source's epoch ends, so every source now goes through two more.
    config, done = replace(history.config, weights=dict(DOCUMENTS)), len(run.steps)
    run.job = history.job(config)
    steps = done + 2 * len(_open(run.job.corpus)) // GLOBAL_BATCH + 1
    weights = run.finish(Layout.draw(rng), steps)
    history.commit(config, run.steps[done:])
    unbroken = RestartedRun(history.unbroken_job(), folder / "unbroken", sleep, _open)
    expected_weights = unbroken.finish(Layout(1, 6, 0), steps)
    found, ledger, counts = (
        compare(unbroken.steps, run.steps, expected_weights, weights),
        history.ledger,
        history.counts,
    )
    tokens = sum(len(row) for step in run.steps for row in step.samples)
    print(f"{kill} kills in {steps} steps, which are {tokens:,} tokens")
    edits = f"{len(history.mixes) - 1} edits to the weights, {counts['sources']} to the list of sources"
    print(f"{edits}; {counts['skipped']} steps skipped")
    print(f"tokens repeated    {len(ledger.repeated)}\ntokens lost        {len(ledger.lost)}")
    print(f"drift from weights {ledger.drift:.1f} rows")
    print(f"steps that differ  {len(found.differing_steps)}\nweight difference  {found.weight_difference:.1e}")
    return not ledger.repeated and not ledger.lost and ledger.drift < DRIFT and found.within(TOLERANCE)
