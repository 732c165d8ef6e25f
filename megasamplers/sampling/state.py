"""A plan and a position in it, as JSON types. docs/state-format.md describes the format."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from megasamplers._values import MAX_GLOBAL_BATCH, check_size, choice, flag, pairs, shown, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders import Order
from megasamplers.orders.base import spec_of
from megasamplers.orders.saved import order_from_spec
from megasamplers.sampling.layout import LAYOUTS, Layout
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.steps import Steps

VERSION = 3  # The latest.
_FIRST_LAYOUTS = ("contiguous", "strided")
_KEYS = ("version", "consumed_samples", "order", "steps", "layouts", "epoch_end")
_CHECKSUMS = ("order_checksum", "history_checksum")
_LAYOUT_KEYS = ("micro_batch_size", "data_parallel_size", "strided", "whole_steps")


def write_state(plan: Plan, count: int, reached: int = 0) -> dict[str, Any]:
    """With `reached`, it also holds the layouts of a step that has been read up to there."""
    layouts = tuple(entry for entry in plan.layouts if entry[0] < max(count, reached, 1))
    plan = replace(plan, layouts=layouts)
    return {
        "version": plan.order.state_version,
        "consumed_samples": count,
        **_with_checksums(plan, spec_of(plan.order)),
    }


def _with_checksums(plan: Plan, spec: Any) -> dict[str, Any]:
    """A load takes over parts of the order unseen, so only these can show damage. The count is for users to edit."""
    order = {"order": spec} | ({} if plan.data is None else {"data": json.loads(json.dumps(plan.data))})
    history = {
        "steps": [list(stage) for stage in plan.steps.stages],
        "layouts": [[start, _fields(layout)] for start, layout in plan.layouts],
        "epoch_end": plan.epoch_end,
    }
    sums = (hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:16] for part in (order, history))
    return order | history | dict(zip(_CHECKSUMS, sums, strict=True))


def read_count(state: Any) -> int:
    """The position alone, from a state that may hold nothing else."""
    if not isinstance(state, Mapping) or "consumed_samples" not in state:
        raise StateMismatchError(f"{shown(state)} is not a sampler's state: that is a dict with consumed_samples.")
    try:
        version = whole("version", state.get("version", VERSION), 1)
        count = whole("consumed_samples", state["consumed_samples"])
    except SamplerConfigError as error:
        raise StateMismatchError(f"The state is damaged: {error}") from None
    if version > VERSION:
        raise StateMismatchError(
            f"The state has format version {version}, and this release reads up to {VERSION}. Upgrade megasamplers."
        )
    return count


def read_plan(state: Mapping[str, Any], live: Order | None = None) -> Plan:
    read_count(state)
    if missing := [key for key in _KEYS if key not in state]:
        raise StateMismatchError(
            f"The state lacks {', '.join(missing)}. To take its consumed_samples alone, pass strict=False."
        )
    try:
        check_size("it", dict(state), count_text=False)  # A large blend's names alone may be past the limit.
        order = order_from_spec(state["order"], live)
        json.dumps([state["order"], state.get("data")], sort_keys=True)
        epoch_end = choice("epoch_end", state["epoch_end"], ("full", "padded", "short"))
        if epoch_end != "padded" and order.pads:
            raise SamplerConfigError(f"its order has padding, but epoch_end={epoch_end}.")
        stages = [(start, whole("a step's size", n, 1, MAX_GLOBAL_BATCH)) for start, n in _timeline(state, "steps")]
        layouts = tuple((start, _layout(fields)) for start, fields in _timeline(state, "layouts"))
    except StateMismatchError:
        raise
    except (SamplerConfigError, TypeError) as error:
        raise StateMismatchError(f"The state is damaged or foreign: {error}") from None
    steps = Steps(stages, order.total_samples if epoch_end == "short" else None)
    plan = Plan(order, steps, layouts, epoch_end, data=state.get("data"))
    if whole("version", state["version"]) > 1 or state.keys() & {*_CHECKSUMS}:  # The first release wrote neither.
        due = _with_checksums(plan, state["order"])
        if key := next((key for key in _CHECKSUMS if state.get(key) != due[key]), None):
            raise StateMismatchError(
                f"The state is damaged or was edited: its {key} is {shown(state.get(key))}, but its contents give "
                f"{due[key]}.\nUse another copy of it, or pass strict=False to take its consumed_samples alone. "
                "Under torch.distributed.checkpoint, wrap the loader in integrations.checkpoint.LoaderState."
            )
    return plan


def _timeline(state: Mapping[str, Any], key: str) -> list[tuple[int, Any]]:
    entries = [(whole(f"a position in {key}", start), value) for start, value in pairs(key, state[key])]
    if not entries or entries[0][0] != 0 or any(now[0] <= before[0] for before, now in pairwise(entries)):
        raise SamplerConfigError(f"the positions in {key}={shown(state[key])} must start at 0 and ascend.")
    return entries


def _fields(layout: Layout) -> dict[str, Any]:
    fields = dict(zip(_LAYOUT_KEYS, (*layout[:2], layout.name == "strided", layout.whole_steps), strict=True))
    return fields if layout.name in _FIRST_LAYOUTS else fields | {"name": layout.name}


def _layout(fields: Any) -> Layout:
    if not isinstance(fields, Mapping) or set(fields) - {"name"} != set(_LAYOUT_KEYS):
        raise SamplerConfigError(f"a layout has {', '.join(_LAYOUT_KEYS)}, not {shown(fields)}.")
    micro_batch_size, size = (whole(name, fields[name], 1, MAX_GLOBAL_BATCH) for name in _LAYOUT_KEYS[:2])
    strided, whole_steps = (flag(name, fields[name]) for name in _LAYOUT_KEYS[2:])
    name = choice("layout", fields.get("name", _FIRST_LAYOUTS[strided]), LAYOUTS)
    if strided != (name == "strided"):
        raise SamplerConfigError(f"a layout has the name {name}, but strided={strided}.")
    return Layout(micro_batch_size, size, name, whole_steps)
