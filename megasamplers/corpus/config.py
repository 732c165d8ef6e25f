"""A corpus and its sampler, from a config's keys."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from megasamplers._values import choice, flag, number, optional_whole, shown, whole
from megasamplers.corpus.account.longer_rows import CHOICES
from megasamplers.corpus.account.records import Source
from megasamplers.corpus.caps import Caps
from megasamplers.corpus.edits import MixSettings, by_size
from megasamplers.corpus.held_out import HeldOutSampler
from megasamplers.corpus.sampler import CorpusSampler
from megasamplers.corpus.weights import names_in_stages, stages_in
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.schedule import as_schedule, checked_size, tokens_in

if TYPE_CHECKING:
    from megasamplers.corpus.dataset import Corpus

_HELD_OUT_KEYS = ("global_batch_size", "data_parallel_rank", "data_parallel_size", "group")


def corpus_in(values: dict[str, Any], data: Any, row_defaults: Mapping[str, Any]) -> Corpus:
    """Takes the keys that describe rows out of `values`. Hydra gives them all, so a default counts as not given."""
    from megasamplers.corpus.dataset import Corpus
    from megasamplers.corpus.lists.data_path import part_named

    rows = {key: values.pop(key, None) for key in row_defaults}
    rows = {key: value for key, value in rows.items() if value is not None and value != row_defaults[key]}
    if data is None:
        if not rows.keys() & {"data_path", "sources"} or "seq_length" not in values:
            missing = "seq_length" if rows.keys() & {"data_path", "sources"} else "data_path or sources"
            raise SamplerConfigError(f"The corpus sampler needs {missing}. Add it to the config, or pass a Corpus.")
        keys = {key: values.get(key) for key in ("seq_length", "seed", "stages", "changes")}
        values["row_length"] = values["seq_length"]
        return Corpus.from_config(rows | keys | {"weights": values.pop("weights", None)})
    corpus = data if isinstance(data, Corpus) else Corpus({"data": data})
    values["part"] = part = part_named(rows.pop("part", corpus.part or "train"))
    if corpus.part not in (None, part):
        raise SamplerConfigError(
            f"part={part}, but the corpus holds the part {corpus.part}. Build it with part={part}."
        )
    if all(getattr(shard, "pad_token", None) == rows.get("pad_token") for shard in corpus.shards.datasets):
        rows.pop("pad_token", None)
    if rows:
        raise SamplerConfigError(
            f"{next(iter(rows))} is for building a corpus, but one was passed. Remove it, or pass None as the data."
        )
    lengths = {getattr(one, "seq_length", getattr(one, "max_length", None)) for one in corpus.shards.datasets}
    if (
        len(lengths) == 1
        and (own := lengths.pop())
        and whole("seq_length", values.setdefault("seq_length", own)) != own
    ):
        raise SamplerConfigError(
            f"seq_length={values['seq_length']}, but the corpus has rows of {own}. Remove the key."
        )
    schedules = (values.get(key) for key in ("step_batch_size_schedule", "global_batch_size"))
    if "seq_length" not in values and any(isinstance(text, str) and ":" in text for text in schedules):
        raise SamplerConfigError("A corpus's batch schedule counts in tokens, so it needs seq_length. Add that.")
    values["row_length"] = values.get("seq_length")
    return corpus


class _Keys(NamedTuple):
    """Those that say what the mix is."""

    weights: Any = None
    temperature: Any = None
    changes: Any = None
    stages: Any = None
    max_epochs: Any = None
    train_samples: Any = None
    train_tokens: Any = None
    row_length: Any = None
    longer_rows: Any = None


def corpus_sampler(
    corpus: Corpus, micro_batch_size: int, seed: int = 0, part: str | None = None, unedited: Any = None, **extras: Any
) -> CorpusSampler | HeldOutSampler:
    from megasamplers.corpus.lists.data_path import part_named

    seed, keys = whole("seed", seed, 0, 2**64 - 1), _Keys(*(extras.pop(key, None) for key in _Keys._fields))
    keys = keys._replace(row_length=optional_whole("seq_length", keys.row_length, 1))
    if part_named(part or corpus.part or "train") == "train":
        mix_of, unedited = functools.partial(_mix, seed, keys), unedited is not None and flag("unedited", unedited)
        return CorpusSampler(corpus, mix_of, unedited, micro_batch_size=micro_batch_size, **extras)
    # One config serves all parts, and what it says about the course of the run is for training alone.
    options = {key: value for key, value in extras.items() if key in _HELD_OUT_KEYS}
    if size := checked_size("global_batch_size", options.get("global_batch_size")):
        options["global_batch_size"] = as_schedule(size).thresholds[-1][1]
    mix = MixSettings(seed, corpus.listing, {0: _first_weights(corpus, keys)[0]}, None)
    return HeldOutSampler(corpus, mix, micro_batch_size=micro_batch_size, **options)


def train_samples_in(train_samples: Any, train_tokens: Any, seq_length: Any) -> int | None:
    """The length of a run, which either key may give."""
    if train_tokens is None:
        return optional_whole("train_samples", train_samples, 1)
    if train_samples is not None:
        raise SamplerConfigError("train_tokens and train_samples both set the run's length. Keep one of the two.")
    rows = tokens_in("train_tokens", train_tokens) // _row_length("train_tokens", seq_length)
    return whole("the rows in train_tokens", rows, 1)


def _row_length(key: str, seq_length: Any) -> int:
    if seq_length is None:
        raise SamplerConfigError(f"{key} counts in tokens, so it needs seq_length. Add that.")
    return whole("seq_length", seq_length, 1)


def _mix(seed: int, keys: _Keys, corpus: Corpus) -> MixSettings:
    first, exponent = _first_weights(corpus, keys)
    train_samples = train_samples_in(keys.train_samples, keys.train_tokens, keys.row_length)
    later = _stages(corpus, keys) if keys.stages else _changes(corpus, keys.changes, train_samples)
    caps, exponent = _caps(corpus, keys.max_epochs, train_samples), None if 0 in later else exponent
    tokens = None if keys.train_tokens is None else tokens_in("train_tokens", keys.train_tokens)
    sources, stages = _with_longer_rows(corpus, keys.longer_rows), {0: first} | later
    return MixSettings(
        seed, sources, stages, caps, bool(keys.stages), exponent, corpus.shards.as_prefixes, keys.row_length, tokens
    )


def _with_longer_rows(corpus: Corpus, given: Any) -> list[Source]:
    sources = corpus.listing
    for name, value in given.items() if isinstance(given, Mapping) else [(None, "raise" if given is None else given)]:
        value = choice("longer_rows" if name is None else f"longer_rows[{name}]", value, CHOICES)
        for place in range(len(sources)) if name is None else corpus.places_of(name, "longer_rows"):
            sources[place] = sources[place]._replace(longer_rows=value)
    return sources


def _stages(corpus: Corpus, keys: _Keys) -> dict[int, np.ndarray]:
    """By the number of trained tokens that each waits for."""
    if keys.changes:
        raise SamplerConfigError(
            "stages and changes both set later weights, in tokens and in rows. Keep one of the two."
        )
    given, length = stages_in("stages", keys.stages), _row_length("stages", keys.row_length)
    later = {tokens_in("a count in stages", n): corpus.weights_from(w, f"stages[{n}]", others=0) for n, w in given}
    if len(later) != len(given):
        raise SamplerConfigError("stages names one count of tokens twice. Give each count one set of weights.")
    whole("the rows before a stage", -(-max(later) // length))
    return later


def _changes(corpus: Corpus, changes: Any, train_samples: int | None) -> dict[int, np.ndarray]:
    given, hint = stages_in("changes", changes), "To count in tokens, use stages in its place."
    if texts := [n for n, _ in given if isinstance(n, str) and n.strip()[-1:].upper() in (*"KMBT",)]:
        raise SamplerConfigError(f"changes counts in rows, and {shown(texts[0])} is not a number of them. {hint}")
    later = {whole("a position in changes", n): corpus.weights_from(w, f"changes[{n}]", others=0) for n, w in given}
    if len(later) != len(given):
        raise SamplerConfigError("changes names one position twice. Give each position one set of weights.")
    if (last := max(later, default=0)) > (10 * train_samples if train_samples else max(100 * len(corpus), 10**5)):
        end = f"train_samples={train_samples}" if train_samples else f"an epoch of {len(corpus)} rows"
        warnings.warn(f"changes counts in rows, and its entry {last} lies far past {end}. {hint}", stacklevel=2)
    return later


def _first_weights(corpus: Corpus, keys: _Keys) -> tuple[np.ndarray, float | None]:
    """And the power of the sources' sizes that they are, if they go by those."""
    are_given = keys.weights is not None or corpus.weights is not None
    if keys.temperature is None:
        staged = names_in_stages(keys.stages, keys.changes)
        return corpus.weights_from(
            {} if keys.weights is None else keys.weights, staged=staged
        ), None if are_given else 1
    if are_given:
        raise SamplerConfigError("temperature sets the weights, and so does weights or data_path. Keep one of the two.")
    if (heat := float(number("temperature", keys.temperature))) <= 0:
        raise SamplerConfigError(f"temperature={shown(keys.temperature)} must be above 0. At 1, sources count by size.")
    return by_size(corpus.sizes, 1 / heat), 1 / heat


def _caps(corpus: Corpus, max_epochs: Any, train_samples: int | None) -> Caps | None:
    if max_epochs is None:
        return None
    if train_samples is None:
        raise SamplerConfigError("max_epochs needs the length of the run. Set train_samples in rows, or train_tokens.")
    rows = np.full(len(corpus.names), np.inf)
    for name, cap in max_epochs.items() if isinstance(max_epochs, Mapping) else [(None, max_epochs)]:
        if (epochs := number("max_epochs", cap)) <= 0:
            raise SamplerConfigError(f"max_epochs={shown(max_epochs)} must be above 0. Weight 0 leaves a source out.")
        for place in range(len(rows)) if name is None else corpus.places_of(name, "max_epochs"):
            rows[place] = min(int(epochs * corpus.sizes[place]), 2**62)
    return Caps(train_samples, rows)
