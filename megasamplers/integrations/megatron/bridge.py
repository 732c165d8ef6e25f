"""Where megasamplers enters Megatron Bridge's `pretrain()`. Bridge itself saves what has a `save_state`."""

from __future__ import annotations

import inspect
import io
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
import yaml

from megasamplers._values import whole
from megasamplers.config.megatron import Job, bridge_job
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.megatron.datasets import build_datasets
from megasamplers.integrations.megatron.external import ExternalIterator, forgotten_resume
from megasamplers.integrations.megatron.on_demand import on_demand
from megasamplers.integrations.megatron.patching import require, unknown_version, wrap
from megasamplers.integrations.megatron.refusals import Refusals
from megasamplers.integrations.megatron.saved import Saved
from megasamplers.integrations.megatron.training import TrainingData

Stock = Callable[..., Any]

_CHECKPOINTS = ("", "non_persistent/")  # Where in the folder of a run Bridge puts them.


class Bridge:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._refusals = Refusals()
        self._loaders: Any = None
        self._train_state: Any = None
        self._job: Job | None = None  # While the iterators are being built, as are the next two.
        self._training_set: Any = None
        self._data: TrainingData | None = None

    def patch_loaders(self, loaders: ModuleType) -> None:
        builders = "build_train_valid_test_datasets build_pretraining_data_loader"
        provider = "build_train_valid_test_datasets_provider"
        require(loaders, "get_train_valid_test_num_samples", "cfg")
        require(loaders, "setup_data_iterators", calls="build_train_valid_test_data_iterators")
        require(loaders, "build_train_valid_test_data_iterators", f"cfg train_state {provider} dp_group ...")
        require(loaders, "build_train_valid_test_data_loaders", calls=builders)
        require(loaders, "build_train_valid_test_datasets", f"cfg {provider}")
        require(loaders, "build_pretraining_data_loader", "dataset consumed_samples dataloader_type ...")
        self._loaders = loaders
        wrap(loaders, "build_train_valid_test_data_iterators", self._build_iterators)
        wrap(loaders, "build_train_valid_test_datasets", self._build_datasets)
        wrap(loaders, "build_pretraining_data_loader", self._build_loader)

    def patch_restore(self, module: ModuleType) -> None:
        require(module, "maybe_load_dataloader_state", "train_iterator iteration dataloader_load_path ...")
        wrap(module, "maybe_load_dataloader_state", self._restore)

    def patch_setup(self, setup: ModuleType) -> None:
        if self._loaders is None:
            raise unknown_version("Bridge doesn't build its loaders in megatron.bridge.data.loaders")
        require(setup, "setup", calls="setup_data_iterators maybe_load_dataloader_state")
        self.patch_restore(setup)
        wrap(setup, "maybe_load_dataloader_state", self._restore_on_all_ranks)

    def patch_train(self, train: ModuleType) -> None:
        require(train, "train_step")
        wrap(train, "train_step", self._step)

    def _step(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        if self._train_state is not None:
            self._refusals.check_step(self._train_state.consumed_train_samples)
        return stock(*arguments, **keywords)

    def _build_iterators(self, stock: Stock, cfg: Any, train_state: Any, *others: Any, **keywords: Any) -> Any:
        if self._settings.get("log_sources"):
            raise SamplerConfigError("log_sources is for Megatron-LM's loop, and not Bridge's. Give log_sources=false.")
        size = inspect.signature(stock).bind(cfg, train_state, *others, **keywords).arguments["dp_group"].size()
        job = bridge_job(cfg, train_state.step, train_state.consumed_train_samples, size)
        validated = {"consumed_valid_samples": train_state.consumed_valid_samples}
        self._job, self._data = replace(job, arguments={**job.arguments, **validated}), None
        self._train_state = train_state
        try:
            with self._refusals.shared():
                iterators = stock(cfg, train_state, *others, **keywords)
                self._refusals.end = self._data.end if self._data else None
        finally:
            self._job = None
        if self._data and cfg.dataset.dataloader_type != "external":
            iterators[0].iterable = _Saving(self._data, train_state)  # In place of a generator that would hide it.
        return iterators

    def _build_datasets(self, stock: Stock, cfg: Any, build_train_valid_test_datasets_provider: Stock) -> Any:
        provider = build_train_valid_test_datasets_provider
        if self._job is None:
            return stock(cfg, provider)
        build = partial(
            build_datasets,
            self._job,
            self._settings,
            Saved(),
            lambda change: stock(cfg, lambda sizes, config: provider(change(sizes), config)),
            lambda: self._loaders.get_train_valid_test_num_samples(cfg),
            lambda: cfg.dataset.tokenizer,
        )
        datasets = self._refusals.held(build, (None, None, None))
        self._training_set = datasets[0]
        return datasets

    def _build_loader(self, stock: Stock, dataset: Any, consumed_samples: int, *others: Any, **keywords: Any) -> Any:
        if dataset is None or dataset is not self._training_set or self._job is None:
            return on_demand(stock(dataset, consumed_samples, *others, **keywords), self._settings)
        self._training_set = None
        self._data = TrainingData(dataset, self._job, self._settings, stock(dataset, 0, *others, **keywords))
        if self._job["dataloader_type"] == "external":
            return dataset
        if self._job.position:  # Bridge restores later.
            return self._data
        return self._refusals.held(partial(self._data.start, Saved()), None)

    def _restore_on_all_ranks(self, restore: Stock, *arguments: Any, **keywords: Any) -> None:
        with self._refusals.shared():
            self._refusals.held(partial(restore, *arguments, **keywords), None)
            self._refusals.end = self._data.end if self._data else None

    def _restore(
        self, stock: Stock, train_iterator: Any, iteration: int, dataloader_load_path: Any = None, **keywords: Any
    ) -> None:
        """Bridge wants a file for each of today's ranks. Ours are all alike, so the first rank's serves for any."""
        iterable = getattr(train_iterator, "iterable", None)
        if not isinstance(iterable, _Saving | ExternalIterator):
            return stock(train_iterator, iteration, dataloader_load_path, **keywords)
        folder, name = str(dataloader_load_path or "").rstrip("/"), f"iter_{iteration:07d}"
        if folder and (state := _read(f"{folder}/{name}/train_dataloader_dprank000.pt")):
            iterable.restore_state(torch.load(io.BytesIO(state), weights_only=True)["dataloader_state_dict"])
        elif isinstance(iterable, _Saving):
            files = (f"{folder.rpartition('/')[0] or '.'}/{under}{name}/run_config.yaml" for under in _CHECKPOINTS)
            config = folder and next(filter(None, map(_read, files)), None)
            iterable.take_over(yaml.safe_load(config) if config else None)
        elif iterable.loader.consumed_samples == 0:
            raise forgotten_resume(iteration)
        return None


def _read(path: str) -> bytes | None:
    """Bridge's paths may be those of its multi-storage client."""
    storage = getattr(sys.modules.get("megatron.core.msc_utils"), "MultiStorageClientFeature", None)
    opener = storage.import_package().open if storage and storage.is_enabled() else open
    try:
        with opener(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


class _Saving(Iterator[Any]):
    """The training data with the methods by which Bridge saves and restores."""

    is_save_state_rank_independent = True

    def __init__(self, data: TrainingData, train_state: Any) -> None:
        self._data, self._train_state = data, train_state

    def __next__(self) -> Any:
        if not self._data.loader_is_built:
            self.take_over(None)
        return next(self._data)

    def save_state(self) -> dict[str, Any] | None:
        if not self._data.loader_is_built:
            self.take_over(None)
        return self._data.record(self._train_state.consumed_train_samples)

    def restore_state(self, state: dict[str, Any]) -> None:
        self._data.start(Saved(state))

    def take_over(self, config: Any) -> None:
        """Goes on from a checkpoint of stock Bridge, whose config has all but the number of ranks."""
        job, given = self._data.job, self._data.settings.get("original_data_parallel_size")
        ranks = job.data_parallel_size if given is None else whole("original_data_parallel_size", given, 1)
        stock = config and bridge_job(config, job.iteration, job.position, ranks)
        self._data.start(Saved(None, stock, has_ranks=given is not None))
