"""A job for Megatron Bridge's pretrain(), with blanks for the GPU libraries that it imports and doesn't use here."""

import importlib.machinery
import json
import os
import sys
import types

import torch

from tests.support.megatron_data import VOCABULARY
from tests.support.peers import PEERS

_ABSENT = ("transformer_engine", "modelopt", "nvidia_resiliency_ext", "megatron.energon")


class _Blank(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Blank(name, (), {})

    def __call__(cls, *arguments, **keywords):
        return None if cls.__name__.islower() else super().__call__(*arguments, **keywords)


class _Blanks:
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{absent}.") for absent in _ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = types.MethodType(_Blank.__getattr__, _Blank)


def import_bridge():
    """The package's own __init__ imports diffusion models, and so a dozen more libraries."""
    package = sys.modules["megatron.bridge"] = types.ModuleType("megatron.bridge")
    package.__path__ = [str(PEERS / "bridge/megatron/bridge")]
    sys.meta_path.append(_Blanks())
    for name in ("models", "training.pretrain", "training.gpt_step"):
        importlib.import_module(f"megatron.bridge.{name}")


def forward_step(state, iterator, model):
    from megatron.core import mpu

    batch = next(iterator)
    note = {"iteration": state.train_state.step + 1, "rank": mpu.get_data_parallel_rank()}
    with open(os.path.join(os.environ["NOTES"], f"{os.environ['RANK']}.jsonl"), "a") as file:
        print(json.dumps(note | {"training": torch.is_grad_enabled(), "tokens": batch["tokens"].tolist()}), file=file)

    def loss_func(losses):
        loss, count = (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum().int()
        return loss, count, {"lm loss": torch.stack([loss.detach(), count])}

    return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"]), loss_func


def train(keys, data_path, dataloader_type, stop=None, iterations=12, sizes=(2, 8), workers=0):
    """`keys` are those of install(), or None for stock Bridge."""
    from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
    from megatron.bridge.training import config, initialize, setup
    from megatron.bridge.training.pretrain import pretrain

    if keys is not None:
        from megasamplers.integrations.megatron import install

        install(**keys)
    initialize_megatron = initialize.initialize_megatron
    setup.initialize_megatron = lambda **keywords: initialize_megatron(**keywords, allow_no_cuda=True)
    setup.set_jit_fusion_options = initialize.compile_helpers = lambda *_: None
    fusions = "masked_softmax_fusion bias_activation_fusion bias_dropout_fusion apply_rope_fusion persist_layer_norm"
    fusions += " gradient_accumulation_fusion cross_entropy_loss_fusion"
    masks = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
    container = config.ConfigContainer(
        model=GPTModelProvider(
            num_layers=1,
            hidden_size=8,
            num_attention_heads=2,
            seq_length=8,
            transformer_layer_spec=local_layer_spec,
            transformer_impl="local",
            use_cpu_initialization=True,
            **dict.fromkeys(fusions.split(), False),
        ),
        train=config.TrainingConfig(
            micro_batch_size=sizes[0], global_batch_size=sizes[1], train_iters=iterations, exit_interval=stop
        ),
        validation=config.ValidationConfig(eval_iters=1, eval_interval=4),
        optimizer=config.OptimizerConfig(lr=1e-3, min_lr=0.0, use_distributed_optimizer=False),
        ddp=config.DistributedDataParallelConfig(use_distributed_optimizer=False),
        scheduler=config.SchedulerConfig(
            start_weight_decay=0.0, end_weight_decay=0.0, override_opt_param_scheduler=True
        ),
        dataset=config.GPTDatasetConfig(
            seq_length=8,
            random_seed=1234,
            data_path=data_path,
            split="80,10,10",
            dataloader_type=dataloader_type,
            num_workers=workers,
            persistent_workers=False,
            **masks,
        ),
        logger=config.LoggerConfig(),
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCABULARY),
        checkpoint=config.CheckpointConfig(
            save=stop and "saved", load="saved", save_interval=100, save_rng=False, load_rng=False, async_save=False
        ),
        dist=config.DistributedInitConfig(distributed_backend="gloo"),
    )
    pretrain(container, forward_step)
