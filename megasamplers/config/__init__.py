"""Samplers and loaders from a flat config: `name`, the sampler's arguments, and DataLoader options."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from megasamplers.config.keys import FILE_KEYS
from megasamplers.config.samplers import name_in, refuse_stream, sampler_from
from megasamplers.config.settings import flat_settings
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.options import options_in
from megasamplers.ranks import megatron_state

if TYPE_CHECKING:
    from megasamplers.datasets.protocols import Indexed
    from megasamplers.loading.loader import ResumableLoader
    from megasamplers.sampling.sampler import Sampler

__all__ = ["build_dataloader", "build_sampler"]


def build_sampler(config: Any, total_samples: Any, **overrides: Any) -> Sampler:
    """The sampler that `config` names.

    Args:
        config: As for `build_dataloader`, whose DataLoader options are passed over here.
        total_samples: The size of the dataset, or None if the config says it. It may also be the dataset itself, which
            gives a blend its sizes and a token budget its `lengths`.
        **overrides: Keys that win over the config's.

    Raises:
        SamplerConfigError: For an unknown name or key, with a suggestion if one is near, or for a bad value.

    >>> list(build_sampler({"name": "sequential", "micro_batch_size": 2}, 5))
    [[0, 1], [2, 3]]
    """
    refuse_stream(total_samples, for_loader=False)
    return sampler_from(flat_settings(config, overrides), total_samples)


def build_dataloader(dataset: Indexed | None, config: Any, **overrides: Any) -> ResumableLoader:
    """A ResumableLoader over `dataset`, with the sampler and the DataLoader options that `config` gives.

    Args:
        dataset: Anything that can be indexed. With `name: corpus` and `sources` or `data_path` it is None: the config
            describes the data too. Otherwise None gives None under Megatron, for the ranks that read no data.
        config: A dict, a DictConfig or a dataclass. `name` is `corpus`, `shuffled`, `blend`, `token_budget` or
            `evaluation`, or for NVIDIA's orders `sequential`, `random`, `vision`, `batch` or `random_batch`. The usual
            keys are `micro_batch_size`, `global_batch_size`, `seed`, and DataLoader's options such as `num_workers`.
            docs/config.md lists them all.
        **overrides: Keys that win over the config's. Give `collate_fn` and other functions here.

    Raises:
        SamplerConfigError: For an unknown name or key, a bad value, or a dataset that can't be indexed.

    >>> config = {"name": "sequential", "micro_batch_size": 2}
    >>> loader, resumed = build_dataloader(range(6), config), build_dataloader(range(6), config)
    >>> next(iter(loader)).tolist()
    [0, 1]
    >>> resumed.load_state_dict(loader.state_dict())
    >>> [batch.tolist() for batch in resumed]
    [[2, 3], [4, 5]]
    """
    from megasamplers.loading.loader import ResumableLoader

    settings = flat_settings(config, overrides)
    if dataset is None and FILE_KEYS.isdisjoint(settings) and megatron_state():
        return None  # type: ignore[return-value]  # As Megatron's own builder does, for ranks that read no data.
    options = options_in(settings)
    refuse_stream(dataset, for_loader=True)
    if not hasattr(dataset, "__getitem__") and not (dataset is None and name_in(settings) == "corpus"):
        raise SamplerConfigError(f"The dataset is a {type(dataset).__name__}, which can't be indexed.")
    sampler = sampler_from(settings, dataset)
    rows: Any = getattr(sampler, "corpus", dataset)
    return ResumableLoader(rows, sampler, **options)
