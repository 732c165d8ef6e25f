"""Who this process is in the data-parallel group, and whether the group agrees."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from typing import Any, NamedTuple

from megasamplers._values import shown, whole
from megasamplers.errors import SamplerConfigError

_LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
_SOURCES = ("this process alone", "torch.distributed", "Megatron's parallel_state", "the arguments")  # Weakest first.


class Ranks(NamedTuple):
    rank: int
    size: int
    source: str


class NoGroupYetError(SamplerConfigError):
    """There are several processes, but nothing says yet which one this is."""


def find_ranks(rank: int | None, size: int | None, group: Any = None, earlier: Ranks | None = None) -> Ranks:
    """Fills in what is None from `group`, else Megatron's parallel_state, else torch.distributed, else 0 of 1.

    An `earlier` answer stands unless a source as good has one now: process groups get destroyed before a last save.
    """
    if rank is not None and size is not None and group is None:
        if whole("data_parallel_size", size) == 0:
            raise SamplerConfigError(
                "data_parallel_size=0 is too small. Megatron's parallel_state says 0 until it is initialised: "
                "leave the rank and size as None, and they are looked up when first needed."
            )
        size = whole("data_parallel_size", size, 1)
        return Ranks(whole("data_parallel_rank", rank, 0, size - 1), size, _SOURCES[3])
    found = _discover(group)
    if earlier and _SOURCES.index(found.source) < _SOURCES.index(earlier.source):
        return earlier
    if found.source == _SOURCES[0] and (launched := _launched_processes()):
        raise NoGroupYetError(
            f"The launcher started several processes ({launched}), but there is no process group yet.\n"
            "Call torch.distributed.init_process_group first, or give data_parallel_rank and data_parallel_size."
        )
    for name, given, actual in (("data_parallel_rank", rank, found.rank), ("data_parallel_size", size, found.size)):
        if given is not None and whole(name, given) != actual:
            raise SamplerConfigError(
                f"{name}={given}, but {'group' if group else found.source} makes this rank {found.rank} of "
                f"{found.size}.\nGive both data_parallel_rank and data_parallel_size, or neither."
            )
    return found


def _discover(group: Any) -> Ranks:
    # A library that was never imported has no groups, so there is no need to pay for importing it.
    dist, megatron = sys.modules.get("torch.distributed"), sys.modules.get("megatron.core.parallel_state")
    if group is not None:
        if not (dist and isinstance(group, dist.ProcessGroup)):
            raise SamplerConfigError(f"group={shown(group)} must be a process group that this process belongs to.")
        return Ranks(group.rank(), group.size(), _SOURCES[3])
    if not (dist and dist.is_available() and dist.is_initialized()):
        return Ranks(0, 1, _SOURCES[0])
    if megatron and megatron.model_parallel_is_initialized():
        return Ranks(megatron.get_data_parallel_rank(), megatron.get_data_parallel_world_size(), _SOURCES[2])
    return Ranks(dist.get_rank(), dist.get_world_size(), _SOURCES[1])


def _launched_processes() -> str | None:
    for name in _LAUNCHER_SIZES:
        value = os.environ.get(name, "").strip()
        if value.isdecimal():
            return f"{name}={value}" if int(value) > 1 else None
    return None


def check_ranks_agree(sampler: Any, group: Any = None) -> None:
    """Raises the same error on every rank unless all have the same order, batch sizes and position.

    It is a collective: call it on every process of `group`, which is the data-parallel group or by default the world.
    `sampler` may also be a ResumableLoader. Without a process group there is nothing to compare.
    """
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        find_ranks(None, None)  # Raises if other processes exist and can't be asked.
        return
    sampler = getattr(sampler, "batch_sampler", sampler)
    try:
        mine = sampler.data_parallel_rank, {"data_parallel_size": sampler.data_parallel_size, **_facts(sampler)}
    except Exception as error:  # The other ranks are about to wait for this one.
        mine = None, {"an error": str(error)}
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group=group)
    for peer, (rank, facts) in enumerate(everyone):
        if rank is None:
            raise SamplerConfigError(f"Process {peer} can't use its sampler: {facts['an error']}")
    first = everyone[0][1]
    for peer, (_, facts) in enumerate(everyone):
        for name in {**first, **facts}:
            if facts.get(name) != first.get(name):
                raise SamplerConfigError(
                    f"The ranks disagree about {name}: process 0 has {first.get(name)}, and process {peer} has "
                    f"{facts.get(name)}.\nGive every node the same dataset, config and checkpoint."
                )
    size = first["data_parallel_size"]
    if len(everyone) >= size and (missing := set(range(size)) - {rank for rank, _ in everyone}):
        raise SamplerConfigError(
            f"No process has data_parallel_rank={min(missing)} of {size}, so its samples would never be read.\n"
            "Give each process its own rank, or leave the ranks as None."
        )


def _facts(sampler: Any) -> dict[str, Any]:
    """The state as a few short values. A blend's can take megabytes, too much to gather from thousands of ranks."""
    state = sampler.state_dict()
    facts = {"micro_batch_size": sampler.micro_batch_size, "global_batch_size": sampler.global_batch_size}
    order = state["order"]
    while isinstance(order, dict):
        for name, value in order.items():
            facts.setdefault(name, value)
        order = order.get("order")
    facts = {name: value for name, value in facts.items() if name != "order"} | state
    texts = {name: json.dumps(value) for name, value in facts.items()}
    digests = {name: hashlib.sha256(text.encode()).hexdigest()[:12] for name, text in texts.items() if len(text) > 100}
    return texts | {name: f"a value with the digest {digest}" for name, digest in digests.items()}
