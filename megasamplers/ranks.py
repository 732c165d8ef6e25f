"""Who this process is in the data-parallel group, and whether the group agrees."""

from __future__ import annotations

import hashlib
import json
import math
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from megasamplers._values import is_a, shown, whole
from megasamplers.errors import SamplerConfigError

_LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
_SOURCES = _ALONE, _WORLD, _MESH, _MEGATRON, _GIVEN = (  # Weakest first.
    "this process alone",
    "torch.distributed",
    "the trainer's device mesh",
    "Megatron's parallel_state",
    "the arguments",
)
# What torchtitan, Accelerate, Lightning and PyTorch's tutorials call the dimensions of a mesh.
_DATA_DIMENSIONS = (
    "dp",
    "dp_replicate",
    "dp_shard",
    "data_parallel",
    "data",
    "batch",
    "ddp",
    "fsdp",
    "replicate",
    "shard",
)
_MODEL_DIMENSIONS = ("tp", "cp", "sp", "pp", "tensor_parallel", "context_parallel", "pipeline_parallel")

# An integration adds a function that gives its framework's DeviceMesh, or None while there is none.
mesh_finders: list[Callable[[], Any]] = []


class Ranks(NamedTuple):
    rank: int
    size: int
    source: str


class NoGroupYetError(SamplerConfigError):
    """There are several processes, but nothing says yet which one this is."""


def find_ranks(rank: int | None, size: int | None, group: Any = None, earlier: Ranks | None = None) -> Ranks:
    """Fills in what is None from `group`, a process group or a DeviceMesh, or else from the best source that has it.

    An `earlier` answer stands unless a source as good has one now: process groups get destroyed before a last save.
    """
    if rank is not None and size is not None and group is None:
        if whole("data_parallel_size", size) == 0:
            raise SamplerConfigError(
                "data_parallel_size=0 is too small. Megatron's parallel_state says 0 until it is initialised: "
                "leave the rank and size as None, and they are looked up when first needed."
            )
        size = whole("data_parallel_size", size, 1)
        return Ranks(whole("data_parallel_rank", rank, 0, size - 1), size, _GIVEN)
    found = _discover(group)
    if earlier and _SOURCES.index(found.source) < _SOURCES.index(earlier.source):
        return earlier
    if found.source == _ALONE and (launched := _launched_processes()):
        raise NoGroupYetError(
            f"The launcher started several processes ({launched}), but there is no process group yet.\n"
            "Call torch.distributed.init_process_group first, or give data_parallel_rank and data_parallel_size."
        )
    for name, given, actual in (("data_parallel_rank", rank, found.rank), ("data_parallel_size", size, found.size)):
        if given is not None and whole(name, given) != actual:
            raise SamplerConfigError(
                f"{name}={given}, but {found.source if group is None else 'group'} makes this rank {found.rank} of "
                f"{found.size}.\nGive both data_parallel_rank and data_parallel_size, or neither."
            )
    return found


def _discover(group: Any) -> Ranks:
    # A library that was never imported has no groups, so there is no need to pay for importing it.
    dist = sys.modules.get("torch.distributed")
    if is_a(group, "torch.distributed.device_mesh", "DeviceMesh"):
        return _place_in(group, _GIVEN)
    if group is not None:
        if not is_a(group, "torch.distributed", "ProcessGroup"):
            raise SamplerConfigError(
                f"group={shown(group)} must be a process group that this process belongs to, or a DeviceMesh."
            )
        return Ranks(group.rank(), group.size(), _GIVEN)
    if not (dist and dist.is_available() and dist.is_initialized()):
        return Ranks(0, 1, _ALONE)
    if megatron := megatron_state():
        return Ranks(megatron.get_data_parallel_rank(), megatron.get_data_parallel_world_size(), _MEGATRON)
    if (mesh := _trainers_mesh()) is not None:
        return _place_in(mesh, _MESH)
    return Ranks(dist.get_rank(), dist.get_world_size(), _WORLD)


def data_parallel_group(group: Any = None) -> Any:
    """The process group of the ranks that `find_ranks` counts, or None if this process has no such peers.

    For a mesh with several data-parallel dimensions the first call makes the group, so every process must call it.
    """
    found = find_ranks(None, None, group)
    if found.source == _WORLD:
        return sys.modules["torch.distributed"].group.WORLD
    if found.source == _MEGATRON:
        return megatron_state().get_data_parallel_group()
    group = _trainers_mesh() if found.source == _MESH else group
    if not is_a(group, "torch.distributed.device_mesh", "DeviceMesh"):
        return group
    dimensions = _data_dimensions(group, found.source)
    if len(dimensions) > 1:  # PyTorch has no public way to join dimensions.
        return group[tuple(group.mesh_dim_names[each] for each in dimensions)]._flatten().get_group()  # noqa: SLF001
    return group.get_group(dimensions[0]) if dimensions else None


def wire_of(group: Any) -> str:
    """The kind of device that a group's backend sends from, read from a text like "cpu:gloo,cuda:nccl"."""
    kinds = [entry.partition(":")[0] for entry in sys.modules["torch.distributed"].get_backend_config(group).split(",")]
    return "cpu" if "cpu" in kinds else kinds[0]


def megatron_state() -> Any:
    """The module, if Megatron has set up its process groups, and otherwise None."""
    megatron = sys.modules.get("megatron.core.parallel_state")
    return megatron if megatron and megatron.model_parallel_is_initialized() else None


def _trainers_mesh() -> Any:
    return next((mesh for find in reversed(mesh_finders) if (mesh := find()) is not None), None)


def _place_in(mesh: Any, source: str) -> Ranks:
    if (coordinates := mesh.get_coordinate()) is None:
        raise SamplerConfigError(f"This process is not in group={mesh}. Give each process the mesh that it is in.")
    dimensions, rank = _data_dimensions(mesh, source), 0
    for dimension in dimensions:
        rank = rank * mesh.size(dimension) + coordinates[dimension]
    return Ranks(rank, math.prod(mesh.size(dimension) for dimension in dimensions), source)


def _data_dimensions(mesh: Any, source: str) -> list[int]:
    """The dimensions along which processes get different data. A wrong guess would go unnoticed, so none is made."""
    names = mesh.mesh_dim_names or (None,) * mesh.ndim
    if mesh.ndim == 1 and names[0] not in _MODEL_DIMENSIONS:
        return [0]
    dimensions = [dimension for dimension, name in enumerate(names) if name in _DATA_DIMENSIONS]
    known = all(name in _DATA_DIMENSIONS + _MODEL_DIMENSIONS for name in names)
    if not known or (source == _GIVEN and not dimensions):  # The second is mesh["tp"], given by mistake.
        raise SamplerConfigError(
            f"The mesh has the dimensions {names}, which doesn't say which of them are data-parallel.\nGive those "
            'alone, as in group=mesh["dp"], or give data_parallel_rank and data_parallel_size.'
        )
    return dimensions


def _launched_processes() -> str | None:
    for name in _LAUNCHER_SIZES:
        value = os.environ.get(name, "").strip()
        if value.isdecimal():
            return f"{name}={value}" if int(value) > 1 else None
    return None


def check_ranks_agree(sampler: Any, group: Any = None) -> None:
    """Raises the same error on every rank unless all have the same order, batch sizes and position.

    It is a collective: call it on every process of `group`. Without a process group there is nothing to compare.

    Args:
        sampler: A sampler or a ResumableLoader, or None on a process that reads no data.
        group: The data-parallel process group or a DeviceMesh. By default, the world.

    Raises:
        SamplerConfigError: If the ranks disagree, a rank's share has no reader, or the group has more or fewer ranks
            than the sampler divides its data among.

    >>> check_ranks_agree(build_sampler({"name": "shuffled", "micro_batch_size": 2}, 8))
    """
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        find_ranks(None, None)  # Raises if other processes exist and can't be asked.
        return
    sampler = getattr(sampler, "batch_sampler", sampler)
    mine: Any = None
    try:
        if sampler is not None:
            mine = sampler.data_parallel_rank, {"data_parallel_size": sampler.data_parallel_size, **_facts(sampler)}
    except Exception as error:  # The other ranks are about to wait for this one.
        mine = None, {"an error": str(error)}
    peers = None if group is None else data_parallel_group(group)
    everyone: list[Any] = [None] * dist.get_world_size(peers)
    dist.all_gather_object(everyone, mine, group=peers)
    if not (readers := {peer: found for peer, found in enumerate(everyone) if found}):
        return
    for peer, (rank, facts) in readers.items():
        if rank is None:
            raise SamplerConfigError(f"Process {peer} can't use its sampler: {facts['an error']}")
    first = readers[min(readers)][1]
    for peer, (_, facts) in readers.items():
        for name in {**first, **facts}:
            if facts.get(name) != first.get(name):
                raise SamplerConfigError(
                    f"The ranks disagree about {name}: process {min(readers)} has {first.get(name)}, and process "
                    f"{peer} has {facts.get(name)}.\nGive every node the same dataset, config and checkpoint."
                )
    size = first["data_parallel_size"]
    may_have_peers = group is None or group is dist.group.WORLD  # Tensor-parallel ones, which share a rank.
    if (len(everyone) < size and group is not None) or (len(everyone) > size and not may_have_peers):
        raise SamplerConfigError(
            f"The sampler has data_parallel_size={size}, but the group has {len(everyone)} data-parallel ranks.\n"
            "Give the sampler the same group=, so that model-parallel peers read the same data and no others do."
        )
    if len(everyone) >= size and (missing := set(range(size)) - {rank for rank, _ in readers.values()}):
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
