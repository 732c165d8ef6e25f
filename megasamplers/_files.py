"""Reads the text, YAML and JSON files that users give, however their editor saved them."""

from __future__ import annotations

import json
import os
import re
from typing import Any

import yaml

from megasamplers._urls import is_url
from megasamplers._values import MAX_BYTES, MAX_DEPTH, check_size, shown
from megasamplers.errors import SamplerConfigError
from megasamplers.remote.access import survey, surveying
from megasamplers.remote.files import RemoteFile


def read_text(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> str:
    """A file's text, with no byte-order mark and with Unix line ends."""
    try:
        if is_url(str(path)):
            with surveying(survey().access) as access:
                remote = RemoteFile.at(access.taking_secrets(str(path)))
            data = remote.read([(0, min(remote.size, max_bytes + 1))])
        else:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read(max_bytes + 1)
    except OSError as error:
        raise SamplerConfigError(f"Can't read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise SamplerConfigError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SamplerConfigError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_tree(path: str | os.PathLike[str]) -> Any:
    """The dicts, lists and scalars in a YAML or JSON file."""
    text = read_text(path)
    return parse_tree(text, str(path), json_only=str(path).lower().endswith(".json"))


def parse_tree(text: str, name: str, json_only: bool = False) -> Any:
    """The dicts, lists and scalars in YAML or JSON text. `name` says in errors where the text came from."""
    if len(text) > MAX_BYTES:
        raise SamplerConfigError(f"{name} is larger than the limit of 16 MiB.")
    try:
        try:
            tree = json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError:
            if json_only:
                raise
            _check_yaml_depth(text)
            tree = yaml.load(text, _Loader)
    except RecursionError:
        raise SamplerConfigError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except (ValueError, TypeError, yaml.YAMLError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        if "storage_options" in text:  # A password that begins with "!" is taken for a tag.
            reason = re.sub(r"the tag \S+", "a tag", reason)
        raise SamplerConfigError(f"{name} is not valid {'JSON' if json_only else 'YAML'}: {reason}") from None
    check_size(name, tree)
    return tree


def _without_repeats(items: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Both parsers would let the last of two equal keys win in silence."""
    result: dict[Any, Any] = {}
    for key, value in items:
        if key in result:
            raise ValueError(f"the key {shown(key)} is given twice")
        result[key] = value
    return result


def _check_yaml_depth(text: str) -> None:
    """libyaml's composer recurses in C, where deep nesting is a crash and not an error."""
    depth = 0
    try:
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise RecursionError
    except yaml.YAMLError as error:  # Newer versions read ahead, and reach a limit of their own first.
        raise RecursionError if "nesting depth" in str(error) else error from None


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if not hasattr(node, "flattened"):
            _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            super().flatten_mapping(node)
            for key, _ in node.value:  # A source named `no` is Norwegian, and YAML 1.1 would make it False.
                key.tag = key.tag.replace("2002:bool", "2002:str")
            # Merges of merges double in length at each level unless overridden keys are dropped.
            node.value = list({str(key.value): (key, value) for key, value in node.value}.values())
            vars(node)["flattened"] = True

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int | str:
        # YAML 1.1 reads 010 as eight and 10:30 as 630, which nobody who types a size or a schedule means. The trainer's
        # OmegaConf does read eight, so taking it for ten would describe another run.
        if re.fullmatch(r"[-+]?0[0_]*[1-7]_*[0-7][0-7_]*", node.value):
            raise ValueError(f"{node.value} would be read as an octal number. Remove the leading zero")
        return node.value if ":" in node.value else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
