"""The three datasets of a job: the script's own, with room for skipped steps, or the parts of a corpus."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from megasamplers._values import replaced
from megasamplers.compat.megatron_lm import global_args
from megasamplers.config.launch import TrainerSizes, without_sizes
from megasamplers.config.megatron import Job
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.integrations.megatron.corpus import build_corpus
from megasamplers.integrations.megatron.refusals import allows
from megasamplers.integrations.megatron.saved import Saved, live_sizes, reads_in_order, skipped_samples
from megasamplers.megatron_data.arguments import LISTS, data_paths, paths_and_weights

Provide = Callable[[Callable[[Any], Any]], Any]  # Calls the script's provider, with a change to Megatron's sizes.

# Under these the script expects other rows than GPTDataset's plain ones.
_OTHER_ROWS = ("sft", "fim_data", "hybrid_context_parallel")
_GPT_KEYS = {"tokens", "labels", "loss_mask", "position_ids", "attention_mask", "dataset_id"}
_COMPARED_ROWS = 16


def build_datasets(
    job: Job,
    settings: dict[str, Any],
    saved: Saved,
    provide: Provide,
    sizes: Callable[[], Any],
    tokenizer: Callable[[], Any],
) -> Any:
    own = TrainerSizes(job["seq_length"], job["micro_batch_size"], job.data_parallel_size, live_sizes(job))
    settings = without_sizes(settings, own, "Megatron")
    if settings.get("name") == "corpus":
        if flag := next((name.replace("_", "-") for name in _OTHER_ROWS if job[name]), None):
            raise SamplerConfigError(f"name=corpus can't give the rows that --{flag} needs. Drop one.")
        other, unbuilt = (None, None) if allows(settings, "other_rows") else _other_rows(provide)
        if other:
            raise SamplerConfigError(
                f"name=corpus gives the rows of a plain GPTDataset in place of the script's, but {other}.\nLeave name "
                "out. If the model is to train on GPT's rows, give allow=[other_rows]."
            )
        parts = build_corpus(job, settings, sizes(), tokenizer())
        parts[0].script_differs = (
            "may have datasets of its own" if unbuilt is None else unbuilt.differs(job, sizes()[0])
        )
        return parts
    extra = skipped_samples(job, settings, saved)
    if not extra or not reads_in_order(job, settings):  # A longer shuffle would be another shuffle.
        return provide(lambda asked: asked)
    return _longer_by(extra, job, settings, saved, provide)


def _builder() -> Any:
    module = importlib.import_module("megatron.core.datasets.blended_megatron_dataset_builder")
    return module.BlendedMegatronDatasetBuilder


def _longer_by(extra: int, job: Job, settings: dict[str, Any], saved: Saved, provide: Provide) -> Any:
    stock, by_megatron = _builder().build, False

    def build(self: Any) -> Any:
        """Its shuffle depends on the number, so a skip would change the past. `WithSpareRows` serves its datasets."""
        nonlocal by_megatron
        if self.sizes[0] == job.samples + extra:
            self.sizes, by_megatron = [job.samples, *self.sizes[1:]], True
        return stock(self)

    with replaced(_builder(), build=build):
        datasets = provide(lambda asked: (asked[0] + extra, *asked[1:]))
    earlier = saved.skipped(job.samples)
    if job.position and earlier != extra and not by_megatron and not allows(settings, "unchecked_edit"):
        shorter = provide(lambda asked: (asked[0] + earlier, *asked[1:]))[0]  # On all ranks: it may synchronise them.
        if shorter is not None and job["dataloader_type"] != "external":
            _check_same_start(shorter, datasets[0], job.position)
    return datasets


def _check_same_start(shorter: Any, longer: Any, position: int) -> None:
    if len(shorter) == len(longer):
        return
    indices = np.linspace(0, min(position, len(shorter)) - 1, _COMPARED_ROWS, dtype=np.int64).tolist()
    if not all(_equal(shorter[index], longer[index]) for index in indices):
        raise StateMismatchError(
            f"The skip makes the script build {len(longer)} samples and not {len(shorter)}, and those begin with other "
            "rows.\nGoing on may repeat tokens. Skip with Megatron's --iterations-to-skip. If the rows differ only by "
            "random augmentation, give allow=[unchecked_edit]."
        )


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and _equal([*one.values()], [other[key] for key in one])
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    return np.array_equal(one, other)


class _Unbuilt(list[Any]):
    """Stands for a dataset of Megatron's builder. Building it would take the time that a corpus is meant to save."""

    def __init__(self, kind: type, sizes: Any, is_built_on_rank: Any, config: Any) -> None:
        self.kind, self._samples, self._config = kind, sizes[0], config

    def differs(self, job: Job, samples: int) -> str | None:
        """How it departs from what pretrain_gpt.py makes of the job's arguments, and of that number of samples."""
        config = self._config
        made = config.random_seed, config.sequence_length, self._samples, config.add_extra_token_to_sequence
        if made != (job["seed"], job["seq_length"], samples, True):
            return "chooses its dataset's seed, length or size by itself"
        if not (blend := config.blend or (config.blend_per_split or [None])[0]):
            return None
        lists, split = data_paths(job.arguments)
        words = [word for pair in zip(blend[1], blend[0], strict=True) for word in pair] if blend[1] else blend[0]
        theirs, usual = (
            paths_and_weights([str(word).strip() for word in one]) for one in (words, lists["train"] or ())
        )
        return None if (theirs, config.split) == (usual, split) else "chooses its files, weights or split by itself"


def _other_rows(provide: Provide) -> tuple[str | None, _Unbuilt | None]:
    """Asks the script for its training set: how its rows differ from GPT's, if they may, and what it would build."""
    gpt = importlib.import_module("megatron.core.datasets.gpt_dataset")

    def note(self: Any, cls: type, sizes: Any, is_built_on_rank: Any, config: Any) -> None:
        self.wanted = cls, sizes, is_built_on_rank, config

    with replaced(_builder(), __init__=note, build=lambda self: [_Unbuilt(*self.wanted) for _ in range(3)]):
        try:
            dataset = _training_set(provide)
            if isinstance(dataset, _Unbuilt):
                plain = dataset.kind in (gpt.GPTDataset, gpt.MockGPTDataset)
                return None if plain else f"the script builds a {dataset.kind.__name__}", dataset
            row = None if dataset is None else dataset[0]
        except Exception as error:  # Such as in a wrapper round a dataset that wasn't built.
            return f"the script's own are unknown, because asking for one gave {error!r}", None
    if row is None or (isinstance(row, Mapping) and {"tokens"} <= row.keys() <= _GPT_KEYS):
        return None, None
    return f"its rows {f'have {list(row)}' if isinstance(row, Mapping) else f'are of type {type(row).__name__}'}", None


def _training_set(provide: Provide) -> Any:
    try:
        return provide(lambda asked: asked)[0]
    except Exception:
        if (args := global_args()) is None:
            raise
    with replaced(args, **dict.fromkeys(LISTS)):  # A corpus takes lists with labels and comments, and Megatron doesn't.
        return provide(lambda asked: asked)[0]
