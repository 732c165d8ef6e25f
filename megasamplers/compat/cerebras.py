"""Cerebras' synthetic data processor, over SyntheticDataset."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from megasamplers._values import MAX_GLOBAL_BATCH, flag, number, optional_whole, shown, suggestion, whole
from megasamplers.datasets.spec import load_tree
from megasamplers.datasets.synthetic import SyntheticDataset
from megasamplers.errors import SamplerConfigError

__all__ = ["SyntheticDataProcessor"]

_DEFAULTS: dict[str, Any] = {
    "data_processor": None,
    "synthetic_inputs": None,
    "batch_size": None,
    "num_examples": None,
    "shuffle": False,
    "shuffle_seed": None,
    "sampler": None,
    "batch_sampler": None,
    "num_workers": 0,
    "pin_memory": False,
    "drop_last": False,
    "timeout": 0,
}


class SyntheticDataProcessor:
    """Builds a DataLoader of synthetic samples from a Cerebras `train_input` section. It touches no global RNG.

    Unlike Cerebras' class, it reads dicts of named tensors, and gives the same sample for the same index.

    The section has these keys. `data_processor` is ignored, and any other is ignored with a warning.

    - `synthetic_inputs`: the spec of a SyntheticDataset, which becomes the attribute `dataset`. Required.
    - `batch_size`: required, unless there is a `batch_sampler`.
    - `num_examples`: endless if left out. `shuffle` needs it.
    - `shuffle_seed`: seeds both the samples and their order.
    - `drop_last`, `sampler`, `batch_sampler`, `num_workers`, `pin_memory` and `timeout`: as in DataLoader.

    Args:
        params: A mapping, an OmegaConf node, YAML text or the path of a YAML or JSON file. It is never changed.

    Raises:
        SamplerConfigError: For a bad spec or value, or `drop_last` that leaves no batch.

    >>> params = {"batch_size": 2, "num_examples": 3, "synthetic_inputs": {"x": {"shape": [1], "dtype": "int32"}}}
    >>> [len(batch["x"]) for batch in SyntheticDataProcessor(params).create_dataloader()]
    [2, 1]
    """

    def __init__(self, params: Any) -> None:
        given = _with_defaults(load_tree("params", params))
        if given["synthetic_inputs"] is None:
            raise SamplerConfigError("params lacks synthetic_inputs. Give it the spec of one sample.")
        self._seed = optional_whole("shuffle_seed", given["shuffle_seed"], maximum=2**64 - 1)
        try:
            self.dataset = SyntheticDataset(given["synthetic_inputs"], given["num_examples"], self._seed or 0)
        except SamplerConfigError as error:
            raise SamplerConfigError(re.sub(r"^(One sample of )?spec\b", r"\1synthetic_inputs", str(error))) from None
        self._options: dict[str, Any] = {
            "num_workers": whole("num_workers", given["num_workers"]),
            "pin_memory": flag("pin_memory", given["pin_memory"]),
            "timeout": float(number("timeout", given["timeout"])),
            **self._batching(given),
        }
        timeout = self._options["timeout"]
        if timeout < 0 or (timeout and not self._options["num_workers"]):
            raise SamplerConfigError(f"timeout={timeout} must be 0, or positive with num_workers of at least 1.")

    def create_dataloader(self) -> DataLoader[Any]:
        """A new plain DataLoader over `dataset`."""
        generator = torch.Generator()
        if self._seed is None:
            generator.seed()
        else:
            generator.manual_seed(self._seed)
        return DataLoader(self.dataset, generator=generator, **self._options)

    def _batching(self, given: dict[str, Any]) -> dict[str, Any]:
        shuffle, drop_last = flag("shuffle", given["shuffle"]), flag("drop_last", given["drop_last"])
        samplers = [key for key in ("sampler", "batch_sampler") if given[key] is not None]
        for key in samplers:
            if isinstance(given[key], str) or not hasattr(given[key], "__iter__"):
                raise SamplerConfigError(f"{key}={shown(given[key])} must be a sampler object or a list of indices.")
        if len(orders := samplers + ["shuffle"] * shuffle) > 1:
            raise SamplerConfigError(f"{' and '.join(orders)} each set the order of the samples. Keep one.")
        if "batch_sampler" in samplers:  # It decides batch_size and drop_last.
            return {"batch_sampler": given["batch_sampler"]}
        if given["batch_size"] is None:
            raise SamplerConfigError("params lacks batch_size. Give a positive whole number.")
        size, examples = whole("batch_size", given["batch_size"], 1, MAX_GLOBAL_BATCH), self.dataset.num_examples
        if drop_last and len(self.dataset) < size:
            raise SamplerConfigError(
                f"num_examples={examples} is less than batch_size={size}, so drop_last=True leaves no batch. "
                "Raise num_examples or turn drop_last off."
            )
        if shuffle and examples is None:
            raise SamplerConfigError("shuffle=True can't shuffle endless data. Set num_examples or turn it off.")
        return {"batch_size": size, "shuffle": shuffle, "sampler": given["sampler"], "drop_last": drop_last}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dataset!r}, batch_size={self._options.get('batch_size')})"


def _with_defaults(params: Any) -> dict[str, Any]:
    if not isinstance(params, Mapping):
        raise SamplerConfigError(f"params={shown(params)} must be a mapping with batch_size and synthetic_inputs.")
    for key in params:
        if key not in _DEFAULTS:  # Not an error, because the same section also configures Cerebras' trainer.
            warnings.warn(f"The key {shown(key)} is ignored.{suggestion(str(key), _DEFAULTS)}", stacklevel=3)
    return {key: default if params.get(key) is None else params[key] for key, default in _DEFAULTS.items()}
