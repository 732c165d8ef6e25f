"""KEY=VALUE as every command reads it: Hydra's overrides, mostly without the time that it takes to start Hydra."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Container
from typing import Any

from megasamplers._files import parse_tree
from megasamplers._values import shown, whole
from megasamplers.config.keys import LOADER_KEYS
from megasamplers.config.nemo import corpus_settings, loader_settings, split_node
from megasamplers.config.settings import flat_settings, plain_key, replaced_by
from megasamplers.errors import SamplerConfigError

# What YAML reads in another way: functions, escapes, ${...} in a mapping, and words in a list (`no` is a language).
_HYDRAS_OWN = re.compile(r"\(|\\[ ,]|^\{.*\$\{|^\[.*([^\d\s,.\[\]]|(?<![\d.])0\d)")
# A colon after a key, and not one in quotes or in a URL's scheme, password or port.
_COLON = re.compile(
    r"""(?P<kept>(?<![^\s:,{\[])("[^"]*"|'[^']*')|://([^\s,{}@]*@)?([\w.-]+:\d{2,5}(?![.\d]))?)|:(?=\S)"""
)


def with_overrides(tree: dict[str, Any], overrides: list[str], starts_workers: bool = False) -> dict[str, Any]:
    """The sampler's settings: the file's `sampler` node or else the whole file, overridden and resolved."""
    tree = dict(tree)
    defaults = tree.pop("defaults", None)
    groups = [entry for entry in defaults if isinstance(entry, dict)] if isinstance(defaults, list) else []
    chosen = next(
        ({"name": group[key]} for group in groups for key in group if re.match("/?sampler(@|$)", str(key))), {}
    )
    settings = tree
    has_model = isinstance(tree.get("model"), dict)
    if chosen or has_model or isinstance(tree.get("sampler"), dict):
        settings = tree["sampler"] = chosen | (tree["sampler"] if isinstance(tree.get("sampler"), dict) else {})
    for override in overrides:
        path, text = split_override(override)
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
        node[key] = override_value(path, text)
    is_plain = not has_model and "${" not in str(settings)
    unused = () if starts_workers else LOADER_KEYS  # Their values may need variables that only the job has.
    return flat_settings(settings if is_plain else _resolved(tree, settings is not tree, unused), {})


def split_override(override: str, example: str = "seed=7") -> tuple[str, str]:
    key, equals, text = override.partition("=")
    if not equals:
        raise SamplerConfigError(f"{shown(override)} is not an override. Write KEY=VALUE, as in {example}.")
    return key.strip().lstrip("+"), text.strip()


def override_value(key: str, text: str) -> Any:
    if "storage_options" not in plain_key(key):
        return _value(key, text)
    # A parser's error may quote a secret. Half a mapping means that the shell has made other words of the rest.
    with contextlib.suppress(SamplerConfigError):
        if text.endswith("}") or not text.startswith("{"):
            return _value(key, text)
    raise SamplerConfigError(
        f"The value of {key} can't be read.\nQuote it for the shell and for YAML, as in "
        "\"storage_options={key: 'a', secret: 'b'}\"."
    )


def _value(key: str, text: str) -> Any:
    with contextlib.suppress(SamplerConfigError):
        return whole(key, text, -(2**64), 2**64)  # To YAML and to Hydra, 1e3 is no integer.
    if _HYDRAS_OWN.search(text):
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException

        with contextlib.suppress(HydraException, RecursionError):
            if not (parsed := OverridesParser.create().parse_overrides([f"key={text}"])[0]).is_sweep_override():
                return parsed.value()
    if text.startswith("{"):  # Hydra's {12:[2,1]} isn't YAML without the space.
        text = _COLON.sub(lambda found: found["kept"] or ": ", text)
    elif re.match(r"0\s*:\s+\d", text) or text.count("[") != text.count("]"):
        return text  # A schedule. Or a broken list, for which whatever reads it has a clearer error than YAML's.
    return parse_tree(text, f"The value of {key}")


def _resolved(tree: dict[str, Any], nested: bool, unused: Container[str]) -> Any:
    """The sampler's settings, and for a NeMo config what it inherits from `model`. Nothing else is resolved."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        config = OmegaConf.create(_readable(tree, unused))
        settings: Any = OmegaConf.to_container(config.sampler if nested else config, resolve=True)
        if not isinstance(tree.get("model"), dict):
            return settings
        given = {plain_key(key): value for key, value in settings.items() if value is not None}
        train = split_node(config.model, "train") or {}
        return corpus_settings(config.model, "train", given) or loader_settings(config.model, train, True, given)
    except (OmegaConfBaseException, RecursionError) as error:
        raise SamplerConfigError(f"The config can't be resolved: {str(error).splitlines()[0]}") from None


def _readable(node: Any, unused: Container[str]) -> Any:
    """OmegaConf refuses a whole file for one value that it can't hold. Here such a value fails only if it is used."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if isinstance(node, dict):
        needed = (key for key in node if not (key in unused and "${" in str(node[key])))
        return {key: _readable(node[key], unused) for key in needed if isinstance(key, str | int | float)}
    if isinstance(node, list):
        return [_readable(item, unused) for item in node]
    try:
        if not isinstance(node, int | float | None):
            OmegaConf.create([node])
    except OmegaConfBaseException:
        return "${a_value_that_is_malformed}"
    return node
