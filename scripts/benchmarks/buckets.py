"""Shards in a bucket on loopback that adds 30 ms to each request, beside megatron-core's own reader for S3.

The files of tokens are sparse but for their ends. The server is one more process on this machine.
"""

import importlib
import shutil
import sys
import time
import types
from pathlib import Path

import numpy as np

import megasamplers as ms

sys.path.insert(0, str(Path(__file__).parents[2]))
from scripts.benchmarks import corpus as common
from tests.support.bucket import Bucket
from tests.support.shards import write_unique

QUICK = "--quick" in sys.argv
DELAY = 0 if QUICK else 0.03
ROW_BYTES = 2 * (common.SEQ_LENGTH + 1)


def write_pairs(folder, shards, documents):
    return [Path(common.write_source(folder / f"part-{n:05}", documents, n)).name for n in range(shards)]


def ours(bucket, _=None):
    config = {"name": "corpus", "sources": {"web": bucket.s3}, "seq_length": common.SEQ_LENGTH, "micro_batch_size": 1}
    return (batch for step in ms.build_dataloader(None, config).global_batches() for batch in step.micro_batches)


def theirs(bucket, names):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    common.join_a_group()
    options = dict.fromkeys(["eod_mask_loss", "reset_position_ids", "reset_attention_mask"], False)
    options |= {"create_attention_mask": False, "mmap_bin_files": False, "split": "1,0,0"}
    options |= dict.fromkeys(["path_to_cache", "object_storage_cache_path"], str(bucket.folder / ".cache"))
    options["tokenizer"] = types.SimpleNamespace(eod=0, vocab_size=2**16, unique_identifiers={})
    blend = [f"{bucket.s3}/{name}" for name in names], [1] * len(names)
    config = GPTDatasetConfig(0, common.SEQ_LENGTH, blend, **options)
    return iter(BlendedMegatronDatasetBuilder(GPTDataset, [10 * len(names), 0, 0], lambda: True, config).build()[0])


def speed(build, bucket, names, rows):
    """Requests for a row, bytes for each useful one, and rows a second. What is read ahead and never used counts."""
    walk = build(bucket, names)
    bucket.set(requests=0, bytes=0)
    start = time.perf_counter()
    for _ in range(rows):
        next(walk)
    return bucket.state.requests / rows, bucket.state.bytes / rows / ROW_BYTES, rows / (time.perf_counter() - start)


def waits(bucket, rows):
    next(walk := ours(bucket))
    found = []
    for _ in range(rows):
        time.sleep(max(1 / 20 - sum(found[-1:]), 0))
        start = time.perf_counter()
        next(walk)
        found.append(time.perf_counter() - start)
    return np.percentile(found, [50, 99, 100]) * 1e3


def start_up(build, bucket, names):
    """Requests for a shard until the loader is built, and seconds until its first row."""
    bucket.set(requests=0)
    start, walk = time.perf_counter(), build(bucket, names)
    requests = bucket.state.requests
    next(walk)
    return requests / len(names), time.perf_counter() - start


def reading(folder):
    names = write_pairs(folder, 2, 1000 if QUICK else 750_000)
    with Bucket(folder, delay=DELAY) as bucket:
        own = common.medians(speed, ours, bucket, names, 3 if QUICK else 3000)
        bucket.set(faults=0.05, slow=0 if QUICK else 0.01)
        usual, rare, longest = common.in_fork(waits, bucket, 3 if QUICK else 1200)
        bucket.set(faults=0, slow=0)
        other = common.in_fork(speed, theirs, bucket, names, 1 if QUICK else 4)
    work, figures = "requests for a row; bytes for each useful one", f"{own[0]:.2f}; {own[1]:.2f}"
    yield work, figures, f"{other[0]:.1f}; {other[1]:,.0f}", ""
    yield ("rows a second, from files of 1 GB", f"{own[2]:.0f}", f"{other[2]:.2f}", f"{own[2] / other[2]:,.0f}x")
    work = "wait at 20 rows a second, if 1% of requests take 2 s and 5% fail: median, 99%, longest"
    yield work, f"{usual:.1f}, {rare:.1f}, {longest:.1f} ms", "", ""


def starting(folder):
    count = 2 if QUICK else 1000
    kinds = {
        "pairs with an `.idx` of 200 kB": lambda: write_pairs(folder, count, 10_000),
        "pairs with an `.idx` over 256 KiB": lambda: write_pairs(folder, count, 14_000),
        "of datatrove's `.ds`": lambda: [write_unique(folder / str(n), n, 50_000, "datatrove") for n in range(count)],
        "`.npy`": lambda: [write_unique(folder / str(n), n, 50_000, "npy") for n in range(count)],
    }
    for number, (kind, write) in enumerate(kinds.items()):
        shutil.rmtree(folder)
        folder.mkdir()
        names, other, ratio = write(), "", ""
        with Bucket(folder, delay=DELAY) as bucket:
            requests, seconds = common.in_fork(start_up, ours, bucket, names)
            if not number:
                their_requests, their_seconds = common.in_fork(start_up, theirs, bucket, names)
                other, ratio = f"{their_requests:.1f}; {their_seconds:.0f} s", f"{their_seconds / seconds:.0f}x"
        work = f"1,000 {kind}" + ": requests a shard; time to the first batch" * (not number)
        yield work, f"{requests:.1f}; {seconds:.1f} s", other, ratio


if __name__ == "__main__":
    for client in ("boto3", "s3fs"):
        importlib.import_module(client)
    common.run(reading, starting)
