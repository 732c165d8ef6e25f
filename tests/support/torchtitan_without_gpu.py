"""Stand-ins for where torchtitan 0.3.0 expects a GPU, so that its unmodified trainer runs on CPUs, over gloo."""

import functools
import sys
import types
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import schedules
from torch.nn.attention.flex_attention import create_mask


def apply() -> None:
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()  # It imports Triton.
    from torchtitan.tools import utils

    utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
    utils.device_module = types.SimpleNamespace(
        **dict.fromkeys(("set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"), lambda *_: None),
        get_device_name=lambda _: "cpu",
        current_device=lambda: 0,
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=2**34),
        memory_stats=lambda _: {},
    )
    from torchtitan.models.common.attention import FlexAttention

    @functools.wraps(FlexAttention.forward)  # Flex attention has no backward pass on CPUs.
    def forward(self, q, k, v, *, attention_masks, scale=None, enable_gqa=False, **_):
        mask = create_mask(attention_masks.mask_mod, q.shape[0], 1, q.shape[1], k.shape[1], device="cpu")
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, attn_mask=mask, scale=scale, enable_gqa=enable_gqa).transpose(1, 2)

    FlexAttention.forward = forward
    divide = FSDPModule.set_gradient_divide_factor

    def divide_by_summing(self, factor):  # gloo has no PREMUL_SUM.
        divide(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = divide_by_summing
    torch.distributed.set_timeout = lambda *_: None  # Newer than torch 2.13.
    for schedule in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        _take_micro_batches(schedule)


def _take_micro_batches(schedule) -> None:
    """The pipelines of torch 2.13 split a batch themselves, and torchtitan gives them its parts."""
    step = schedule.step

    def step_on_parts(self, *, arg_mbs, kwarg_mbs, target_mbs, target=None, **keywords):
        self._split_inputs = lambda *_: (arg_mbs, kwarg_mbs)
        return step(self, target=torch.cat(target_mbs) if target_mbs else None, **keywords)

    schedule.step = step_on_parts
