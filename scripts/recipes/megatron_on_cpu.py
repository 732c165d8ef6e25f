"""The three places where Megatron Core's unpipelined training asks for a GPU. On GPUs, none of this is needed."""

import contextlib

import torch
from megatron.core import tensor_parallel


def stand_in_for_cuda():
    zeros = torch.zeros

    def zeros_on_cpu(*args, device=None, **kwargs):
        return zeros(*args, device="cpu" if device == "cuda" else device, **kwargs)

    torch.zeros = zeros_on_cpu
    torch.cuda.current_device = lambda: "cpu"
    tensor_parallel.get_cuda_rng_tracker().fork = (
        contextlib.nullcontext
    )  # It seeds dropout, which the recipe turns off.
