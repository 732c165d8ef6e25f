"""Datasets that spawned workers can import."""

import os
import random
import signal
import time

import numpy as np
import torch


class Noise:
    """Each item is its index and a draw from each of the three global generators."""

    def __init__(self, size=4):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(1).item(), np.random.rand(), random.random()], dtype=torch.float64)


class Breaks:
    """While the file `switch` exists, sample 6 raises `error`, or with None kills its process once that has text."""

    def __init__(self, switch, error):
        self.switch, self.error = switch, error

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 6 and self.switch.exists():
            if self.error is None:
                while not self.switch.read_text():
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)
            raise self.error
        return index
