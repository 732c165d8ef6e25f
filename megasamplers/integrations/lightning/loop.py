"""All that touches Lightning's private state: the fit loop's counters, its data fetcher, and their checkpoint keys.

Lightning counts in per-rank batches, and its logic for restarts differs from release to release. So none of that logic
is used. To Lightning a resumed epoch is a new one, whose counters are moved forward before its first batch.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from megasamplers.errors import SamplerConfigError, StateMismatchError

_COUNTERS = ("ready", "started", "processed", "completed")
_WRAPPED = ("on_run_start", "on_advance_end")
_PROGRESS = ("epoch_progress", "epoch_loop.batch_progress")
_OPTIMIZER_STEPS = "epoch_loop.automatic_optimization.optim_progress.optimizer.step.current"
_NEEDED = (
    *(f"fit_loop.{name}.{span}.{count}" for name in _PROGRESS for span in ("total", "current") for count in _COUNTERS),
    *(f"fit_loop._data_fetcher.{name}" for name in ("iterator", "fetched", "length", "done")),
    *(f"fit_loop.epoch_loop.{name}" for name in (*_WRAPPED, "update_lr_schedulers", "batch_progress.is_last_batch")),
    *(f"fit_loop.{loop}_restarting" for loop in ("", "epoch_loop.", "epoch_loop.val_loop.")),
    *(f"fit_loop.{_OPTIMIZER_STEPS}.completed", "fit_loop.max_batches", "_logger_connector._callback_metrics"),
)
_TESTED = "megasamplers is tested with Lightning 2.4.0 and 2.6.6: use one of those, or upgrade megasamplers."


def _find(root: Any, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        raise SamplerConfigError(f"This Lightning's loops are of an unknown shape: no {path}.\n{_TESTED}") from None


def splits_by_rank(trainer: Any) -> bool:
    """Whether Lightning will try to put a DistributedSampler into each loader."""
    return all(
        _find(trainer, f"_accelerator_connector.{name}") for name in ("use_distributed_sampler", "is_distributed")
    )


def stop_splitting_by_rank(trainer: Any) -> None:
    _find(trainer, "_accelerator_connector").use_distributed_sampler = False


def mesh_of(trainer: Any) -> Any:
    """The strategy's DeviceMesh, or None. The public property raises if there is none yet."""
    return getattr(trainer.strategy, "_device_mesh", None)


def takes_iterator(trainer: Any) -> bool:
    """Whether `training_step` loads its own batches. Under NeMo 2's MegatronStrategy its signature doesn't say so."""
    if (fetcher := _find(trainer, "fit_loop._data_fetcher")) is not None:
        return hasattr(fetcher, "_batch_idx")
    parameters = inspect.signature(trainer.lightning_module.training_step).parameters
    return "dataloader_iter" in parameters or hasattr(trainer.strategy, "data_sampler")


def accumulates(trainer: Any) -> bool:
    """Whether `accumulate_grad_batches` is what says how many batches make a step."""
    return trainer.lightning_module.automatic_optimization and not takes_iterator(trainer)


def tell_deepspeed(trainer: Any, rows_in_batch: int) -> None:
    """It would read `batch_sampler.batch_size`, but the rest of Lightning rebuilds a sampler that has one."""
    if (config := trainer.strategy.config).get(key := "train_micro_batch_size_per_gpu") is None:
        config[key] = rows_in_batch


def check_shape(checkpoint: Mapping[str, Any]) -> None:
    try:
        loop = checkpoint["loops"]["fit_loop"]
        known = all(set(loop[name][span]) == {*_COUNTERS} for name in _PROGRESS for span in ("total", "current"))
        known = known and isinstance(loop["state_dict"], dict)
    except (KeyError, TypeError):
        known = False
    if not known:
        raise StateMismatchError(f"The checkpoint's loops['fit_loop'] is of an unknown shape.\n{_TESTED}")


def _saved_loop(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Some models drop its progress, or all of it, so that Lightning doesn't end a resumed epoch early."""
    return (checkpoint.get("loops") or {}).get("fit_loop") or {}


def take_over_checkpoint(checkpoint: Mapping[str, Any], epoch: int | None) -> list[Any]:
    """Removes and returns the loader states that Lightning would load, and marks `epoch` as the one in progress.

    A run that `max_steps` stopped counts its last epoch as over, and `max_epochs` would then skip the rest of it.
    """
    loop = _saved_loop(checkpoint)
    for counters in loop.get("epoch_progress", {}).values() if epoch is not None else ():
        counters.update(ready=(epoch or 0) + 1, started=(epoch or 0) + 1, processed=epoch, completed=epoch)
    states = loop.get("state_dict", {}).get("combined_loader", [])
    taken, states[:] = states[:], []  # In place, because the loop may hold this list by now.
    return taken


def set_metrics(trainer: Any, metrics: Mapping[str, float]) -> None:
    tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()}
    trainer._logger_connector._callback_metrics.update(tensors)


def calls_in(checkpoint: Mapping[str, Any]) -> int:
    """Of `training_step`, in the whole run. It is 0 if the checkpoint doesn't say."""
    return _saved_loop(checkpoint).get("epoch_loop.batch_progress", {}).get("total", {}).get("processed", 0)


def _set(tracker: Any, count: int) -> None:
    vars(tracker).update({name: count for name in _COUNTERS if hasattr(tracker, name)})


class FitLoop:
    """A Trainer's fit loop, from `on_train_start` on."""

    def __init__(self, trainer: Any) -> None:
        for path in _NEEDED:
            _find(trainer, path)
        self._trainer, self._fit, self._epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._originals = {name: getattr(self._epoch, name) for name in _WRAPPED}

    def take_over(self, epoch: int, before_epoch: Callable[[], None], after_batch: Callable[[], None]) -> None:
        """Has Lightning begin `epoch` afresh, and call back at two points for which it has no hook.

        `before_epoch` comes once it has reset its counters and its fetcher, and `after_batch` after any validation.
        """
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop._restarting = False
            if hasattr(loop, "on_iteration_done"):  # Newer releases keep more flags, which this clears.
                loop.on_iteration_done()
        _set(self._fit.epoch_progress.total, epoch)
        _set(self._fit.epoch_progress.current, epoch)
        if every := self._trainer.reload_dataloaders_every_n_epochs:
            self._fit._last_train_dl_reload_epoch = epoch - epoch % every

        def call(original: Callable[..., None], then: Callable[[], None], *args: Any) -> None:
            original(*args)
            then()

        for name, then in zip(_WRAPPED, (before_epoch, after_batch), strict=True):
            setattr(self._epoch, name, functools.partial(call, self._originals[name], then))

    def hand_back(self) -> None:
        for name in _WRAPPED:
            vars(self._epoch).pop(name, None)

    @property
    def hands_out_iterator(self) -> bool:
        """Whether `training_step` takes `dataloader_iter`, and so loads as many batches as it likes."""
        return takes_iterator(self._trainer)

    @property
    def _prefetched(self) -> int:
        """Lightning reads one batch ahead of a loader that has no length."""
        return len(getattr(self._fit._data_fetcher, "batches", ()))

    @property
    def has_prefetched(self) -> bool:
        return self._prefetched > 0

    @property
    def batches_read(self) -> int:
        """From the loader, in this epoch."""
        return self._fit._data_fetcher.fetched

    @property
    def batches_loaded(self) -> int:
        """Those of them that the model has had."""
        return self.batches_read - self._prefetched

    @property
    def is_last_batch(self) -> bool:
        fetcher = self._fit._data_fetcher  # There is none after training.
        return fetcher is not None and (fetcher.done or self.batches_trained == self._fit.max_batches)

    @property
    def batches_trained(self) -> int:
        """In this epoch. It rises right after the optimizer's step, so it is true in every hook."""
        return self._epoch.batch_progress.current.processed

    @property
    def epochs_ended(self) -> int:
        """It rises before `on_train_epoch_end`."""
        return self._fit.epoch_progress.total.processed

    @property
    def epochs_completed(self) -> int:
        """It rises after `on_train_epoch_end` and the plateau schedulers."""
        return self._fit.epoch_progress.total.completed

    def read_from(self, batches: Iterator[Any]) -> None:
        fetcher = self._fit._data_fetcher
        fetcher.iterator = ((batch, fetcher.fetched, 0) for batch in batches)
        if self.has_prefetched:
            fetcher.batches.clear()

    def read_again(self, dropping: int) -> None:
        """Starts a new loop over the loader, and drops its first batches."""
        fetcher = iter(self._fit._data_fetcher)
        fetcher.length = fetcher.length and fetcher.length + dropping
        source = next(fetcher) if self.hands_out_iterator else fetcher
        for _ in range(dropping):
            next(source)

    def set_counters(self, total_calls: int, calls: int, steps: int, loads: int, length: float) -> None:
        """The calls of `training_step` in the run; and the epoch's calls, steps, batches loaded and batches in all."""
        progress, fetcher = self._epoch.batch_progress, self._fit._data_fetcher
        _set(progress.total, total_calls)
        _set(progress.current, calls)
        _set(_find(self._fit, _OPTIMIZER_STEPS), steps)
        progress.is_last_batch = fetcher.done = loads == length
        fetcher.fetched, fetcher.length = loads + self._prefetched, None if length == math.inf else length
        self.number_next_batch()

    def set_epoch_length(self, calls: float) -> None:
        trainer, self._fit.max_batches = self._trainer, calls
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:  # Or by the clock.
            trainer.val_check_batch = calls if calls == math.inf else max(int(calls * trainer.val_check_interval), 1)

    def number_next_batch(self) -> None:
        # With dataloader_iter, Lightning goes by the last batch's index, and zeroes gradients in mid-accumulation.
        if self.hands_out_iterator:
            self._fit._data_fetcher._batch_idx = self.batches_trained

    def finish_step(self, validate: bool) -> None:
        """What Lightning does after `on_train_batch_end`: validation if it is due, and the plateau schedulers."""
        limit = self._trainer.limit_val_batches
        self._trainer.limit_val_batches = limit if validate else 0
        try:
            self._originals["on_advance_end"](self._fit._data_fetcher)
        finally:
            self._trainer.limit_val_batches = limit

    def finish_epoch(self) -> None:
        """What Lightning does after `on_train_epoch_end`."""
        self._fit.epoch_progress.current.completed -= 1  # A scheduler's frequency goes by the epoch that has ended.
        self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        self._fit.epoch_progress.current.completed += 1

    def metrics(self) -> dict[str, float]:
        # The public property may start a collective, which would hang a checkpoint that one rank saves as it fails.
        metrics = self._trainer._logger_connector._callback_metrics
        return {name: float(value) for name, value in metrics.items() if torch.is_tensor(value) and value.numel() == 1}
