"""What the ranks really loaded. Each appends a line for every step to a file of its own in the launch's folder."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Row(NamedTuple):
    """A sample of a corpus. It is read back as a plain tuple."""

    shard: str
    epoch: int  # Of that shard.
    start: int  # Where it begins in what that epoch's rows are cut from, in tokens.
    tokens: int
    digest: str  # Of the tokens, labels, masks and positions that reached the model.
    ranges: Sequence[tuple[int, int]]  # Where its tokens lie, if that is known.


class Step(NamedTuple):
    number: int
    samples: list[Any]  # Indices or tuples, without padding.
    loss: float


def append_step(folder: Path, rank: int, step: Step) -> None:
    with (folder / f"rank-{rank}.jsonl").open("a") as file:
        file.write(json.dumps(step) + "\n")


def count_steps(folder: Path, ranks: int) -> int:
    return min(len(_lines(folder, rank)) for rank in range(ranks))


def read_steps(folder: Path, ranks: int) -> list[Step]:
    """The steps that every rank has finished, each with the samples of all ranks, sorted."""
    by_rank = [[Step(*json.loads(line)) for line in _lines(folder, rank)] for rank in range(ranks)]
    return [
        shares[0]._replace(samples=sorted(_hashable(sample) for share in shares for sample in share.samples))
        for shares in zip(*by_rank, strict=False)
    ]


def _hashable(sample: Any) -> Any:
    return tuple(map(_hashable, sample)) if isinstance(sample, list) else sample


def _lines(folder: Path, rank: int) -> list[str]:
    path = folder / f"rank-{rank}.jsonl"
    return path.read_text().split("\n")[:-1] if path.exists() else []  # What follows the last line end is unfinished.
