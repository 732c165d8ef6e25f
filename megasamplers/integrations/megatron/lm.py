"""Where megasamplers enters Megatron-LM's `pretrain()`: at the datasets, the loaders, and a checkpoint's two ends."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist

from megasamplers.compat.megatron_lm import build_pretraining_data_loader
from megasamplers.config.megatron import RECORD, Job
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.megatron.datasets import build_datasets
from megasamplers.integrations.megatron.on_demand import on_demand
from megasamplers.integrations.megatron.patching import require, unknown_version, wrap
from megasamplers.integrations.megatron.refusals import Refusals
from megasamplers.integrations.megatron.saved import Saved
from megasamplers.integrations.megatron.training import TrainingData
from megasamplers.megatron_data.arguments import checkpoint_time, list_file

Stock = Callable[..., Any]


class MegatronLM:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._refusals = Refusals()
        self._saved_arguments: dict[str, Any] | None = None
        self._training_set: Any = None  # From when it is built until its loader is.
        self._data: TrainingData | None = None  # Of any virtual stage, because all have the same state.

    def patch(self, package: ModuleType) -> None:
        training, checkpointing = (
            sys.modules.get(f"{package.__name__}.{name}") for name in ("training", "checkpointing")
        )
        if not (training and checkpointing):
            raise unknown_version("megatron.training doesn't import its modules training and checkpointing")
        builders = "build_train_valid_test_datasets build_pretraining_data_loader"
        require(training, "get_args")
        require(training, "get_train_valid_test_num_samples")
        require(training, "build_train_valid_test_data_loaders", calls=builders)
        require(training, "build_train_valid_test_data_iterators", calls="build_train_valid_test_data_loaders")
        require(training, "train_step")
        require(training, "build_pretraining_data_loader", "dataset consumed_samples")
        require(training, "build_train_valid_test_datasets", "build_train_valid_test_datasets_provider ...")
        require(training, "save_checkpoint_and_time", calls="save_checkpoint")
        require(checkpointing, "save_checkpoint", "iteration ...")
        require(checkpointing, "load_checkpoint", calls="check_checkpoint_args")
        require(checkpointing, "check_checkpoint_args", "checkpoint_args ...")
        self._training: Any = training
        wrap(training, "build_train_valid_test_data_loaders", self._build_loaders)
        wrap(training, "train_step", self._step)
        wrap(training, "build_train_valid_test_datasets", self._build_datasets)
        wrap(training, "build_pretraining_data_loader", self._build_loader)
        wrap(checkpointing, "check_checkpoint_args", self._note_checkpoint)
        for module in (training, checkpointing):
            wrap(module, "save_checkpoint", self._save)

    def _job(self) -> Job:
        args = self._training.get_args()
        return Job.of(vars(args), args.iteration, corpus=self._settings.get("name") == "corpus")

    def _saved(self, job: Job) -> Saved:
        if self._saved_arguments is None:
            return Saved()
        record, stock = self._saved_arguments.get(RECORD), Job.of(self._saved_arguments, job.iteration, corpus=False)
        if record is None and list_file(stock.arguments):
            roots = (job["load"], f"{job['load']}/non_persistent", job["non_persistent_global_ckpt_dir"])
            folders = (Path(f"{root}/iter_{job.iteration:07d}") for root in roots if root)
            stock = replace(stock, saved_at=checkpoint_time(folders))
        return Saved(record, stock)

    def _note_checkpoint(self, stock: Stock, checkpoint_args: Any, *others: Any, **keywords: Any) -> Any:
        """Megatron calls this on every rank, except under --finetune."""
        self._saved_arguments = dict(vars(checkpoint_args))
        # A job that only converts the checkpoint saves it again before there is any loader.
        setattr(self._training.get_args(), RECORD, self._saved_arguments.get(RECORD))
        return stock(checkpoint_args, *others, **keywords)

    def _build_loaders(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        with self._refusals.shared():
            loaders = stock(*arguments, **keywords)
            self._refusals.end = self._data.end if self._data else None
            self._refusals.held(partial(self._check_validation, loaders[1]), None)
        return loaders

    def _check_validation(self, loaders: Any) -> None:
        """Megatron would train until its first validation, and fail there. Each rank has all parts of a corpus."""
        if self._settings.get("name") == "corpus" and loaders == [None] and self._training.get_args().do_valid:
            raise SamplerConfigError(
                "Megatron is to validate, but no data is held out for that.\nGive a split with a second share, such "
                "as split=969,30,1, or --valid-data-path, or else --eval-iters 0."
            )

    def _step(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        self._refusals.check_step(self._training.get_args().consumed_train_samples)
        return stock(*arguments, **keywords)

    def _build_datasets(self, stock: Stock, provider: Callable[..., Any], *others: Any, **keywords: Any) -> Any:
        job = self._job()
        build = partial(
            build_datasets,
            job,
            self._settings,
            self._saved(job),
            lambda change: stock(lambda sizes: provider(change(sizes)), *others, **keywords),
            self._training.get_train_valid_test_num_samples,
            lambda: sys.modules["megatron.training"].get_tokenizer(),
        )
        datasets = self._refusals.held(build, (None, None, None))
        self._training_set = None if job["skip_train"] else datasets[0]
        return datasets

    def _build_loader(self, stock: Stock, dataset: Any, consumed_samples: int) -> Any:
        if dataset is None:
            return None
        job = self._job()
        if dataset is self._training_set:
            self._training_set = None
            later_stage = self._data is not None and self._data.job.iteration == job.iteration
            self._data = TrainingData(dataset, job, self._settings, stock(dataset, 0))
            return self._refusals.held(partial(self._data.start, self._saved(job), quiet=later_stage), None)
        began = self._data.validation_layout if self._data else None
        if (
            job["dataloader_type"] != "cyclic"
            or job["full_validation"]
            or began in (None, job.validation_layout)
            or not len(dataset)
        ):
            return on_demand(stock(dataset, consumed_samples), self._settings)
        originals = dict(zip(("original_micro_batch_size", "original_data_parallel_size"), began or (), strict=True))
        return build_pretraining_data_loader(dataset, consumed_samples, **originals)

    def _save(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        """The count is Megatron's: when it saves in order to rerun a step, the loader has already read that step."""
        args = self._training.get_args()
        record = [getattr(args, RECORD, None)]
        if self._data and dist.get_rank() == 0:
            record = [self._data.record(args.consumed_train_samples)]
        # Most ranks have no dataset, but each may write the file that another layout reads the arguments from.
        dist.broadcast_object_list(record, src=0)
        setattr(args, RECORD, record[0])
        return stock(*arguments, **keywords)
