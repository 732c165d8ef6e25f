"""One measurement of one sampler, printed as JSON. scripts/benchmark.py runs this in a fresh process for each.

Usage: samplers.py CONTENDER WORK TOTAL_SAMPLES RANKS. Imports happen before the clock starts, for every contender.
"""

import json
import logging
import re
import sys
import time
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

sys.path.insert(0, str(Path(__file__).parents[2]))

from megasamplers import (
    BlendedOrder,
    MegatronPretrainingRandomSampler,
    MegatronPretrainingSampler,
    PretrainingSampler,
    ShuffledOrder,
)
from megasamplers.compat import megatron_lm
from tests.support import peers

MICRO = 4


def positional(cls, *before, **after):
    return lambda total, count, ranks: cls(*before, total, count, MICRO, 0, ranks, **after)


def shuffled(total, count, ranks):
    layout = {"data_parallel_rank": 0, "data_parallel_size": ranks}
    return PretrainingSampler(ShuffledOrder(total), micro_batch_size=MICRO, consumed_samples=count, **layout)


def distributed(total, count, ranks):
    """It can't resume, so it is read up to the position."""
    return BatchSampler(islice(DistributedSampler(range(total), ranks, 0), count // ranks, None), MICRO, True)


def torchdata():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def build(total, count, ranks):
        sampler = StatefulDistributedSampler(range(total), ranks, 0)
        sampler.load_state_dict({"yielded": count // ranks})
        return BatchSampler(sampler, MICRO, True)

    return build


def grain():
    from grain import MapDataset

    def build(total, count, ranks):
        order = MapDataset.range(total).shuffle(seed=0)
        return BatchSampler(map(order.__getitem__, range(count, total, ranks)), MICRO, True)

    return build


def bare_lists(total, count, ranks):
    """The floor: the lists of Python integers that any sampler has to make, with nothing to decide."""
    for start in range(count // ranks, total // ranks, 8192):
        flat = iter(np.arange(start, min(start + 8192, total // ranks)).tolist())
        yield from map(list, zip(*[flat] * MICRO))  # noqa: B905


CONTENDERS = {
    "random": lambda: positional(MegatronPretrainingRandomSampler),
    "NeMo random": lambda: positional(peers.nemo().MegatronPretrainingRandomSampler),
    "sequential": lambda: positional(MegatronPretrainingSampler),
    "NeMo sequential": lambda: positional(peers.nemo().MegatronPretrainingSampler),
    "unsharded": lambda: positional(megatron_lm.MegatronPretrainingRandomSampler, None, data_sharding=False),
    "Megatron-LM unsharded": lambda: positional(
        peers.megatron_lm().MegatronPretrainingRandomSampler, None, data_sharding=False
    ),
    "shuffled": lambda: shuffled,
    "DistributedSampler": lambda: distributed,
    "torchdata": torchdata,
    "Grain": grain,
    "bare lists": lambda: bare_lists,
}


def sampler_work(contender, work, total, ranks):
    build, half = CONTENDERS[contender](), total // 2 // (MICRO * ranks) * (MICRO * ranks)

    def first_batch(count):
        walk = iter(build(total, count, ranks))
        next(walk)
        return {"_alive": walk}  # Freeing its tables is no part of the wait.

    def epoch():
        batches = 0
        for batches, _ in enumerate(build(total, 0, ranks), 1):  # noqa: B007
            pass
        return {"items": batches}

    def pauses():
        walk, longest = iter(build(total, 0, ranks)), 0.0
        next(walk)
        for before, now in pairwise(time.perf_counter() for _ in walk):
            longest = max(longest, now - before)
        return {"seconds": longest}

    return {"first": lambda: first_batch(0), "half": lambda: first_batch(half), "epoch": epoch, "pause": pauses}[work]


def index_work(contender, total):
    if contender == "Grain":
        from grain import MapDataset

        lookup = MapDataset.range(total).shuffle(seed=0).__getitem__
        return lambda: {"items": len(list(map(lookup, range(10**5))))}
    order = ShuffledOrder(total)
    return lambda: {"items": sum(len(order.take(range(at, at + 10**5))) for at in range(0, 10**7, 10**5))}


def blend_work(contender, work, total, sources):
    """Megatron's helper only picks the source and the count in it, so it leaves each source's shuffle still to do."""
    weights = np.random.default_rng(0).random(sources)
    weights /= weights.sum()
    if contender == "blend":

        def build():
            return BlendedOrder([ShuffledOrder(total // sources, seed) for seed in range(sources)], weights)

        order = build() if work == "blend index" else None
        if order:
            return lambda: {
                "items": sum(len(order.take(range(at, at + 10**5))) for at in range(0, min(total, 10**6), 10**5))
            }
        return lambda: {
            "items": len(next(iter(PretrainingSampler(build(), micro_batch_size=MICRO, consumed_samples=total // 2))))
        }
    from megatron.core.datasets.helpers import build_blending_indices

    def tables():
        chosen, turns = np.zeros(total, np.int16), np.zeros(total, np.int64)
        build_blending_indices(chosen, turns, weights, sources, total, False)
        return {"items": total}

    return tables


def kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def main(contender, work, total, ranks):
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # As under torchrun.
    if work.startswith("blend"):
        run = blend_work(contender, work, total, ranks)
    else:
        run = index_work(contender, total) if work == "index" else sampler_work(contender, work, total, ranks)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident, start = kilobytes("VmRSS"), time.perf_counter()
    result = run()
    result = {"seconds": time.perf_counter() - start, "megabytes": (kilobytes("VmHWM") - resident) / 1000, **result}
    print(json.dumps({name: value for name, value in result.items() if name != "_alive"}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
