"""A corpus and its sampler, from a config's keys."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from megasamplers._values import number, optional_whole, pairs, shown, whole
from megasamplers.corpus.caps import Caps
from megasamplers.corpus.edits import MixSettings
from megasamplers.corpus.order import Source
from megasamplers.corpus.sampler import CorpusSampler, HeldOutSampler
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.schedule import as_schedule, checked_size

if TYPE_CHECKING:
    from megasamplers.corpus.dataset import Corpus

_HELD_OUT_KEYS = ("global_batch_size", "data_parallel_rank", "data_parallel_size", "group")


def corpus_in(values: dict[str, Any], data: Any, row_defaults: Mapping[str, Any]) -> Corpus:
    """Takes the keys that describe rows out of `values`. Hydra gives them all, so a default counts as not given."""
    from megasamplers.corpus.data_path import part_named
    from megasamplers.corpus.dataset import Corpus

    rows = {key: values.pop(key, None) for key in row_defaults}
    rows = {key: value for key, value in rows.items() if value is not None and value != row_defaults[key]}
    if data is None:
        if missing := [key for key in ("data_path", "seq_length") if key not in rows | values]:
            raise SamplerConfigError(f"The corpus sampler needs {missing[0]}. Add it to the config, or pass a Corpus.")
        seq_length, seed, weights = values["seq_length"], values["seed"], values.pop("weights", None)
        return Corpus.from_data_path(rows.pop("data_path"), seq_length, seed=seed, weights=weights, **rows)
    corpus = data if isinstance(data, Corpus) else Corpus({"data": data})
    values["part"] = part = part_named(rows.pop("part", corpus.part or "train"))
    if corpus.part not in (None, part):
        raise SamplerConfigError(
            f"part={part}, but the corpus holds the part {corpus.part}. Build it with part={part}."
        )
    if all(getattr(source, "pad_token", None) == rows.get("pad_token") for source in corpus.sources.values()):
        rows.pop("pad_token", None)
    if rows:
        raise SamplerConfigError(
            f"{next(iter(rows))} is for building a corpus, but one was passed. Remove it, or pass None as the data."
        )
    lengths = {getattr(one, "seq_length", getattr(one, "max_length", None)) for one in corpus.sources.values()}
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
    return corpus


def corpus_sampler(
    corpus: Corpus,
    micro_batch_size: int,
    seed: int = 0,
    part: str | None = None,
    weights: Any = None,
    temperature: Any = None,
    changes: Any = None,
    max_epochs: Any = None,
    train_samples: Any = None,
    **extras: Any,
) -> CorpusSampler | HeldOutSampler:
    from megasamplers.corpus.data_path import part_named

    seed = whole("seed", seed, 0, 2**64 - 1)
    if part_named(part or corpus.part or "train") == "train":
        mix_of = functools.partial(_mix, seed, weights, temperature, changes, max_epochs, train_samples)
        return CorpusSampler(corpus, mix_of, micro_batch_size=micro_batch_size, **extras)
    # One config serves all parts, and what it says about the course of the run is for training alone.
    options = {key: value for key, value in extras.items() if key in _HELD_OUT_KEYS}
    if size := checked_size("global_batch_size", options.get("global_batch_size")):
        options["global_batch_size"] = as_schedule(size).thresholds[-1][1]
    mix = _mix(seed, weights, temperature, None, None, None, corpus)
    return HeldOutSampler(corpus, mix, micro_batch_size=micro_batch_size, **options)


def _mix(
    seed: int, weights: Any, temperature: Any, changes: Any, max_epochs: Any, train_samples: Any, corpus: Corpus
) -> MixSettings:
    stages = {0: _first_weights(corpus, weights, temperature)}
    fingerprints = zip(corpus.names, corpus.fingerprint.values(), strict=True)
    sources = [Source(name, **fingerprint) for name, fingerprint in fingerprints]
    given = list(changes.items()) if isinstance(changes, Mapping) else pairs("changes", changes or ())
    later = {whole("a position in changes", n): corpus.weights_from(w, f"changes[{n}]", others=0) for n, w in given}
    if len(later) != len(given):
        raise SamplerConfigError("changes names one position twice. Give each position one set of weights.")
    return MixSettings(seed, sources, stages | later, _caps(corpus, max_epochs, train_samples))


def _first_weights(corpus: Corpus, weights: Any, temperature: Any) -> np.ndarray:
    if temperature is None:
        return corpus.weights_from({} if weights is None else weights)
    if weights is not None or corpus.weights is not None:
        raise SamplerConfigError("temperature sets the weights, and so does weights or data_path. Keep one of the two.")
    if (heat := float(number("temperature", temperature))) <= 0:
        raise SamplerConfigError(f"temperature={shown(temperature)} must be above 0. At 1, sources count by size.")
    largest = max(corpus.sizes)
    return np.array([(size / largest) ** (1 / heat) for size in corpus.sizes])


def _caps(corpus: Corpus, max_epochs: Any, train_samples: Any) -> Caps | None:
    train_samples = optional_whole("train_samples", train_samples, 1)
    if max_epochs is None:
        return None
    if train_samples is None:
        raise SamplerConfigError("max_epochs needs the length of the run. Set train_samples to its number of rows.")
    rows = np.full(len(corpus.names), np.inf)
    for name, cap in max_epochs.items() if isinstance(max_epochs, Mapping) else [(None, max_epochs)]:
        if (epochs := number("max_epochs", cap)) <= 0:
            raise SamplerConfigError(f"max_epochs={shown(max_epochs)} must be above 0. Weight 0 leaves a source out.")
        for place in range(len(rows)) if name is None else corpus.places_of(name, "max_epochs"):
            rows[place] = min(int(epochs * corpus.sizes[place]), 2**62)
    return Caps(train_samples, rows)
