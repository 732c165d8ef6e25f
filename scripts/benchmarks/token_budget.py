"""Measures TokenBudgetSampler's start-up, pauses and memory. It needs Linux, and 2 GB for 10^8 samples.

    python scripts/benchmarks/token_budget.py [--samples 100000000] [--lengths log-normal equal]

Each row is a fresh process, which is rank 0 of 8 and has its lengths as int32 before anything is measured. Times are
seconds of CPU.
"""

import argparse
import multiprocessing
import re
import time
from pathlib import Path

import numpy as np

from megasamplers import TokenBudgetSampler

MAX_TOKENS = 16384
LENGTHS = {
    "log-normal": lambda random, count: random.lognormal(5, 1, count).clip(1, 8192),
    "equal": lambda random, count: 2048,
    "uniform": lambda random, count: random.integers(1, MAX_TOKENS + 1, count),  # Most batches hold one sample.
}
COLUMNS = (
    "lengths",
    "batches",
    "start-up",
    "longest pause",
    "resumed at half",
    "a batch",
    "three epochs in turn",
    "peak",
)


def memory(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def timed(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def read(sampler, batches):
    """The time that each batch at the start of a pass takes. A trainer asks for the length first."""
    walk = iter(sampler)
    first = timed(lambda: (len(sampler), next(walk)))
    return [first, *(timed(next, walk) for _ in range(min(batches, len(sampler)) - 1))]


def in_turn(order, first):
    """The time for 10 reads of 64 positions in each of three epochs in turn, over that for one epoch after another."""
    starts = np.add.outer([order.epoch_start(first + epoch) for epoch in range(6)], 64 * np.arange(10))
    mixed, plain = (
        sum(timed(order.take, start + np.arange(64)) for start in part.flat) for part in (starts[:3].T, starts[3:])
    )
    return mixed / plain


def measure(name, samples):
    random, lengths = np.random.default_rng(0), np.empty(samples, np.int32)
    for start in range(0, samples, 10**5):
        lengths[start : start + 10**5] = LENGTHS[name](random, min(10**5, samples - start))
    before, start = memory("VmRSS"), time.process_time()
    sampler = TokenBudgetSampler(lengths, max_tokens=MAX_TOKENS, data_parallel_rank=0, data_parallel_size=8)
    start_up, order, pauses = time.process_time() - start, sampler.order, []
    for epoch in range(2):  # Random access soon touches every table, so this reaches the peak of a whole run.
        sampler.consumed_samples = order.epoch_start(epoch)
        pauses += read(sampler, 100_000)
    usual = np.median(pauses)

    def resume():
        sampler.consumed_samples = order.batches.start(order.batches.count * 7 // 2)
        read(sampler, 1)

    resumed = timed(resume)
    return (
        *(name, f"{order.batches.count:,}", f"{start_up:.2g} s", f"{max(pauses):.2g} s", f"{resumed:.2g} s"),
        f"{usual * 1e6:.0f} µs",
        f"{in_turn(order, 4):.1f}x",
        f"{(memory('VmHWM') - before) / samples:.1f} bytes a sample",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=10**8)
    parser.add_argument("--lengths", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    arguments = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    for name in arguments.lengths:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print("| " + " | ".join(pool.apply(measure, (name, arguments.samples))) + " |", flush=True)


if __name__ == "__main__":
    main()
