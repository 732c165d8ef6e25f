"""A language model small enough to train in seconds on a CPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

_CONTEXT, _EMBEDDING, _HIDDEN = 4, 8, 32


class ByteModel(nn.Module):
    """Predicts each byte from the four before it in its document. A larger token counts as its lowest byte.

    It is in float64 and has no dropout, so that only the samples in each step decide the weights: another layout adds
    the same gradients in another order, which leaves a difference far below that of one wrong sample.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, _EMBEDDING)
        self.head = nn.Sequential(nn.Linear(_CONTEXT * _EMBEDDING, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, 256))
        self.double()

    def forward(self, batch: Mapping[str, Any]) -> torch.Tensor:
        """The loss, summed over the tokens that count."""
        if "input_ids" in batch:  # The format of transformers, whose models shift the labels themselves.
            tokens, labels, positions = (
                batch["input_ids"][:, :-1],
                batch["labels"][:, 1:],
                batch["position_ids"][:, :-1],
            )
            counts = labels != -100
        else:
            tokens, labels, positions = (torch.as_tensor(batch[key]) for key in ("tokens", "labels", "position_ids"))
            counts = torch.as_tensor(batch["loss_mask"]).bool()
        contexts = nn.functional.pad(tokens % 256, (_CONTEXT, 0)).unfold(1, _CONTEXT, 1)[:, 1:]
        # Packed rows lie end to end, so what comes before a document depends on the layout.
        contexts = contexts * (positions[..., None] >= torch.arange(_CONTEXT - 1, -1, -1))
        logits = self.head(self.embedding(contexts[counts]).flatten(1))
        return nn.functional.cross_entropy(logits, labels[counts] % 256, reduction="sum")
