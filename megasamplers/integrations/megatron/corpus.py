"""`name=corpus`: our corpus in place of the script's datasets, from Megatron's arguments."""

from __future__ import annotations

import contextlib
import importlib
import json
from typing import Any

from megasamplers._values import whole
from megasamplers.config import build_sampler
from megasamplers.config.keys import FILE_KEYS, LOADER_KEYS
from megasamplers.config.megatron import Job
from megasamplers.corpus.account.records import label_of
from megasamplers.corpus.dataset import Corpus
from megasamplers.corpus.lists.data_path import read_entries
from megasamplers.datasets.ordered import OrderedDataset
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.megatron.refusals import LAUNCHER_KEYS
from megasamplers.megatron_data.arguments import data_paths, paths_and_weights
from megasamplers.megatron_data.split import PARTS, split_ranges
from megasamplers.orders import SequentialOrder
from megasamplers.remote.access import Access, surveying

_MASKS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")
_ROW_KEYS = {*FILE_KEYS, "exclude", "split", "weights", "packing", "shuffle", "eod_token", "create_attention_mask"}
_ROW_KEYS |= {*_MASKS, "inter_document_masking", "storage_options"}
_LATER_WEIGHTS = ("stages", "changes")  # `weights` may leave out the sources that these name.
_NO_TOKEN = -1  # What GPTDataset takes for padding if the tokenizer has no pad token that it can use.


class JobCorpus(Corpus):
    """A part of the job's data. As in a GPTDataset, the model doesn't learn to predict padding in the files."""

    sampler_settings: dict[str, Any]  # Of the training part: the keys that are left for its sampler.
    held_out = ""  # Of the training part: a digest of the other parts, if they list shards.
    script_differs: str | None = None  # Of the training part: how the script's own datasets depart from the arguments.
    pad_token = _NO_TOKEN
    is_cut = False  # Under context parallelism Megatron cuts every entry of a batch along its tokens.

    def get_in_epoch(self, index: int, epoch: int) -> Any:
        row = super().get_in_epoch(index, epoch)
        row["loss_mask"][row["labels"] == self.pad_token] = 0
        for key in ("tokens", "labels"):  # The embedding may have no place for it.
            row[key][row[key] == self.pad_token] = 0
        if self.is_cut:
            row["dataset_id"] = row["tokens"].new_full(row["tokens"].shape, row["dataset_id"])
        return row


def _attribute(tokenizer: Any, name: str) -> Any:
    """Megatron's tokenizers raise for what they lack."""
    with contextlib.suppress(Exception):
        return getattr(tokenizer, name)


def _pad_token(tokenizer: Any, even_if_ambiguous: bool) -> int:
    """Megatron takes no notice of one that is also another special token."""
    pad, eos, eod, special = (_attribute(tokenizer, name) for name in ("pad", "eos", "eod", "special_tokens_dict"))
    others = [token for name, token in (special or {}).items() if name != "pad_token"]
    ambiguous = pad in (others or [eos, eod]) and not even_if_ambiguous
    return _NO_TOKEN if pad is None or ambiguous else pad


def build_corpus(job: Job, settings: dict[str, Any], sizes: Any, tokenizer: Any) -> list[Any]:
    """Every rank gets all three parts, whichever the script reads on: they cost nothing until they are read."""
    if settings.get("packing", "chunk") != "chunk":
        raise SamplerConfigError("Megatron's loop takes rows of one length, so packing must be chunk. Remove the key.")
    lists, split = data_paths(job.arguments)
    own_files = split is None and bool(lists["valid"] or lists["test"])  # Whether the held-out parts have them.
    config = {"split": split if own_files or FILE_KEYS.isdisjoint(settings) else job["split"]}
    config |= _config(job, settings, tokenizer)
    if FILE_KEYS.isdisjoint(settings):
        if not lists["train"]:
            raise SamplerConfigError(
                "name=corpus needs token files. Give the key sources, or Megatron's --data-path or --train-data-path."
            )
        config["data_path"] = job["data_args_path"] or lists["train"]  # Our reader also takes labels and comments.
    pad = whole(
        "pad_token", config.pop("pad_token", _pad_token(tokenizer, job["allow_ambiguous_pad_tokens"])), -(2**63)
    )
    train = _part(config, "train", pad)
    train.megatron_cache = job["data_cache_path"] or ""
    train.sampler_settings = {key: value for key, value in config.items() if key not in _ROW_KEYS}

    parts: list[Any] = [train]
    shares = split_ranges(config["split"] or 1)
    for part, samples in zip(PARTS[1:], sizes[1:], strict=True):
        if samples and part == "valid" and job["dataloader_type"] == "single":
            samples += job["consumed_valid_samples"] or 0  # Megatron asks as if it always had today's batch size.
        if not own_files:
            has_part = part in shares or (samples != 0 and _has_section(config, part))
            parts.append(_held_out(config, part, samples, pad) if has_part else None)
        elif paths := lists[part]:  # All of them are held out, and the training's weights don't name them.
            own = config | dict.fromkeys(("sources", "split", "weights", "temperature", *_LATER_WEIGHTS))
            several = part == "valid" and job["multiple_validation_sets"]
            each = [[path] for path in paths_and_weights(paths)[0]] if several else [paths]
            datasets = [_held_out(own | {"data_path": {part: one}}, part, samples, pad) for one in each]
            parts.append(datasets if several else datasets[0])
        else:
            parts.append(None)
    corpora = [one.dataset for each in parts[1:] if each for one in (each if isinstance(each, list) else [each])]
    for corpus in (train, *corpora):
        corpus.is_cut = (job["context_parallel_size"] or 1) > 1
    if any(corpus.lists_folders for corpus in corpora):
        train.held_out = f"{label_of(json.dumps([corpus.fingerprint for corpus in corpora], sort_keys=True)):x}"
    return parts


def _has_section(config: dict[str, Any], part: str) -> bool:
    """Whether `data_path` has a list of its own for that part, as in `{train: ..., valid: ...}`."""
    with contextlib.suppress(SamplerConfigError), surveying(Access(config.get("storage_options"))) as access:
        return bool(config.get("data_path") and read_entries(access.taking_secrets(config["data_path"]), None, part))
    return False


def _config(job: Job, settings: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """The keys, and where they are silent Megatron's arguments."""
    config = {name: bool(job[name]) for name in _MASKS} | {"seed": job["seed"], "seq_length": job["seq_length"]}
    config["create_attention_mask"] = bool(job["create_attention_mask_in_dataloader"])
    if job["dataloader_inter_document_masking"]:
        config["inter_document_masking"] = True
    if "train_tokens" not in settings and (job["train_samples"] or job["train_iters"]):
        config["train_samples"] = max(job.last_count, 1)
    if not settings.get("strict", True):  # It would otherwise give up the state, and repeat tokens.
        config["longer_rows"] = "join"
    config |= {key: value for key, value in settings.items() if key not in (*LOADER_KEYS, *LAUNCHER_KEYS)}
    if any(config.get(name) for name in (*_MASKS, "exclude", "inter_document_masking")):
        config.setdefault("eod_token", _attribute(tokenizer, "eod"))
    # The launcher itself refuses a count without state, unless strict=false or the run has had no data.
    return config | {"unedited": True}


def _part(config: dict[str, Any], part: str, pad_token: int) -> JobCorpus:
    keys = (*_ROW_KEYS, *_LATER_WEIGHTS, "seq_length", "seed")
    corpus = JobCorpus.from_config({key: config[key] for key in keys if config.get(key) is not None} | {"part": part})
    corpus.pad_token = pad_token
    return corpus


def _held_out(config: dict[str, Any], part: str, samples: int | None, pad: int) -> OrderedDataset:
    """As many rows as Megatron asks for, in the training's mix, or else each row once. Megatron's loader reads them."""
    corpus = _part(config, part, pad)
    mix = {"name": "corpus", "part": part, "seed": config["seed"], "temperature": config.get("temperature")}
    alone = {"micro_batch_size": 1, "data_parallel_rank": 0, "data_parallel_size": 1}
    order = build_sampler(mix | alone, corpus).order if samples else SequentialOrder(len(corpus))
    dataset: Any = OrderedDataset(corpus, order, samples or len(corpus))
    dataset.split = importlib.import_module("megatron.core.datasets.utils").Split[part]  # For evaluation's batch sizes.
    return dataset
