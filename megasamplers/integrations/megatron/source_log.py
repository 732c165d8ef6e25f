"""`log_sources=true`: each source's tokens, epochs and losses, where and when Megatron-LM logs its own loss."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.megatron.patching import require, wrap
from megasamplers.integrations.megatron.source_losses import SourceLosses, check_split

Stock = Callable[..., Any]


class SourceLog:
    """Only the first rank is sure to have data, and only the last one writes, so all ranks take part in each report."""

    def __init__(self) -> None:
        self._built: Any = ()  # The latest loaders, until there are iterators over them.
        self._loaders: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # By iterator.
        self._names: list[str] = []  # Of the training's sources.
        self._data: Any = None
        self._step: torch.Tensor | None = None  # This rank's table of the latest step,
        self._interval: torch.Tensor | int = 0  # and of all since Megatron began its average.

    def patch(self, package: ModuleType) -> None:
        self._training = training = sys.modules[f"{package.__name__}.training"]
        require(training, "train", calls="train_step training_log")
        require(training, "train_step", "forward_step_func data_iterator ...")
        require(training, "evaluate_and_print_results", calls="evaluate")
        require(training, "evaluate", "forward_step_func data_iterator ...")
        require(training, "training_log", calls="get_tensorboard_writer get_wandb_writer print_rank_last")
        wrap(training, "build_train_valid_test_data_loaders", self._build_loaders)
        wrap(training, "build_train_valid_test_data_iterators", self._build_iterators)
        wrap(training, "train_step", self._train_step)
        wrap(training, "training_log", self._training_log)
        wrap(training, "evaluate", self._evaluate)

    def _build_loaders(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        self._built = stock(*arguments, **keywords)
        return self._built

    def _build_iterators(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        if getattr(self._training.get_args(), "cuda_graph_impl", None) == "full_iteration":
            raise SamplerConfigError(
                "log_sources can't see the losses inside a CUDA graph of a whole iteration. Give log_sources=false."
            )
        iterators = stock(*arguments, **keywords)
        for made, loaders in zip(iterators, self._built, strict=True):
            pairs = zip(_listed(made), _listed(loaders), strict=False)
            self._loaders.update({iterator: loader for iterator, loader in pairs if iterator is not None})
        self._built, self._names, self._interval = (), [], 0
        return iterators

    def _loader_of(self, iterator: Any) -> Any:
        """On the first rank. Of its virtual stages, only the first is sure to be read."""
        first = _listed(iterator)[0]
        return self._loaders.get(first) if first is not None and dist.get_rank() == 0 else None

    def _train_step(self, stock: Stock, forward_step_func: Stock, data_iterator: Any, *others: Any, **more: Any) -> Any:
        if is_first := not self._names:
            self._data = self._loader_of(data_iterator)
            self._names = _of_first_rank(self._data.loader.dataset.names if self._data else [])
        losses = SourceLosses(forward_step_func, len(self._names))
        result = stock(losses, data_iterator, *others, **more)
        self._step = losses.total(self._training.get_num_microbatches())  # A rerun has read them all again.
        if is_first:
            check_split(_summed(self._step))
        return result

    def _training_log(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        result, args = stock(*arguments, **keywords), self._training.get_args()
        given = inspect.signature(stock).bind(*arguments, **keywords).arguments
        step, self._step = self._step, None
        if step is None:
            return result
        iteration, is_first = given["iteration"], given.get("is_first_iteration")
        if not given["skipped_iter"]:  # Its loss may have overflowed.
            self._interval = self._interval + step
        if (args.tensorboard_dir or args.wandb_project) and iteration % args.tensorboard_log_interval == 0:
            self._write(self._report(step), iteration)
        if is_first or iteration % args.log_interval == 0:
            self._print(self._report(self._interval + torch.zeros_like(step)), iteration)
            self._interval = self._interval if is_first else 0  # Megatron's next average takes in its first too.
        return result

    def _report(self, table: torch.Tensor) -> dict[str, dict[str, float]]:
        """For each source, its figures. The first rank's progress travels in the same sum as the losses."""
        progress = self._data.loader.progress() if self._data else {}
        counts = [[progress[name][key] if progress else 0 for name in self._names] for key in ("tokens", "epochs")]
        columns = _summed(torch.cat([table[:, :-1], table.new_tensor(counts)])).T.tolist()
        return {
            name: {"tokens": int(tokens), "epochs": epochs}
            | ({"loss": loss / counted, "loss-tokens": round(counted)} if counted else {})
            for name, (loss, counted, tokens, epochs) in zip(self._names, columns, strict=True)
        }

    def _write(self, report: dict[str, dict[str, float]], iteration: int) -> None:
        scalars = {f"source-{key}/{name}": value for name, figures in report.items() for key, value in figures.items()}
        if tensorboard := self._training.get_tensorboard_writer():
            for tag, value in scalars.items():
                tensorboard.add_scalar(tag, value, iteration)
        if wandb := self._training.get_wandb_writer():
            wandb.log(scalars, iteration)

    def _print(self, report: dict[str, dict[str, float]], iteration: int) -> None:
        forms = {"epochs": ".4f", "loss": ".6E"}
        for name, figures in report.items():
            shown = " | ".join(f"{key}: {value:{forms.get(key, 'd')}}" for key, value in figures.items())
            self._training.print_rank_last(f" source {name} at iteration {iteration} | {shown} |")

    def _evaluate(self, stock: Stock, forward_step_func: Stock, data_iterator: Any, *others: Any, **more: Any) -> Any:
        """Megatron prints and writes whatever losses this returns."""
        loader = self._loader_of(data_iterator)
        names = _of_first_rank([] if loader is None else loader.dataset.dataset.names)
        if not names:  # Data of the script's own.
            return stock(forward_step_func, data_iterator, *others, **more)
        losses = SourceLosses(forward_step_func, len(names))
        result = stock(losses, data_iterator, *others, **more)
        table = _summed(losses.total())
        if result[0]:  # It is empty on the earlier stages, and None if the job's time is up.
            columns = zip(names, table.T, strict=False)
            result[0].update({f"source-loss/{name}": loss / counted for name, (loss, counted) in columns if counted})
        return result


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _of_first_rank(names: list[str]) -> list[str]:
    box = [names]
    dist.broadcast_object_list(box, src=0)
    return box[0]


def _summed(table: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(total := table.clone())
    return total.cpu()
