"""What NeMo 2's data modules do to a data sampler and to the Trainer, and how that is put right."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class KeptDataSampler:
    """`LightningDataModule.data_sampler`, with one rule: under a Trainer, `keeps(old, new)` may turn down a new one.

    FineTuningDataModule and its kin make a new data sampler in `setup`, before any hook of ours could see the old one.
    """

    def __init__(self, keeps: Callable[[Any, Any], bool]) -> None:
        self._keeps = keeps

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None or "data_sampler" not in vars(module):
            raise AttributeError("data_sampler")
        return vars(module)["data_sampler"]

    def __set__(self, module: Any, new: Any) -> None:
        attached = getattr(module, "trainer", None) is not None
        if not (attached and self._keeps(vars(module).get("data_sampler"), new)):
            vars(module)["data_sampler"] = new

    def __delete__(self, module: Any) -> None:
        del vars(module)["data_sampler"]


def limit_in_whole_steps(trainer: Any, given: int | float, batches_in_step: int) -> int | float:
    """`limit_train_batches` as the callback counts it, in batches of the last global batch size.

    Pretraining modules take a number for steps, and multiply it by the batches in the first step, which a ramp-up
    changes. They turn a fraction into a count of samples.
    """
    if isinstance(given, float) or trainer.fast_dev_run:
        return given
    if hasattr(trainer.datamodule, "reconfigure_limit_batches"):
        return given * batches_in_step
    return given + -given % batches_in_step
