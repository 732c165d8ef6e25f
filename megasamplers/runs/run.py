"""The run that a command is asked about: from a config with overrides, from saved state, or from both."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megasamplers._files import read_tree
from megasamplers._values import MAX_SAMPLES, shown, whole
from megasamplers.config import build_sampler
from megasamplers.config.overrides import with_overrides
from megasamplers.config.settings import flat_settings
from megasamplers.errors import SamplerConfigError
from megasamplers.runs.balance import COST_KEYS, needed_for_costs, with_costs
from megasamplers.runs.checkpoint import is_checkpoint, read_checkpoint, states_in
from megasamplers.runs.distributed import is_distributed, loader_states
from megasamplers.runs.megatron import MegatronRun, read_megatron
from megasamplers.runs.megatron_folder import may_be_megatrons
from megasamplers.runs.rebuild import AmbiguousStateError, builder_for, layers
from megasamplers.runs.sources import Sources, sources_of
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import Sampler, control_of
from megasamplers.sampling.state import read_count, read_plan

_INPUT_HELP = """\
FILE is a sampler's config (YAML or JSON; flat, or under `sampler:`), or saved state (JSON, a torch or Lightning
checkpoint, or a folder of Megatron, Hugging Face's Trainer or torch.distributed.checkpoint). KEY=VALUE pairs override
it, or stand in for it. A config needs total_samples or a data_path, and data_parallel_size if that isn't 1. Overrides
on saved state apply from its position on, as at a restart."""


@dataclass(frozen=True)
class Run:
    plan: Plan
    consumed_samples: int
    build: Callable[..., Sampler]  # A new sampler with the run's settings, and keywords that override them.
    megatron: MegatronRun | None = None
    sources: Sources | None = None  # Of a corpus.
    train_samples: Any = None
    has_config: bool = True  # False if `build` has only saved state to go by.

    def plan_at(self, position: int) -> Plan:
        """The plan with the layout that the run had, or will have, at `position`."""
        plan = replace(self.plan, layouts=tuple(entry for entry in self.plan.layouts if entry[0] <= position))
        if plan.layout.name == "balanced" and not plan.costs:
            needed = " and ".join(f"{key}=..." for key in needed_for_costs(self.sources))
            raise SamplerConfigError(
                "That step was balanced, so its ranks depend on what its rows cost, which state doesn't hold.\n"
                f"Add the run's {needed}, or give the config, and the state with --state."
            )
        return plan

    def from_count(self, count: int, changes: dict[str, Any]) -> tuple[Sampler, str | None]:
        """A sampler with `changes` that has only the count to go by, and why it would refuse to start, if it would."""
        try:
            return self.build(**changes, consumed_samples=count), None
        except AmbiguousStateError:
            raise
        except SamplerConfigError as error:
            # If it was only the count that the sampler objected to, this gets past it. If not, it raises again.
            sampler = self.build(**changes, consumed_samples=0)
            sampler.load_state_dict({"consumed_samples": count}, strict=False)
            return sampler, str(error).splitlines()[0]

    def seat_of(self, position: int) -> dict[str, int] | None:
        """Who loads `position`, and when. None in the scrap before a run's odd starting point."""
        step = self.plan.steps.count(position) + 1
        if self.plan.steps.span(step)[0] > position:
            return None
        rank, micro_batch = self.plan_at(position).seat_of(position)
        return {"step": step, "rank": rank, "micro_batch": micro_batch}


def parser_for(command: str, description: str, examples: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=f"megasamplers {command}",
        description=f"{description}\n\n{_INPUT_HELP}",
        epilog=f"examples:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("inputs", nargs="*", metavar="FILE | KEY=VALUE", help="the run, as described above")
    parser.add_argument("--state", metavar="FILE", help="saved state to load into the config, as a restart would")
    parser.add_argument("--key", help="which state to use, if the checkpoint holds several")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise SamplerConfigError(f"{message}. See {self.prog} --help.")


def add_horizon(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--steps", metavar="N", help="the length of the run (default: train_samples, or this epoch)")
    group.add_argument("--epochs", metavar="N", help="the same in epochs")
    group.add_argument("--samples", metavar="N", help="the same in samples")


def horizon(run: Run, arguments: argparse.Namespace) -> int:
    """consumed_samples at the end of the run."""
    order, steps = run.plan.order, run.plan.steps
    if arguments.steps is not None:
        return whole("consumed_samples after --steps", steps.after(whole("--steps", arguments.steps, 1)))
    if arguments.samples is not None:
        return steps.floor(whole("--samples", arguments.samples, 1))
    if arguments.epochs is None and run.megatron and run.megatron.job:
        return max(steps.floor(run.megatron.job.samples), run.consumed_samples)
    if arguments.epochs is None and run.train_samples is not None and run.plan.epoch_end == "full":
        return max(steps.floor(whole("train_samples", run.train_samples, 1)), run.consumed_samples)
    if arguments.epochs is None:
        return min(steps.ceil(order.epoch_start(order.epoch_at(max(run.consumed_samples - 1, 0)) + 1)), MAX_SAMPLES)
    if getattr(layers(order)[1], "sources_changed", False):
        raise SamplerConfigError("--epochs has no meaning now that the run's sources have changed. Give --steps.")
    end = order.epoch_start(whole("--epochs", arguments.epochs, 1))
    return steps.ceil(whole("consumed_samples after --epochs", end))


def read_run(
    inputs: list[str], state_file: str | None, key: str | None, as_saved: Callable[[Plan], bool] | None = None
) -> Run:
    """Where `as_saved` holds for the state's plan, that is the run, and the settings are only for `build`."""
    files = [item for item in inputs if "=" not in item or os.path.exists(item) or item.endswith((".ckpt", ".pt"))]
    overrides = [item for item in inputs if item not in files]
    if len(files) > 1:
        raise SamplerConfigError(f"Give one file, and overrides as KEY=VALUE. These are neither: {shown(files[1:])}.")
    if not inputs and not state_file:
        raise SamplerConfigError("Give a config file, saved state, or KEY=VALUE settings. See --help.")
    files, state_file = [_trainers_file(path) for path in files], state_file and _trainers_file(state_file)
    folders = [path for path in (*files, state_file) if path and may_be_megatrons(Path(os.path.expanduser(path)))]
    megatron = read_megatron(folders[0]) if folders else None

    def read(path: str, key: str | None) -> tuple[dict[str, Any], dict[str, Any] | None]:
        return ({}, megatron.record.state) if megatron and path in folders else _read(path, key)

    tree, state = read(files[0], None if state_file else key) if files else ({}, None)
    if state_file:
        if state is not None:
            raise SamplerConfigError(f"{files[0]} is saved state already. With --state, give a config.")
        if (state := read(state_file, key)[1]) is None:
            raise SamplerConfigError(f"--state {state_file} holds no sampler's state.")

    settings, for_costs = with_overrides(tree, overrides), {}
    build: Callable[..., Sampler]
    has_config = bool(state is None or tree or "name" in settings or "dataloader_type" in settings)
    if state is None or has_config:
        build = _builder_from(settings)
    else:
        for_costs = {key: settings.pop(key) for key in COST_KEYS if key in settings}
        build = builder_for(read_plan(state), read_count(state), settings)
    if state is not None and (not settings or (as_saved and as_saved(read_plan(state)))):
        plan, count, corpus = read_plan(state), read_count(state), None
    else:
        sampler = build() if state is None else build(consumed_samples=0)
        if state is not None:
            sampler.load_state_dict(state)
        plan, count, corpus = control_of(sampler).plan, sampler.consumed_samples, getattr(sampler, "corpus", None)
        plan.layout.check_steps(plan.steps, count)
    sources, train_samples = sources_of(plan, corpus), flat_settings(settings, {}).get("train_samples")
    if sources and megatron:
        sources.folder = megatron.record.folder
    return Run(with_costs(plan, sources, for_costs), count, build, megatron, sources, train_samples, has_config)


def _trainers_file(path: str) -> str:
    """The file with the state in a folder of Hugging Face's or Lightning's Trainer. Any other path is kept."""
    folder = os.path.expanduser(path)
    if os.path.isfile(file := os.path.join(folder, "sampler_state.json")):
        return file
    if os.path.isfile(file := os.path.join(folder, "meta.pt")) and not loader_states(Path(folder)):
        return file
    if os.path.isfile(os.path.join(folder, "trainer_state.json")):
        raise SamplerConfigError(f"{path} has no sampler_state.json. Give a checkpoint that SamplerTrainerMixin saved.")
    return path


def _builder_from(settings: dict[str, Any]) -> Callable[..., Sampler]:
    def build(**keywords: Any) -> Sampler:
        config = flat_settings(settings, keywords)
        size = config.get("data_parallel_size")
        # The ranks of this process have nothing to do with the run that is asked about.
        return build_sampler(config, None, data_parallel_rank=0, data_parallel_size=1 if size is None else size)

    return build


def _read(path: str, key: str | None) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """A config, or a state."""
    path = os.path.expanduser(path)
    if path.endswith((".metadata", ".distcp")) and is_distributed(Path(path).parent):
        raise SamplerConfigError(f"{path} is only a part of a checkpoint. Give its folder.")
    if binary := os.path.isdir(path):
        if not (tree := loader_states(Path(path))):
            raise SamplerConfigError(
                f"{path} holds no LoaderState. Save the loader through one, or give the config and consumed_samples=N."
            )
    else:
        tree = read_checkpoint(path) if (binary := is_checkpoint(path)) else read_tree(path)
    found = states_in(tree)
    states = {name: state for name, state in found.items() if key is None or key in name}
    if any(found) and not states:
        raise SamplerConfigError(f"{path} holds no state with --key {key}. It has: {', '.join(found)}.")
    states = {key: states[key]} if key in states else states
    if not states and (binary or key or not isinstance(tree, dict) or not tree):
        what = "no sampler's state" if binary or key else "neither a config nor a sampler's state"
        raise SamplerConfigError(f"{path} holds {what}. For a bare count, give the config and consumed_samples=N.")
    if not states:
        return tree, None
    # Lightning saves its loaders by itself too, but only the callback's state has the trainer's position.
    preferred = {name: state for name, state in states.items() if "SamplerCheckpoint" in name} or states
    first, *others = preferred.values()
    if any(json.dumps(other, default=str) != json.dumps(first, default=str) for other in others):
        raise SamplerConfigError(f"{path} holds several states. Choose one with --key: {', '.join(preferred)}.")
    return {}, first
