"""`name=corpus`: our corpus in place of the script's datasets, from Megatron's arguments."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from megasamplers._values import whole
from megasamplers.config import build_sampler
from megasamplers.config.keys import LOADER_KEYS
from megasamplers.config.megatron import Job
from megasamplers.corpus.dataset import Corpus
from megasamplers.datasets.ordered import OrderedDataset
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.megatron.refusals import LAUNCHER_KEYS
from megasamplers.megatron_data.arguments import data_paths, paths_and_weights
from megasamplers.megatron_data.split import PARTS, split_ranges
from megasamplers.orders import SequentialOrder

_MASKS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")
_ROW_KEYS = ("data_path", "split", "weights", "packing", "shuffle", "eod_token", "create_attention_mask", *_MASKS)
_NO_TOKEN = -1  # What GPTDataset takes for padding if the tokenizer has no pad token that it can use.


class JobCorpus(Corpus):
    """A part of the job's data. As in a GPTDataset, the model doesn't learn to predict padding in the files."""

    sampler_settings: dict[str, Any]  # Of the training part: the keys that are left for its sampler.
    pad_token = _NO_TOKEN

    def get_in_epoch(self, index: int, epoch: int) -> Any:
        row = super().get_in_epoch(index, epoch)
        row["loss_mask"][row["labels"] == self.pad_token] = 0
        for key in ("tokens", "labels"):  # The embedding may have no place for it.
            row[key][row[key] == self.pad_token] = 0
        return row


def _pad_token(tokenizer: Any, even_if_ambiguous: bool) -> int:
    """Megatron takes no notice of one that is also another special token. Its tokenizers raise for what they lack."""

    def get(name: str) -> Any:
        with contextlib.suppress(Exception):
            return getattr(tokenizer, name)

    others = [token for name, token in (get("special_tokens_dict") or {}).items() if name != "pad_token"]
    pad = get("pad")
    ambiguous = pad in (others or [get("eos"), get("eod")]) and not even_if_ambiguous
    return _NO_TOKEN if pad is None or ambiguous else pad


def build_corpus(job: Job, settings: dict[str, Any], sizes: Any, tokenizer: Any) -> list[Any]:
    """Every rank gets all three parts, whichever the script reads on: they cost nothing until they are read."""
    if settings.get("packing", "chunk") != "chunk":
        raise SamplerConfigError("Megatron's loop takes rows of one length, so packing must be chunk. Remove the key.")
    lists, split = data_paths(job.arguments)
    if "data_path" in settings and split is None and (lists["valid"] or lists["test"]):
        lists["train"] = settings["data_path"]
    elif "data_path" in settings or job["data_args_path"]:  # Our reader of the file also takes labels and comments.
        lists, split = dict.fromkeys(PARTS, settings.get("data_path", job["data_args_path"])), job["split"]
    if not lists["train"]:
        raise SamplerConfigError("name=corpus needs .bin/.idx files. Give Megatron's --data-path or one of its kin.")

    config = {name: bool(job[name]) for name in _MASKS} | {"seed": job["seed"], "seq_length": job["seq_length"]}
    config |= {"create_attention_mask": bool(job["create_attention_mask_in_dataloader"]), "split": split}
    config |= {"train_samples": job.samples} if "max_epochs" in settings else {}
    config |= {key: value for key, value in settings.items() if key not in (*LOADER_KEYS, *LAUNCHER_KEYS)}
    if "eod_token" not in config and any(config[name] for name in _MASKS):
        config["eod_token"] = tokenizer.eod
    pad = whole(
        "pad_token", config.pop("pad_token", _pad_token(tokenizer, job["allow_ambiguous_pad_tokens"])), -(2**63)
    )
    train = _part(config | {"data_path": lists["train"]}, "train", pad)
    train.sampler_settings = {key: value for key, value in config.items() if key not in _ROW_KEYS}

    parts: list[Any] = [train]
    shares = split_ranges(config["split"] or 1)
    for place, part in enumerate(PARTS[1:], 1):
        paths = lists[part]
        if not paths or (lists["train"] is paths and part not in shares):
            parts.append(None)
        elif lists["train"] is paths:
            parts.append(_held_out(config | {"data_path": paths}, part, part, sizes[place], pad))
        else:  # Other files, all of which are held out, and which the training's weights don't name.
            own = config | {"weights": None, "temperature": None, "split": None}
            several = part == "valid" and job["multiple_validation_sets"]
            each = [[path] for path in paths_and_weights(paths)[0]] if several else [paths]
            datasets = [_held_out(own | {"data_path": one}, "train", part, sizes[place], pad) for one in each]
            parts.append(datasets if several else datasets[0])
    return parts


def _part(config: dict[str, Any], part: str, pad_token: int) -> JobCorpus:
    options = {key: config[key] for key in (*_ROW_KEYS, "seq_length", "seed") if config.get(key) is not None}
    corpus: Any = JobCorpus.from_data_path(part=part, **options)
    corpus.pad_token = pad_token
    return corpus


def _held_out(config: dict[str, Any], documents: str, part: str, samples: int | None, pad: int) -> OrderedDataset:
    """As many rows as Megatron asks for, in the training's mix, or else each row once. Megatron's loader reads them."""
    corpus = _part(config, documents, pad)
    corpus.part = part  # Files of its own are read whole, as a training part without a split is.
    mix = {"name": "corpus", "part": part, "seed": config["seed"], "temperature": config.get("temperature")}
    alone = {"micro_batch_size": 1, "data_parallel_rank": 0, "data_parallel_size": 1}
    order = build_sampler(mix | alone, corpus).order if samples else SequentialOrder(len(corpus))
    dataset: Any = OrderedDataset(corpus, order, samples or len(corpus))
    dataset.split = importlib.import_module("megatron.core.datasets.utils").Split[part]  # For evaluation's batch sizes.
    return dataset
