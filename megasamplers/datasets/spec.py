"""Reads the nested spec of a synthetic sample, and refuses a bad one before any tensor is made."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megasamplers._files import parse_tree, read_tree
from megasamplers._values import MAX_DEPTH, MAX_SAMPLES, check_size, choice, listed, number, shown, suggestion, whole
from megasamplers.errors import SamplerConfigError

_MAX_TENSORS = 10_000
_LEAF_KEYS = ("shape", "dtype", "tensor_factory")
_LEAF_FORMS = "A tensor is either {shape, dtype} or {tensor_factory, args}."
_DTYPES = (
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e5m2 short int long half float double cfloat cdouble"
)

# The only functions of torch that a spec can reach: the arguments that each needs, and those that it may take.
_FACTORIES: dict[str, tuple[list[str], dict[str, Any]]] = {
    "zeros": (["size"], {}),
    "ones": (["size"], {}),
    "empty": (["size"], {}),
    "full": (["size", "fill_value"], {}),
    "rand": (["size"], {}),
    "randn": (["size"], {}),
    "randint": (["size", "high"], {"low": 0}),
    "normal": (["size"], {"mean": 0.0, "std": 1.0}),
    "randperm": (["n"], {}),
    "arange": (["end"], {"start": 0, "step": 1}),
    "linspace": (["start", "end", "steps"], {}),
    "logspace": (["start", "end", "steps"], {"base": 10.0}),
    "eye": (["n"], {"m": None}),
    "tensor": (["data"], {}),
}
_RANDOM = ("rand", "randn", "randint", "normal", "randperm")


@dataclass(frozen=True)
class Leaf:
    """One tensor of a sample. `path` is where the spec describes it."""

    path: str
    factory: str
    args: dict[str, Any]
    nbytes: int

    @property
    def random(self) -> bool:
        return self.factory in _RANDOM

    def make(self, seed: int = 0, **overrides: Any) -> torch.Tensor:
        if self.random:
            overrides["generator"] = torch.Generator().manual_seed(seed)
        return getattr(torch, self.factory)(**{**self.args, **overrides}, device="cpu")


def load_tree(name: str, value: Any) -> Any:
    """Dicts and lists, from themselves, an OmegaConf node, YAML or JSON text, or the path of a file."""
    if isinstance(value, os.PathLike):
        return read_tree(value)
    if isinstance(value, str):
        text = value.lstrip("\ufeff")
        if "\n" not in text and (text.lower().endswith((".yaml", ".yml", ".json")) or os.path.isfile(text)):
            return read_tree(text)
        return parse_tree(text, name)
    if isinstance(value, Container):
        try:
            value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except (OmegaConfBaseException, RecursionError) as error:
            raise SamplerConfigError(f"{name} can't be resolved: {' '.join(str(error).split())}") from None
    check_size(name, value)
    return value


def parse_spec(name: str, spec: Any) -> tuple[Any, int]:
    """The spec with a Leaf in place of each tensor's description, and the bytes in one sample."""
    leaves: list[Leaf] = []
    tree = _node(name, load_tree(name, spec), leaves, depth=1)
    if (nbytes := sum(leaf.nbytes for leaf in leaves)) > 2**34:
        largest = max(leaves, key=lambda leaf: leaf.nbytes).path
        raise SamplerConfigError(
            f"One sample of {name} needs {nbytes / 2**30:,.1f} GiB, and the limit is 16. Shrink {largest}."
        )
    for leaf in leaves:
        try:  # Only torch knows which values and dtypes each function takes. It skips checks for a single element.
            leaf.make(0, **({"size": (2,)} if "size" in leaf.args else {}))
        except (RuntimeError, TypeError, ValueError, OverflowError) as error:
            reason = str(error).partition("\n")[0]
            raise SamplerConfigError(f"{leaf.path}: torch.{leaf.factory} refuses these args: {reason}") from None
    return tree, nbytes


def map_leaves(function: Callable[[Leaf], Any], node: Any) -> Any:
    if isinstance(node, Leaf):
        return function(node)
    if isinstance(node, dict):
        return {key: map_leaves(function, child) for key, child in node.items()}
    return type(node)(map_leaves(function, child) for child in node)


def _node(path: str, node: Any, leaves: list[Leaf], depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise SamplerConfigError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(node, Container):
        node = load_tree(path, node)
    if not (isinstance(node, Mapping) or _is_list(node)) or not node:
        raise SamplerConfigError(f"{path}={shown(node)} describes no tensor. {_LEAF_FORMS}")
    if not isinstance(node, Mapping):
        children = [_node(f"{path}[{i}]", child, leaves, depth + 1) for i, child in enumerate(node)]
        return tuple(children) if isinstance(node, tuple) else children
    if not _is_leaf(node):
        return {key: _node(f"{path}.{key}", child, leaves, depth + 1) for key, child in node.items()}
    if len(leaves) == _MAX_TENSORS:
        raise SamplerConfigError(f"{path} is past the limit of {_MAX_TENSORS} tensors in a sample. Use fewer.")
    leaves.append(_leaf(path, {key: value for key, value in node.items() if value is not None}))
    return leaves[-1]


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_leaf(node: Mapping[Any, Any]) -> bool:
    """A field of the sample may itself be called "shape", "dtype" or "args". Its value is then a spec."""
    args = node.get("args")
    if isinstance(args, Mapping) and isinstance(args.get("dtype"), str) and "shape" not in args:
        return True
    return any(key in node and not _holds_specs(node[key]) for key in _LEAF_KEYS)


def _holds_specs(value: Any) -> bool:
    return isinstance(value, Mapping) or (_is_list(value) and len(value) > 0 and isinstance(value[0], Mapping))


def _leaf(path: str, node: dict[Any, Any]) -> Leaf:
    if "tensor_factory" not in node and "args" not in node:
        _check_keys(path, node, ["shape", "dtype"], (), _LEAF_FORMS)
        factory, dtype = "zeros", _dtype(f"{path}.dtype", node["dtype"])
        args: dict[str, Any] = {"size": _shape(f"{path}.shape", node["shape"])}
    else:
        _check_keys(path, node, ["tensor_factory", "args"], (), _LEAF_FORMS)
        factory = _torch_name(f"{path}.tensor_factory", node["tensor_factory"], _FACTORIES)
        given, (required, defaults) = node["args"], _FACTORIES[factory]
        takes = f"{factory} takes {', '.join([*required, *defaults])} and dtype."
        if not isinstance(given, Mapping):
            raise SamplerConfigError(f"{path}.args={shown(given)} must be a mapping: {takes}")
        _check_keys(f"{path}.args", given, [*required, "dtype"], defaults, takes)
        dtype = _dtype(f"{path}.args.dtype", given["dtype"])
        args = defaults | {key: _argument(f"{path}.args.{key}", key, given[key]) for key in given if key != "dtype"}
        if factory == "eye" and args["m"] is None:
            args["m"] = args["n"]
        if factory == "arange" and not dtype.is_floating_point:  # torch would truncate these in silence.
            args = {key: whole(f"{path}.args.{key}", value, minimum=-MAX_SAMPLES) for key, value in args.items()}
    nbytes = _elements(path, args) * dtype.itemsize
    # Uninitialised memory would make a sample depend on more than the seed and its index.
    return Leaf(path, "zeros" if factory == "empty" else factory, {**args, "dtype": dtype}, nbytes)


def _check_keys(path: str, node: Mapping[Any, Any], required: list[str], optional: Collection[str], hint: str) -> None:
    known = [*required, *optional]
    for key in node:
        if key not in known:
            raise SamplerConfigError(f"{path} can't have the key {shown(key)}.{suggestion(str(key), known)} {hint}")
    for key in required:
        if key not in node:
            raise SamplerConfigError(f"{path} lacks {key}. {hint}")


def _torch_name(name: str, value: Any, options: Collection[str]) -> str:
    return choice(name, value.strip().removeprefix("torch.") if isinstance(value, str) else value, options)


def _dtype(name: str, value: Any) -> torch.dtype:
    return getattr(torch, _torch_name(name, str(value) if isinstance(value, torch.dtype) else value, _DTYPES.split()))


def _shape(name: str, value: Any) -> tuple[int, ...]:
    sizes = [value] if isinstance(value, int | float) else listed(name, value)
    if len(sizes) > MAX_DEPTH:
        raise SamplerConfigError(f"{name} has {len(sizes)} dimensions. The limit is {MAX_DEPTH}.")
    return tuple(whole(f"{name}[{i}]", size, minimum=1) for i, size in enumerate(sizes))


def _argument(name: str, key: str, value: Any) -> Any:
    if key == "size":
        return _shape(name, value)
    if key in ("n", "m", "steps"):
        return whole(name, value, minimum=1)
    if key in ("low", "high"):
        return whole(name, value, minimum=-(2**63), maximum=2**63 - 1)
    if key == "data" and _is_list(value) and value:
        return [_argument(f"{name}[{i}]", key, item) for i, item in enumerate(value)]
    if key in ("data", "fill_value") and (isinstance(value, bool) or (isinstance(value, float) and math.isinf(value))):
        return value  # Masks are filled with these.
    exact = number(name, value)
    return int(exact) if exact == exact.to_integral_value() and abs(exact) < 2**63 else float(exact)


def _elements(path: str, args: dict[str, Any]) -> int:
    if "size" in args:
        count = math.prod(args["size"])
    elif "step" in args:
        count = (args["end"] - args["start"]) / args["step"] if args["step"] else 0
    elif "data" in args:
        count = _count(args["data"])
    else:
        count = args["steps"] if "steps" in args else args["n"] * args.get("m", 1)
    if not 0 < count <= MAX_SAMPLES:
        problem = "more than 2^62 elements, which no memory holds" if count > 0 else "no elements"
        raise SamplerConfigError(f"{path} has {problem}. Check its sizes.")
    return math.ceil(count)


def _count(data: Any) -> int:
    return sum(map(_count, data)) if isinstance(data, list) else 1
