"""Typed Hydra schemas for the `sampler` group. docs/config.md says what each key means."""

from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

Count = int | float | str  # Hydra reads 1e6 as a float, and an environment variable is text.


@dataclass
class _Common:
    name: str = MISSING
    total_samples: Count | None = None
    consumed_samples: Count = 0
    data_parallel_rank: int | None = None
    data_parallel_size: int | None = None

    num_workers: int = 0
    pin_memory: bool = False
    persistent_workers: bool = False
    prefetch_factor: int | None = None
    multiprocessing_context: str | None = None
    timeout: float = 0


@dataclass
class Evaluation(_Common):
    micro_batch_size: Count = MISSING
    global_batch_size: Count | None = None


@dataclass
class _Training(Evaluation):
    rampup_batch_size: Any = None
    step_batch_size_schedule: str | None = None
    seq_length: Count | None = None
    skip_steps: Any = None
    skip_samples: Any = None
    original_data_parallel_size: Count | None = None
    original_micro_batch_size: Count | None = None
    original_global_batch_size: Count | None = None


@dataclass
class Sequential(_Training):
    drop_last: bool = True
    pad_samples_to_global_batch_size: bool = False


@dataclass
class Random(Sequential):
    seed: int = 0


@dataclass
class Vision(Random):
    data_sharding: bool = True


@dataclass
class Shuffled(_Training):
    seed: int = 0
    block_size: Count = 1
    layout: str | None = None


@dataclass
class Blend(Shuffled):
    sizes: Any = None
    weights: Any = None
    changes: Any = None
    order: str = "shuffled"


@dataclass
class TokenBudget(_Common):
    lengths: Any = None
    max_tokens: Count | None = None
    max_sentences: Count | None = None
    required_batch_size_multiple: Count = 1
    shuffle: bool = True
    seed: int = 0
    endless: bool = False
    oversized: str = "raise"
    evaluation: bool = False


SCHEMAS = {
    "sequential": Sequential,
    "random": Random,
    "vision": Vision,
    "batch": Sequential,
    "random_batch": Random,
    "shuffled": Shuffled,
    "evaluation": Evaluation,
    "blend": Blend,
    "token_budget": TokenBudget,
}


def register() -> None:
    for name, schema in SCHEMAS.items():
        ConfigStore.instance().store(name, schema, group="megasamplers_schema", provider="megasamplers")
