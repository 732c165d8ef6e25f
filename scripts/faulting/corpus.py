"""Kills on a corpus of shards, with edits between them. Only the tokens are judged, and each is unique."""

from __future__ import annotations

import gc
import multiprocessing
import random
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from faulting.loaders import Kill, Loaders, Rows
from faulting.runs import Layout
from megasamplers.corpus.account import standing
from megasamplers.rehearse.launch import RunFailedError
from tests.support.bucket import Bucket
from tests.support.lives import LENGTHS, STEP, Life, WrongTokensError
from tests.support.shards import APART

KILLS_IN_A_RUN = 50  # State grows with each edit, and so would the cost of a kill.
DRIFT = 4  # Rows by which a source may miss its share.
FAULTS = 0.05  # The share of the bucket's answers that are a 503, a reset or a cut body.
REPORT = """\
{kills} kills: {in_write} in a checkpoint write, {ranks} on several ranks, {workers} with workers, {bucket} on a bucket
shards: {added} added, {removed} removed, {back} brought back, {regrouped} regrouped, {converted} converted
{lengths} new lengths, {weights} new weights, {skipped} steps skipped
{tokens} tokens, {packed} of them packed, in {epochs} epochs of a shard"""


class Listing(NamedTuple):
    """What a restart can't change while a skip is still to come."""

    shards: dict[int, tuple[str | None, str]]  # The source and format of each.
    weights: dict[str, int]
    length: int
    prefixes: dict[str, str] | None  # Their URLs. Behind one, a prefix is a shard, so a move regroups it.

    @classmethod
    def of(cls, life: Life) -> Listing:
        shards = {number: (shard.source, shard.format) for number, shard in life.shards.items()}
        return cls(shards, life.weights, life.length, life.urls if life.as_prefixes else None)

    def edits_since(self, before: Listing) -> Counter[str]:
        edits = Counter(lengths=self.length != before.length, weights=self.weights != before.weights)
        for number, (source, format) in self.shards.items():
            if number not in before.shards:
                edits["added"] += bool(source)
            elif source != (earlier := before.shards[number])[0]:
                edits["removed" if not source else "regrouped" if earlier[0] else "back"] += 1
            else:
                edits["converted"] += bool(source) and format != earlier[1]
        return edits


class EditedRun:
    """One run through its launches. The ledger gets only what a checkpoint has made final."""

    def __init__(self, number: int, options: Any, bucket: Bucket, sleep: Callable[[float], None]) -> None:
        self.bucket, self.sleep, self.bare_count = bucket, sleep, options.bare_count
        self.seed, self.counts = options.seed * 10**6 + number, Counter[str]()
        self.life = Life(bucket.folder, self.seed, is_packed=number % 5 == 1)
        self.checkpoint = bucket.folder / f"checkpoint-{number}.json"
        self.step, self.saved = 0, Listing.of(self.life)  # Those of the checkpoint.
        self.ahead: list[Rows] = []  # What killed launches loaded after it, if nothing has been edited since.
        self.skips: list[tuple[int, int]] = []
        self.skipped: list[Rows] = []  # The steps of a skip that no checkpoint is past yet.
        self.behind = Counter[str]()  # The rows that the weights have asked of each source, less those it gave.

    def kill_once(self, number: int) -> None:
        self.life.random.seed(f"{self.seed} {number}")  # How far the last launch got mustn't move the whole plan.
        rng, urls = self.life.random, {}
        kill, layout = Kill.draw(rng, in_write=number % 3 == 0), Layout.draw_mostly_small(rng)
        if number % 50 == 10:
            url = self.bucket.http if self.seed % 3 else self.bucket.s3
            urls = dict.fromkeys(rng.sample("abc", rng.randint(1, 3)), url)
        if not (self.skipped and self.life.as_prefixes):
            self.life.urls = urls
        self._edit(rng)
        requests = self.bucket.state.requests
        self._launch(kill, layout, rng.randint(1, 2))
        self.counts.update(
            kills=1,
            in_write=kill.written is not None,
            bucket=bool(self.life.urls) and self.bucket.state.requests > requests,
        )
        self.counts.update(ranks=layout.ranks > 1, workers=layout.num_workers > 0)

    def _edit(self, rng: random.Random) -> None:
        if self.skipped:
            return
        # Only steps that a killed launch has loaded are skipped, so their tokens are known without asking the order.
        if rng.random() < 0.25 and self.ahead and self.step and Listing.of(self.life) == self.saved:
            count, start = rng.randint(1, 2), (self.step + self.counts["skipped"]) * STEP
            self.skipped, self.ahead = self.ahead[:count], self.ahead[count:]
            self.skips.append((start, start + len(self.skipped) * STEP))
            return
        for _ in range(rng.randrange(5)):
            self.life.edit()
        if Listing.of(self.life) != self.saved:
            self.ahead = []

    def _launch(self, kill: Kill, layout: Layout, checkpoint_every: int) -> None:
        config = self.life.config() | {"skip_samples": self.skips}
        if self.life.is_packed:
            config |= {"layout": self.life.random.choice(("balanced", "mixed")), "hidden_size": 8}
        loaders = Loaders(config, layout, self.checkpoint, checkpoint_every, self.bare_count)
        steps = loaders.run_until(kill, self.sleep)
        if final := loaders.saved()["step"] - self.step:
            self._commit([*self.skipped, *steps[:final]])
            self.counts["skipped"] += len(self.skipped)
            self.step, self.skipped, self.ahead = self.step + final, [], steps[final:]

    def _commit(self, steps: list[Rows]) -> None:
        life, listing = self.life, Listing.of(self.life)
        if listing.weights != self.saved.weights or life.as_prefixes:
            self.behind.clear()
        self.counts += listing.edits_since(self.saved)
        self.saved = listing
        for rows in steps:
            self.counts["tokens"] += sum(map(len, rows))
            if life.is_packed:
                self.counts["packed"] += sum(map(len, rows))
                life.take_in_any_order(rows)
                continue
            for row in rows:
                life.take(row)
            if not life.as_prefixes:
                self._check_shares(rows)

    def _check_shares(self, rows: Rows) -> None:
        weights, given = self.life.weights, Counter(self.life.shards[row[0] // APART].source for row in rows)
        for name, weight in weights.items():
            self.behind[name] += STEP * weight / sum(weights.values()) - given[name]
            if abs(self.behind[name]) > DRIFT or (given[name] and not weight):
                raise WrongTokensError(f"source {name} is {self.behind[name]:.1f} rows behind its weight")

    def finish(self) -> None:
        """A lost token shows when its epoch ends, so every shard comes back and goes on into its next."""
        life, layout = self.life, Layout(1, STEP, 0)
        self._launch(Kill(2, 0), layout, 1)  # Past any skip.
        life.weights, life.as_prefixes, life.urls = dict.fromkeys("abc", 1), False, {}
        life.length = life.length if life.is_packed else max(LENGTHS)
        for shard in life.shards.values():
            shard.source = shard.source or life.random.choice("abc")
        epochs, counts = {number: shard.epoch for number, shard in life.shards.items()}, self.counts.copy()
        while any(shard.epoch == epochs[number] for number, shard in life.shards.items()):
            self._launch(Kill(41, 0), layout, 20)
        counts["tokens"], counts["packed"] = self.counts["tokens"], self.counts["packed"]
        self.counts = counts + Counter(epochs=sum(shard.epoch - 1 for shard in life.shards.values()))


def _run_some(
    runs: list[tuple[int, int]], options: Any, folder: Path, sleep: Callable[[float], None], results: Any
) -> None:
    """Each run is its number and its kills."""
    folder.mkdir()
    with Bucket(folder, faults=FAULTS) as bucket:
        _warm_up(folder)
        lanes = standing.LANES
        for number, kills in runs:
            standing.LANES = 8 if number % 4 < 3 else lanes  # So that small sources have lanes, as large ones do.
            run, kill = EditedRun(number, options, bucket, sleep), 0
            try:
                for kill in range(1, kills + 1):
                    run.kill_once(kill)
                run.finish()
            except (WrongTokensError, RunFailedError) as error:
                sys.exit(f"error: run {number}, kill {kill}: {error}")
            print(f"run {number}: {kills} kills in {run.step} steps", flush=True)
            results.put(run.counts)


def _warm_up(folder: Path) -> None:
    """Every rank would otherwise import all this again."""
    import fsspec.implementations.http  # noqa: F401
    import s3fs  # noqa: F401

    for is_packed in (False, True):
        config = Life(folder, 0, is_packed).config()
        _, loader = next(Loaders(config, Layout(1, 1, 0), folder / "none", 1, False).steps_of(0))
        loader.load_state_dict(loader.state_dict())
    gc.freeze()  # Or a rank's first collection would copy all of this process's objects.


def check_corpus(options: Any, folder: Path, sleep: Callable[[float], None]) -> bool:
    count = max(-(-options.kills // KILLS_IN_A_RUN), min(options.kills, 2))
    runs = [(number, len(range(number, options.kills, count))) for number in range(count)]
    context, counts, jobs = multiprocessing.get_context("fork"), Counter[str](), min(options.jobs, count)
    results, running = context.SimpleQueue(), []
    try:
        for job in range(jobs):
            arguments = runs[job::jobs], options, folder / str(job), sleep, results
            (process := context.Process(target=_run_some, args=arguments)).start()
            running.append(process)
        while counts["kills"] < options.kills:
            sleep(0.1)
            if any(process.exitcode for process in running):
                return False
            while not results.empty():
                counts += results.get()
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.join()
    print(REPORT.format_map(counts), "No token came early, and none was lost.", sep="\n")
    return True
