"""Trains a small Megatron Core GPTModel on CPUs, with a batch ramp-up. Kill it, and resume on another process count.

python scripts/recipes/megatron_corpus.py corpus
torchrun --standalone --nproc-per-node 2 scripts/recipes/megatron_gpt.py data=corpus checkpoint=gpt.pt
"""

import inspect
import json
import os

import hydra
import megatron_on_cpu
import torch
import torch.distributed as dist
from megatron.core import num_microbatches_calculator as calculator
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tokenizers import MegatronTokenizer, megatron_tokenizer
from megatron.core.transformer import TransformerConfig

import megasamplers


def build_dataset(cfg):
    library = "null-text" if "null-text" in getattr(megatron_tokenizer, "TEXT_LIBRARIES", ()) else "null"  # Renamed.
    tokenizer = MegatronTokenizer.from_pretrained(metadata_path={"library": library}, vocab_size=cfg.vocab_size - 1)
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=cfg.seq_length,
        blend=([cfg.data], None),
        split="1,0,0",
        tokenizer=tokenizer,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    # A size of None asks for one epoch. The sampler cycles it, so the dataset doesn't change with the number of steps.
    return BlendedMegatronDatasetBuilder(GPTDataset, [None, None, None], lambda: True, config).build()[0]


def build_model(cfg):
    torch.manual_seed(0)
    config = TransformerConfig(**cfg.model, use_cpu_initialization=True, hidden_dropout=0, attention_dropout=0)
    return GPTModel(config, get_gpt_layer_local_spec(), cfg.vocab_size, cfg.seq_length)


def forward_step(micro_batches, model):
    batch = next(micro_batches)
    losses = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])

    def loss_func(losses):
        loss = (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum().clamp(min=1)
        return loss, loss.detach().clone()

    return losses, loss_func


def average(tensor):
    dist.all_reduce(tensor, group=parallel_state.get_data_parallel_group())
    return tensor.div_(parallel_state.get_data_parallel_world_size())


def ramp_up(ramp, final_size):
    """The calculator's argument for it. Newer versions have only step schedules, and a ramp-up is one of those."""
    if "step_batch_size_schedule" not in inspect.signature(calculator.init_num_microbatches_calculator).parameters:
        return {"rampup_batch_size": ramp and list(ramp)}
    stages = megasamplers.BatchSchedule.rampup(*ramp, final_size).thresholds if ramp else ()
    return {"step_batch_size_schedule": " ".join(f"{start}:{size}" for start, size in stages) or None}


@hydra.main(config_path=".", config_name="megatron_gpt", version_base=None)
def main(cfg):
    megatron_on_cpu.stand_in_for_cuda()
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    calculator.init_num_microbatches_calculator(
        rank=dist.get_rank(),
        **ramp_up(cfg.sampler.rampup_batch_size, cfg.sampler.global_batch_size),
        global_batch_size=cfg.sampler.global_batch_size,
        micro_batch_size=cfg.sampler.micro_batch_size,
        data_parallel_size=parallel_state.get_data_parallel_world_size(),
    )
    loader = megasamplers.build_dataloader(build_dataset(cfg), cfg.sampler)  # Its ranks come from parallel_state.
    model = build_model(cfg)
    optimizer = torch.optim.SGD(model.parameters(), cfg.learning_rate, momentum=0.9)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if os.path.exists(cfg.checkpoint):
        saved = torch.load(cfg.checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    megasamplers.check_ranks_agree(loader)

    for batch in loader.global_batches():
        if batch.step > cfg.steps:
            break
        optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=batch,
            model=model,
            num_microbatches=batch.num_microbatches,
            seq_length=cfg.seq_length,
            micro_batch_size=cfg.sampler.micro_batch_size,
            forward_only=False,
        )
        for parameter in model.parameters():  # Megatron's DistributedDataParallel needs a GPU.
            average(parameter.grad)
        optimizer.step()
        calculator.update_num_microbatches(batch.consumed_samples)

        loss = average(torch.stack(losses).mean()).item()
        if dist.get_rank() == 0:
            print(
                json.dumps({"step": batch.step, "consumed_samples": batch.consumed_samples, "loss": loss}), flush=True
            )
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{cfg.checkpoint}.partial")
            os.replace(f"{cfg.checkpoint}.partial", cfg.checkpoint)  # A kill can't leave half a checkpoint.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
