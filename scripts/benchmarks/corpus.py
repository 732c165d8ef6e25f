"""The corpus beside megatron-core's GPTDataset and BlendedDataset, on the same files.

Each measurement is made in a fork of a process that has imported both. The .bin files are sparse, so that 40 GB of
tokens need no disk. Their pages are read once before rows are timed, so the times are those of a warm page cache.
"""

import gc
import json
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


def write_source(prefix, documents, seed, mu=6):
    random = np.random.default_rng(seed)
    lengths = (random.lognormal(mu, 1, documents) + 1).astype("<i4")
    ends = 2 * np.cumsum(lengths, dtype="<i8")
    with open(f"{prefix}.idx", "wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1))
        for table in (lengths, ends - 2 * lengths, np.arange(documents + 1, dtype="<i8")):
            file.write(table.data)
    with open(f"{prefix}.bin", "wb") as file:
        for start in (0, ends[-1] - 64):
            file.seek(start)
            file.write(random.bytes(64))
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


def microseconds(datasets, rows):
    """CPU time for a random row of each. They take turns, so that all meet the same noise."""
    random, times = np.random.default_rng(0), [[] for _ in datasets]
    indices = [random.integers(len(dataset), size=20 if QUICK else rows).tolist() for dataset in datasets]
    for _ in range(4):
        for dataset, wanted, own in zip(datasets, indices, times, strict=True):
            start = time.process_time()
            for index in wanted:
                dataset[index]
            own.append((time.process_time() - start) / len(wanted) * 1e6)
    return [statistics.median(own[1:]) for own in times]


def row_time(paths, samples, cache):
    join_a_group()
    return microseconds(
        [ours(paths, WEIGHTS, samples, None).dataset, theirs(paths, WEIGHTS, samples, cache).dataset], 2000
    )


def long_history():
    corpus, random = ms.Corpus({f"source {n}": range(1000) for n in range(100)}), np.random.default_rng(0)
    changes = {1024 * n: dict(zip(corpus.names, random.random(100).tolist(), strict=True)) for n in range(1000)}
    config = {"name": "corpus", "changes": changes, **SIZES}
    state, start = ms.build_sampler(config, corpus, consumed_samples=1024 * 1000).state_dict(), time.perf_counter()
    loader = ms.build_dataloader(corpus, config)
    loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - start, len(repr(state)) / 1e6


def reweights(counts):
    """Microseconds of CPU for the 100 calls that follow each count of them."""
    loader = ms.build_dataloader(
        ms.Corpus({name: range(10**6) for name in "abc"}), {"name": "corpus", "micro_batch_size": 1}
    )
    batches, times = iter(loader), []
    for number in range(counts[-1] + 100):
        next(batches)
        start = time.process_time()
        loader.reweight({"a": 1 + number, "b": 1000, "c": 1000})
        times.append(time.process_time() - start)
    return [statistics.median(times[count : count + 100]) * 1e6 for count in counts]


def state_of_many_mixes(sources, mixes):
    corpus, random = ms.Corpus({f"source {n}": range(1000) for n in range(sources)}), np.random.default_rng(0)
    loader = ms.build_dataloader(corpus, {"name": "corpus", "micro_batch_size": 1})
    batches = iter(loader)
    weights = dict(zip(corpus.names, random.random(sources).tolist(), strict=True))
    for number in range(mixes):
        weights[corpus.names[number]] = random.random()
        loader.reweight(weights)
        next(batches)
    return len(json.dumps(loader.state_dict())) / 1e6


def packed_start(paths):
    """Every other source has weight 0."""
    config = {"name": "corpus", "data_path": {path: n % 2 for n, path in enumerate(paths)}, "seq_length": SEQ_LENGTH}
    before, start = unmapped_megabytes(), time.perf_counter()
    loader = ms.build_dataloader(None, config | SIZES | {"packing": "best_fit", "oversized": "split"})
    next(iter(loader))
    seconds, at_first = time.perf_counter() - start, unmapped_megabytes() - before
    start, used = time.perf_counter(), list(loader.dataset.sources.values())[1::2]
    for source in used:
        source[len(source) - 1]
    return seconds, at_first, (time.perf_counter() - start) / len(used), unmapped_megabytes() - before


def few_sources(folder):
    cache = folder / "cache"
    for power in (4,) if QUICK else (5, 7):
        paths = [in_fork(write_source, folder / f"source{n}-{power}", 10**power, n) for n in range(3)]
        samples = sum(os.path.getsize(f"{path}.bin") for path in paths) // 2 // SEQ_LENGTH
        state = in_fork(saved_at_half, paths, WEIGHTS, samples)
        seconds, memory = medians(first_batch, ours, paths, WEIGHTS, samples, state)
        cold, cold_memory = medians(first_batch, theirs, paths, WEIGHTS, samples, cache, True)
        work = f"first batch, resumed at half, 3 x 10^{power} documents"
        yield work, f"{seconds * 1e3:.1f} ms", f"{cold:.2f} s", f"{cold / seconds:,.0f}x"
    warm, _ = medians(first_batch, theirs, paths, WEIGHTS, samples, cache)
    yield "the same, with Megatron's cache already written", "", f"{warm * 1e3:.1f} ms", f"{warm / seconds:.1f}x"
    yield "memory then that isn't mapped from a file", f"{memory:.1f} MB", f"{cold_memory:.0f} MB", ""
    yield "files written", "none", f"{sum(file.stat().st_size for file in cache.iterdir()) / 1e6:.0f} MB", ""
    own, other = medians(row_time, paths, samples, cache)
    yield "a row, in random order", f"{own:.0f} µs", f"{other:.0f} µs", f"{other / own:.1f}x"


def many_sources(folder):
    paths = [write_source(folder / f"small{n}", 5000, n) for n in range(5 if QUICK else 5000)]
    many = paths, [1] * len(paths), 10**6
    for work, state in (
        ("first batch from 5,000 sources, under `ulimit -n 1024`", None),
        ("the same, resumed", in_fork(saved_at_half, *many)),
    ):
        yield work, f"{medians(first_batch, ours, *many, state)[0]:.2f} s", "", ""


def many_mixes(folder):
    seconds, size = medians(long_history)
    yield "1,000 changes over 100 sources: resume, and state", f"{seconds:.2f} s, {size:.2f} MB", "", ""
    early, late = in_fork(reweights, (0, 10) if QUICK else (100, 10**5))
    yield "`reweight` after 100 mixes, and after 10^5", f"{early:.0f} µs, {late:.0f} µs", "", ""
    size = in_fork(state_of_many_mixes, *((10, 5) if QUICK else (5000, 1000)))
    yield "state of 1,000 mixes of 5,000 sources, each changing one weight", f"{size:.2f} MB", "", ""


def packed_sources(folder):
    count, documents = (4, 1000) if QUICK else (2000, 10**5)
    paths = [write_source(folder / f"source{n}", documents, n) for n in range(count)]
    seconds, at_first, later, at_last = in_fork(packed_start, paths)
    each = 1e6 / count / documents
    yield ("first packed batch from 2,000 sources", f"{seconds:.1f} s, {at_first * each:.1f} bytes a document", "", "")
    yield (
        "then a source's first row; memory once half have given one",
        f"{later * 1e3:.0f} ms; {at_last * each:.1f} bytes",
        "",
        "",
    )
    (row,) = medians(lambda: microseconds([ms.PackedDataset(paths[0], 32_768, oversized="split")], 500))
    yield "a packed row of 32,768", f"{row:.0f} µs", "", ""


def run(*parts):
    """Prints the rows of each part, or of those that the command line names."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    import megatron.core.datasets.helpers  # noqa: F401

    for name in ms.__all__:
        getattr(ms, name)
    gc.freeze()  # Or a collection in a fork would copy every page of the imports.
    print("| work | here | megatron-core | ratio |\n| --- | --- | --- | --- |", flush=True)
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        with tempfile.TemporaryDirectory() as folder:
            for row in part(Path(folder)):
                print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    run(few_sources, many_sources, many_mixes, packed_sources)
