"""Hydra-style overrides on a config file, without the time that it takes to start Hydra."""

from __future__ import annotations

import re
from typing import Any

from megasamplers._files import parse_tree
from megasamplers._values import shown
from megasamplers.config.settings import flat_settings, plain_key, replaced_by
from megasamplers.errors import SamplerConfigError


def with_overrides(tree: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    """The sampler's settings: the file's `sampler` node or else the whole file, overridden and resolved."""
    tree = dict(tree)
    defaults = tree.pop("defaults", None)
    groups = [entry for entry in defaults if isinstance(entry, dict)] if isinstance(defaults, list) else []
    chosen = next(({"name": group["sampler"]} for group in groups if "sampler" in group), {})
    settings = tree
    if chosen or isinstance(tree.get("sampler"), dict):
        settings = tree["sampler"] = chosen | (tree["sampler"] if isinstance(tree.get("sampler"), dict) else {})
    for override in overrides:
        path, equals, text = override.partition("=")
        if not equals:
            raise SamplerConfigError(f"{shown(override)} must be KEY=VALUE.")
        path = path.strip().lstrip("+")
        *parents, key = ("name" if path == "sampler" else path.removeprefix("sampler.")).split(".")
        # A path into another node of the file, such as model.micro_batch_size, is there to be interpolated.
        node = tree if parents and parents[0] in tree and not path.startswith("sampler.") else settings
        for parent in parents:
            if not isinstance(node.get(parent), dict | None):
                raise SamplerConfigError(f"{path} can't be set, because {parent} is not a mapping. Give all of it.")
            node[parent] = dict(node.get(parent) or {})
            node = node[parent]
        if node is settings:
            for spelling in [spelling for spelling in node if plain_key(spelling) in replaced_by(plain_key(key))]:
                del node[spelling]
        node[key] = _value(path, text.strip())
    return flat_settings(_resolved(tree, nested=settings is not tree) if "${" in str(settings) else settings, {})


def _value(key: str, text: str) -> Any:
    if text.startswith("{"):
        text = re.sub(r":(?=\S)", ": ", text)  # Hydra's {12:[2,1]} isn't YAML without the space.
    return parse_tree(text, f"The value of {key}")


def _resolved(tree: dict[str, Any], nested: bool) -> Any:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        config = OmegaConf.create(tree)
        return OmegaConf.to_container(config.sampler if nested else config, resolve=True)
    except (OmegaConfBaseException, RecursionError) as error:
        raise SamplerConfigError(f"The config can't be resolved: {str(error).splitlines()[0]}") from None
