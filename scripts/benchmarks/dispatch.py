"""Times DispatchLoader beside Accelerate's dispatcher on local gloo processes.

    python scripts/benchmarks/dispatch.py [--ranks 4] [--megabytes 0.016 4] [--json]

The batches are ready in memory, so only dispatch is timed. A time is the median over passes, which alternate between
the two libraries, of the milliseconds until every rank has its next batch.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader

from megasamplers import DispatchLoader

ROWS = 8


def milliseconds_per_round(loader, rounds):
    dist.barrier()
    start = time.perf_counter()
    rows = sum(len(batch["tokens"]) for batch in loader)
    dist.barrier()
    elapsed = time.perf_counter() - start
    if rows != rounds * ROWS:
        raise RuntimeError(f"{type(loader).__name__} delivered {rows} rows, not {rounds * ROWS}.")
    return 1000 * elapsed / rounds


def first(batches):
    return batches[0]


def measure(args, megabytes, split):
    """Each rank gets `megabytes` a round in either mode."""
    shape = (ROWS * args.ranks if split else ROWS, max(int(megabytes * 2**20) // (2 * 8 * ROWS), 1))
    batch = {"tokens": torch.randint(50_000, shape), "labels": torch.randint(50_000, shape)}
    dataset = [batch] * (args.rounds if split else args.rounds * args.ranks)
    loaders = {
        "megasamplers_ms": DispatchLoader(DataLoader(dataset, collate_fn=first), split_batches=split),
        "accelerate_ms": DataLoaderDispatcher(dataset, split_batches=split, collate_fn=first),
    }
    times = {name: [] for name in loaders}
    for _ in range(1 + args.repeats):  # The first pass warms up.
        for name, loader in loaders.items():
            times[name].append(milliseconds_per_round(loader, args.rounds))
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    speedup = medians["accelerate_ms"] / medians["megasamplers_ms"]
    return {"ranks": args.ranks, "megabytes": megabytes, "split_batches": split, **medians, "speedup": speedup}


def run_rank(rank, args, folder):
    torch.set_num_threads(1)
    size = str(args.ranks)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), world_size=args.ranks, rank=rank)
    accelerate.PartialState(cpu=True)
    results = [measure(args, megabytes, split) for megabytes in args.megabytes for split in (False, True)]
    if rank == 0:
        report(results, args.json)
    dist.destroy_process_group()


def report(results, as_json):
    versions = {"torch": torch.__version__, "accelerate": accelerate.__version__, "cpus": os.cpu_count()}
    if as_json:
        print(json.dumps({**versions, "results": results}, indent=2))
        return
    print(", ".join(f"{name} {value}" for name, value in versions.items()), end="\n\n")
    print("| ranks | MB per rank | split_batches | megasamplers ms | Accelerate ms | speed-up |")
    print("|---|---|---|---|---|---|")
    for result in results:
        print("| {} | {:g} | {} | {:.2f} | {:.2f} | {:.1f}x |".format(*result.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[0.016, 4], help="one rank's batch")
    parser.add_argument("--rounds", type=int, default=20, help="batches per rank in a pass")
    parser.add_argument("--repeats", type=int, default=5, help="timed passes")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run_rank, (args, folder), args.ranks, start_method="fork")


if __name__ == "__main__":
    main()
