"""The corpus beside megatron-core's GPTDataset and BlendedDataset, on the same files.

Each measurement is made in a fork of a process that has imported both. The .bin files are sparse, so that 40 GB of
tokens need no disk. Their pages are read once before rows are timed, so the times are those of a warm page cache.
"""

import gc
import logging
import os
import pickle
import re
import resource
import shutil
import statistics
import struct
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path

import numpy as np
import torch

import megasamplers as ms

QUICK = "--quick" in sys.argv
SEQ_LENGTH, WEIGHTS, REPEATS = 4096, [0.6, 0.3, 0.1], 1 if QUICK else 3
SIZES = {"micro_batch_size": 4, "global_batch_size": 1024, "data_parallel_rank": 0, "data_parallel_size": 8}


def write_source(prefix, documents, seed):
    lengths = (np.random.default_rng(seed).lognormal(6, 1, documents) + 1).astype("<i4")
    ends = 2 * np.cumsum(lengths, dtype="<i8")
    with open(f"{prefix}.idx", "wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1))
        for table in (lengths, ends - 2 * lengths, np.arange(documents + 1, dtype="<i8")):
            file.write(table.data)
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(ends[-1])
    return str(prefix)


def in_fork(function, *arguments):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, pickle.dumps(function(*arguments)))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(writing)
    with open(reading, "rb") as file:
        result = file.read()
    os.waitpid(child, 0)
    return pickle.loads(result)


def medians(function, *arguments):
    return [
        statistics.median(column)
        for column in zip(*(in_fork(function, *arguments) for _ in range(REPEATS)), strict=True)
    ]


def unmapped_megabytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def ours(paths, weights, samples, state):
    config = {"name": "corpus", "data_path": dict(zip(paths, weights, strict=True)), "seq_length": SEQ_LENGTH, **SIZES}
    loader = ms.build_dataloader(None, config)
    if state:
        loader.load_state_dict(state)
    return loader


def saved_at_half(paths, weights, samples):
    return ours(paths, weights, samples, None).state_dict() | {"consumed_samples": samples // 2048 * 1024}


def theirs(paths, weights, samples, cache):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    flags = dict.fromkeys(
        ["eod_mask_loss", "reset_position_ids", "reset_attention_mask", "create_attention_mask"], False
    )
    tokenizer = types.SimpleNamespace(eod=0, vocab_size=2**16, unique_identifiers={})
    config = GPTDatasetConfig(
        0, SEQ_LENGTH, blend=(paths, weights), split="1,0,0", path_to_cache=str(cache), tokenizer=tokenizer, **flags
    )
    dataset = BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]
    sampler = ms.MegatronPretrainingSampler(len(dataset), samples // 2048 * 1024, 4, 0, 8)
    return torch.utils.data.DataLoader(dataset, batch_sampler=sampler)


def join_a_group():
    """Megatron's builder needs one."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def first_batch(build, paths, weights, samples, cache, cold=False):
    if cold:
        shutil.rmtree(cache, ignore_errors=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    join_a_group()
    before, start = unmapped_megabytes(), time.perf_counter()
    walk = iter(build(paths, weights, samples, cache))
    next(walk)
    return time.perf_counter() - start, unmapped_megabytes() - before


def row_time(paths, samples, cache):
    """Microseconds for a row from each, by turns, so that both meet the same noise."""
    join_a_group()
    datasets = [ours(paths, WEIGHTS, samples, None).dataset, theirs(paths, WEIGHTS, samples, cache).dataset]
    indices, times = (
        np.random.default_rng(0).integers(min(map(len, datasets)), size=20 if QUICK else 2000).tolist(),
        [[], []],
    )
    for _ in range(8):
        for dataset, own in zip(datasets, times, strict=True):
            start = time.process_time()
            for index in indices:
                dataset[index]
            own.append((time.process_time() - start) / len(indices) * 1e6)
    return [statistics.median(own[1:]) for own in times]


def long_history():
    corpus, random = ms.Corpus({f"source {n}": range(1000) for n in range(100)}), np.random.default_rng(0)
    changes = {1024 * n: dict(zip(corpus.names, random.random(100).tolist(), strict=True)) for n in range(1000)}
    config = {"name": "corpus", "changes": changes, **SIZES}
    state, start = ms.build_sampler(config, corpus, consumed_samples=1024 * 1000).state_dict(), time.perf_counter()
    loader = ms.build_dataloader(corpus, config)
    loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - start, len(repr(state)) / 1e6


def main(folder):
    print("| work | here | megatron-core | ratio | aim |\n| --- | --- | --- | --- | --- |")
    cache = folder / "cache"
    for power in (4,) if QUICK else (5, 7):
        paths = [in_fork(write_source, folder / f"source{n}-{power}", 10**power, n) for n in range(3)]
        samples = sum(os.path.getsize(f"{path}.bin") for path in paths) // 2 // SEQ_LENGTH
        seconds, memory = medians(
            first_batch, ours, paths, WEIGHTS, samples, in_fork(saved_at_half, paths, WEIGHTS, samples)
        )
        cold, cold_memory = medians(first_batch, theirs, paths, WEIGHTS, samples, cache, True)
        work, aim = f"first batch, resumed at half, 3 x 10^{power} documents", "200x" if power == 7 else ""
        print(f"| {work} | {seconds * 1e3:.1f} ms | {cold:.2f} s | {cold / seconds:,.0f}x | {aim} |", flush=True)
    warm, _ = medians(first_batch, theirs, paths, WEIGHTS, samples, cache)
    print(f"| the same, with Megatron's cache already written | | {warm * 1e3:.1f} ms | {warm / seconds:.1f}x | |")
    print(f"| memory then that isn't mapped from a file | {memory:.1f} MB | {cold_memory:.0f} MB | | 20 MB |")
    print(f"| files written | none | {sum(file.stat().st_size for file in cache.iterdir()) / 1e6:.0f} MB | | none |")
    own, other = medians(row_time, paths, samples, cache)
    print(f"| a row, in random order | {own:.0f} µs | {other:.0f} µs | {other / own:.1f}x | 1.5x |", flush=True)
    paths = [write_source(folder / f"small{n}", 5000, n) for n in range(5 if QUICK else 5000)]
    many = paths, [1] * len(paths), 10**6
    for work, state in (
        ("first batch from 5,000 sources, under `ulimit -n 1024`", None),
        ("the same, resumed", in_fork(saved_at_half, *many)),
    ):
        print(f"| {work} | {medians(first_batch, ours, *many, state)[0]:.2f} s | | | 2 s |")
    seconds, size = medians(long_history)
    print(f"| 1,000 changes over 100 sources: resume, and state | {seconds:.2f} s, {size:.2f} MB | | | 1 s, 1 MB |\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    import megatron.core.datasets.helpers  # noqa: F401

    for name in ms.__all__:
        getattr(ms, name)
    gc.freeze()  # Or a collection in a fork would copy every page of the imports.
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
