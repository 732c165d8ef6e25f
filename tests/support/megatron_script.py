"""A training script for Megatron-LM's pretrain(). It knows nothing of megasamplers, and notes what its model is fed."""

import json
import os

import torch
from megatron.core import mpu
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.enums import ModelType
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import flatten_batch_for_packed_sequences, get_attr_wrapped_model, get_batch_on_this_cp_rank
from megatron.training import get_args, get_tokenizer, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.utils import get_blend_and_blend_per_split, is_first_or_last_pipeline_stage


def reads_data(vp_stage):
    return mpu.get_tensor_model_parallel_rank() == 0 and is_first_or_last_pipeline_stage(vp_stage)


def datasets(sizes, vp_stage=None):
    args = get_args()
    config = GPTDatasetConfig(
        args.seed,
        args.seq_length,
        *get_blend_and_blend_per_split(args),
        multiple_validation_sets=args.multiple_validation_sets,
        full_validation=args.full_validation,
        split=args.split,
        path_to_cache=args.data_cache_path,
        mmap_bin_files=args.mmap_bin_files,
        object_storage_cache_path=args.object_storage_cache_path,
        tokenizer=get_tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        inter_document_masking=args.dataloader_inter_document_masking,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: reads_data(vp_stage), config).build()


datasets.is_distributed = True


def note(**facts):
    args = get_args()
    facts |= {"iteration": args.curr_iteration + 1, "rank": mpu.get_data_parallel_rank()}
    with open(os.path.join(os.environ["NOTES"], f"{args.rank}.jsonl"), "a") as file:
        print(json.dumps(facts), file=file)


def forward_step(iterator, model):
    vp_stage, training = get_attr_wrapped_model(model, "vp_stage"), torch.is_grad_enabled()
    batch = [dict.fromkeys(("tokens", "position_ids", "labels", "loss_mask"))]
    if reads_data(vp_stage):
        batch = [next(iterator)]
    group = mpu.get_tensor_model_parallel_group()
    if group.size() > 1:
        torch.distributed.broadcast_object_list(batch, group=group, group_src=0, device=torch.device("cpu"))
    (batch,) = batch
    if get_attr_wrapped_model(model, "pre_process") and group.rank() == 0:
        edges = {"cu_seqlens": batch["cu_seqlens"].tolist()} if "cu_seqlens" in batch else {}
        note(training=training, tokens=batch["tokens"].tolist(), **edges)
    batch = flatten_batch_for_packed_sequences(dict(batch))
    batch = get_batch_on_this_cp_rank(batch, False, mpu.get_context_parallel_group(), use_per_sequence_balancing=True)

    def loss_func(losses):
        loss, count = (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum().int()
        if group.rank() == 0:
            note(training=training, labels=batch["labels"].tolist(), counted=count.item(), loss=loss.item())
            counts = batch["loss_mask"] > 0
            note(
                training=training,
                by_label=[*zip(batch["labels"][counts].tolist(), losses[counts].tolist(), strict=True)],
            )
        doubted = os.environ.get("DOUBTED_ITERATION") == str(get_args().curr_iteration + 1)
        get_rerun_state_machine().validate_result(loss.detach().clone(), lambda _: doubted, "doubted", fatal=True)
        return loss, count, {"lm loss": torch.stack([loss.detach(), count])}

    return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"]), loss_func


def train(provider, forward_step=forward_step):
    arguments = parse_and_validate_args()
    container = pretrain_cfg_container_from_args(arguments, gpt_config_from_args(arguments))
    pretrain(container, provider, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    train(datasets)
