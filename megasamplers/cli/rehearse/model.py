"""A language model small enough to train in seconds on a CPU."""

from __future__ import annotations

import torch
from torch import nn

_CONTEXT, _EMBEDDING, _HIDDEN = 4, 8, 32


class ByteModel(nn.Module):
    """Predicts each byte from the four before it.

    It is in float64 and has no dropout, so that only the samples in each step decide the weights: another layout adds
    the same gradients in another order, which leaves a difference far below that of one wrong sample.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, _EMBEDDING)
        self.head = nn.Sequential(nn.Linear(_CONTEXT * _EMBEDDING, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, 256))
        self.double()

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor, loss_mask: torch.Tensor) -> torch.Tensor:
        """The loss, summed over the tokens that count."""
        contexts = nn.functional.pad(tokens, (_CONTEXT - 1, 0)).unfold(1, _CONTEXT, 1)
        logits = self.head(self.embedding(contexts[loss_mask]).flatten(1))
        return nn.functional.cross_entropy(logits, labels[loss_mask], reduction="sum")
