"""Folders of shards, beside megatron-core's blend of the same files. It needs 2 GB in the temporary folder, on a disk.

The .bin files are sparse but for their ends, by which shards are known. Only those for the cold disk are written whole.
"""

import json
import os
import re
import statistics
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np

import megasamplers as ms
from megasamplers.corpus.shards import Shards

sys.path.insert(0, str(Path(__file__).parents[2]))
from scripts.benchmarks import corpus as common

QUICK = "--quick" in sys.argv
CONFIG = {"name": "corpus", "seq_length": common.SEQ_LENGTH, **common.SIZES}


def write_folder(folder, shards, documents, mu=6, first_seed=0):
    folder.mkdir(parents=True)
    return [common.write_source(folder / f"part-{n:05}", documents, first_seed + n, mu) for n in range(shards)]


def rows_in(paths):
    return sum(os.path.getsize(f"{path}.bin") for path in paths) // 2 // common.SEQ_LENGTH


def ours(folder):
    return ms.build_dataloader(None, CONFIG | {"sources": {"web": str(folder)}})


def theirs(paths, cache):
    return common.theirs(paths, [1] * len(paths), rows_in(paths) * 9 // 10, cache)


def first_batch(build, *arguments):
    common.join_a_group()
    start = time.perf_counter()
    next(iter(build(*arguments)))
    return [time.perf_counter() - start]


def row_times(folders, paths=None, cache=None):
    common.join_a_group()
    loaders = [*map(ours, folders), *([theirs(paths, cache)] if paths else [])]
    return common.microseconds([loader.dataset for loader in loaders], 10_000)


def disk_bytes():
    return int(re.search(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[1])


def cold_reads(paths, build, *arguments):
    """Bytes from the disk for each byte of 100 rows, once the files have been dropped from the page cache."""
    common.join_a_group()
    dataset = build(*arguments).dataset
    dataset[0]  # So that no import is counted.
    for name in (path + suffix for path in paths for suffix in (".bin", ".idx")):
        with open(name, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = disk_bytes()
    for index in np.random.default_rng(0).integers(len(dataset), size=100).tolist():
        dataset[index]
    return [(disk_bytes() - before) / (100 * 2 * (common.SEQ_LENGTH + 1))]


def fill(path):
    with open(f"{path}.bin", "r+b") as file:
        file.write(np.random.default_rng(int(path[-5:])).bytes(os.path.getsize(file.name)))


def save_after_edits(config, edits, path):
    """Each restart takes a shard from every source, and adds one. To save time, the files are listed only once."""
    whole, state = ms.build_dataloader(None, config).dataset, None
    stride = len(whole) // 2048 // (edits + 1) * 1024
    for gone in range(edits, -1, -1):
        sources = {}
        for name, source in whole.sources.items():
            kept = [n for n in range(len(source.names)) if n != gone or not gone]
            sources[name] = Shards([source.datasets[n] for n in kept], [source.names[n] for n in kept])
        sampler = ms.build_sampler(CONFIG, ms.Corpus(sources))
        if state:
            sampler.load_state_dict(state)
        state = sampler.state_dict() | {"consumed_samples": sampler.consumed_samples + stride}
    path.write_text(json.dumps(state))
    return len(whole) * common.SEQ_LENGTH


def resumed(config, path):
    loader = ms.build_dataloader(None, config)
    loader.load_state_dict(json.loads(path.read_text()))
    return loader


def beside_megatron(folder):
    paths = write_folder(folder / "web", *((4, 1000) if QUICK else (1000, 10**4)))
    (own,) = common.medians(first_batch, ours, folder / "web")
    caches = [folder / f"cache{n}" for n in range(common.REPEATS)]
    other = statistics.median(common.in_fork(first_batch, theirs, paths, cache)[0] for cache in caches)
    yield "first batch from 1,000 shards", f"{own:.3f} s", f"{other:.2f} s", f"{other / own:.0f}x"
    own, other = common.medians(row_times, [folder / "web"], paths, caches[0])
    yield "a row from them", f"{own:.1f} µs", f"{other:.0f} µs", f"{other / own:.1f}x"


def by_shards(folder):
    counts = (2, 3, 4) if QUICK else (10, 100, 10_000)
    for count in counts:
        write_folder(folder / str(count), count, 1000)
    times = common.medians(row_times, [folder / str(count) for count in counts])
    yield "a row from 10, 100 and 10,000 shards", ", ".join(f"{one:.1f} µs" for one in times), "", ""


def cold_disk(folder):
    paths = write_folder(folder / "web", *((2, 1000) if QUICK else (8, 10**5)))
    for path in paths:
        fill(path)
    (own,) = common.medians(cold_reads, paths, ours, folder / "web")
    (other,) = common.medians(cold_reads, paths, theirs, paths, folder / "cache")
    yield "bytes from a cold disk for each useful one", f"{own:.2f}", f"{other:.0f}", ""


def after_edits(folder):
    sources, each, edits = (2, 4, 2) if QUICK else (10, 1200, 100)
    for number in range(sources):
        write_folder(folder / f"source{number}", each, 100, 15.85, number * each)
    config = CONFIG | {"sources": {path.name: str(path) for path in sorted(folder.iterdir())}}
    tokens = common.in_fork(save_after_edits, config, edits, state := folder / "state.json")
    (seconds,) = common.medians(first_batch, resumed, config, state)
    work = f"{sources * each:,} shards and {tokens / 1e12:.1f}T tokens, resumed after {edits} edits; state"
    yield work, f"{seconds:.2f} s; {state.stat().st_size / sources / each:.0f} bytes a shard", "", ""


def at_lengths(config, lengths, first_share):
    """A loader at the last length, after that share of an epoch at the first, and a twentieth at each between."""
    state = None
    for number, length in enumerate(lengths):
        loader = ms.build_dataloader(None, config, seq_length=length, unedited=True)
        if state:
            loader.load_state_dict(state)
        rows = int(len(loader.dataset) * (0.05 if number else first_share)) // 1024 * 1024
        state = loader.state_dict() | {"consumed_samples": loader.consumed_samples + rows}
    return loader


def in_one_piece(config):
    """A little past half, since at exactly half the tails would be whole numbers of the long rows."""
    order = (loader := at_lengths(config, [4096, 32768], 0.503)).batch_sampler.order
    indices = order.take(range(loader.consumed_samples, loader.consumed_samples + 10_000)).tolist()
    stretches = (
        loader.dataset.shards.rows_of(stream).stretches(ranges, 0) for stream, ranges in order.recipes(indices).values()
    )
    return [statistics.mean(len(row) == 1 for row in stretches)]


def loader_times(config):
    """For each row that a loader hands out, with the work of finding it. The two take turns."""
    loaders = [at_lengths(config, [4096] * 2, 0.5), at_lengths(config, [4096, 8192, 2048, 32768, 16384, 4096], 0.5)]
    passes, times = [iter(loader) for loader in loaders], [0.0, 0.0]
    for _ in range(10):
        for number, batches in enumerate(passes):
            start = time.process_time()
            rows = sum(len(batch["tokens"]) for batch in islice(batches, 2 if QUICK else 1024))
            times[number] += (time.process_time() - start) / rows * 1e5
    return times


def after_lengths(folder):
    write_folder(folder / "web", 2 if QUICK else 80, 100, 15.85)
    config = CONFIG | {"sources": {"web": str(folder / "web")}, "longer_rows": "join"}
    (share,) = common.in_fork(in_one_piece, config)
    yield "rows of 32,768 in one piece, after half an epoch of 10^11 tokens at 4,096", f"{share:.1%}", "", ""
    before, after = common.medians(loader_times, config)
    yield (
        "a row from a loader, before any change of length and after five",
        f"{before:.0f} µs, {after:.0f} µs",
        "",
        f"{after / before:.2f}x",
    )


if __name__ == "__main__":
    common.run(beside_megatron, by_shards, cold_disk, after_edits, after_lengths)
