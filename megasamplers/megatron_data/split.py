"""Megatron's `split`: which documents of a file are for training, validation and testing."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from megasamplers._values import listed, number, shown
from megasamplers.errors import SamplerConfigError

PARTS = ("train", "valid", "test")


def split_ranges(split: Any) -> dict[str, tuple[float, float]]:
    """The parts that have a share, as fractions. Megatron's own steps in floats, so that no document changes sides."""
    words = split.replace("/", ",") if isinstance(split, str) else [split] if np.isscalar(split) else split
    given = [float(number("split", ratio)) for ratio in listed("split", words)]
    ratios = np.array(given + [0] * (3 - len(given)), np.float64)
    if len(ratios) > 3 or ratios.min() < 0 or not 0 < ratios.sum() < np.inf:
        raise SamplerConfigError(f'split={shown(split)} must be the shares of train, valid and test, like "969,30,1".')
    edges = pairwise([0.0, *accumulate((ratios / ratios.sum()).tolist())])
    return {part: ends for part, ends, ratio in zip(PARTS, edges, ratios, strict=True) if ratio}
