"""Every sampler's name and keys. The key checks, the defaults and the Hydra schemas all follow from this table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from megasamplers.compat import megatron, nemo
from megasamplers.config.blend import blend_order
from megasamplers.corpus.config import corpus_sampler
from megasamplers.loading.options import OPTIONS
from megasamplers.orders import Order, ShuffledOrder
from megasamplers.sampling.samplers import EvaluationSampler, PretrainingSampler, TokenBudgetSampler

Keys = dict[str, tuple[Any, Any]]  # key: (type, default). An `object` can't be written in YAML, so no schema has it.
Count = int | float | str  # Hydra reads 1e6 as a float, and an environment variable is text.
REQUIRED = "???"  # OmegaConf's spelling.


class Kind(NamedTuple):
    sampler: Callable[..., Any]
    keys: Keys
    order: Callable[..., Order] | None = None  # Takes the keys in its signature, and gives the sampler its `order`.


# What a trainer may have a value for is None, because a default in a Hydra schema would win over that value.
LOADER_KEYS: Keys = {name: option[:2] for name, option in OPTIONS.items()}

_ALL: Keys = {"total_samples": (Count, None), "consumed_samples": (Count, 0), "group": (object, None)}
_ALL |= {"data_parallel_rank": (int, None), "data_parallel_size": (int, None)}
_SKIPS: Keys = {"skip_steps": (Any, None), "skip_samples": (Any, None)}
_FIXED_SIZE = _ALL | {f"{key}_batch_size": (Count, None) for key in ("micro", "default_micro", "global")}
_TRAINING = _FIXED_SIZE | {"rampup_batch_size": (Any, None), "step_batch_size_schedule": (str, None)}
_TRAINING |= {"seq_length": (Count, None)} | _SKIPS
_TRAINING |= {f"original_{key}_size": (Count, None) for key in ("data_parallel", "micro_batch", "global_batch")}
_NVIDIA = _TRAINING | {"drop_last": (bool, True), "pad_samples_to_global_batch_size": (bool, False)}
_SEED: Keys = {"seed": (int, 0)}
_SHARDING = _SEED | {"data_sharding": (bool, True), "dataset": (object, None)}
_OWN = _TRAINING | _SEED | {"layout": (str, None), "lengths": (Any, None), "hidden_size": (Count, 4096)}
_SHUFFLED = _OWN | {"block_size": (Count, 1)}
_BLEND = _SHUFFLED | {"sizes": (Any, None), "weights": (Any, None), "changes": (Any, None), "order": (str, "shuffled")}
_BUDGET = _ALL | _SEED | {"lengths": (Any, None), "max_tokens": (Count, None), "max_sentences": (Count, None)}
_BUDGET |= {"required_batch_size_multiple": (Count, 1), "shuffle": (bool, True), "endless": (bool, False)}
_BUDGET |= {"oversized": (str, "raise"), "evaluation": (bool, False), "batches_per_step": (Count, None)} | _SKIPS
FILE_KEYS = frozenset({"data_path", "sources"})  # With either, a config describes its data too.
ROW_KEYS: Keys = {"data_path": (Any, None), "split": (Any, None), "part": (str, None), "packing": (str, "chunk")}
ROW_KEYS |= {"shuffle": (bool, True), "eod_token": (Count, None), "eod_mask_loss": (bool, False)}
ROW_KEYS |= dict.fromkeys(["reset_position_ids", "reset_attention_mask", "create_attention_mask"], (bool, False))
ROW_KEYS |= {"format": (str, "megatron"), "oversized": (str, "raise"), "multiple": (Count, 1)}
ROW_KEYS |= {"pad_token": (Count, None), "sources": (Any, None), "exclude": (Any, None), "storage_options": (Any, None)}
_CORPUS = _OWN | ROW_KEYS | {"weights": (Any, None), "changes": (Any, None), "temperature": (float, None)}
_CORPUS |= {"max_epochs": (Any, None), "train_samples": (Count, None), "seed": (int | None, 0)}
_CORPUS |= {"stages": (Any, None), "train_tokens": (Count, None), "unedited": (bool, None)}
_CORPUS |= {"longer_rows": (Any, None), "log_sources": (bool, None)}

NAMES = {
    "sequential": Kind(nemo.MegatronPretrainingSampler, _NVIDIA),
    "random": Kind(nemo.MegatronPretrainingRandomSampler, _NVIDIA | _SEED),
    "vision": Kind(nemo.MegatronVisionPretrainingRandomSampler, _NVIDIA | _SHARDING),
    "batch": Kind(nemo.MegatronPretrainingBatchSampler, _NVIDIA),
    "random_batch": Kind(nemo.MegatronPretrainingRandomBatchSampler, _NVIDIA | _SEED),
    "evaluation": Kind(EvaluationSampler, _FIXED_SIZE),
    "token_budget": Kind(TokenBudgetSampler, _BUDGET),
    "shuffled": Kind(PretrainingSampler, _SHUFFLED, ShuffledOrder),
    "blend": Kind(PretrainingSampler, _BLEND, blend_order),
    "corpus": Kind(corpus_sampler, _CORPUS),
}
CYCLIC = Kind(megatron.MegatronPretrainingRandomSampler, _TRAINING | _SHARDING)  # What `random` is to Megatron-LM.
