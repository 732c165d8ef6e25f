"""Seeds that depend on where a micro-batch lies in the run, and not on which process trains on it."""

from __future__ import annotations

import hashlib
import random
from typing import Any

import numpy as np
import torch


def seed_micro_batch(seed: int, sampler: Any, step_start: int, number: int) -> None:
    """Seeds torch on every device, NumPy and `random` for this rank's micro-batch `number`, from 0, of a step."""
    place_in_step = number * sampler.data_parallel_size + sampler.data_parallel_rank
    digest = hashlib.sha256(f"{seed} {step_start} {place_in_step}".encode()).digest()
    mixed = int.from_bytes(digest[:8], "little")
    torch.manual_seed(mixed)
    np.random.seed(mixed % 2**32)
    random.seed(mixed)
