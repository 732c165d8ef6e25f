"""Packing beside lightbinpack's and TRL's, and what balancing gains. Run it with the Python of .venv/peers/packers."""

import re
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[2]))

import megasamplers as ms
from megasamplers.sampling.dealer import deal
from megasamplers.sampling.sampler import cursor_of
from tests.support.processes import run_ranks

QUICK = "--quick" in sys.argv


def lengths_of(count, longest=4096, mu=6):
    random, lengths = np.random.default_rng(0), np.empty(count // 100 if QUICK else count, np.int32)
    for part in np.array_split(lengths, count // 10**6 + 1):
        part[:] = np.clip(random.lognormal(mu, 1, len(part)), 1, longest)
    return lengths


class Documents:
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return np.ones(self.lengths[index], np.int64)


def timed(function, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def other_packers(lengths):
    import datasets
    import pyarrow
    from trl import pack_dataset

    as_list = lengths.tolist()
    for name in () if QUICK else ("ffd", "bfd", "obfd"):
        import lightbinpack

        yield f"lightbinpack, {name}", *timed(lambda name=name: len(lightbinpack.pack(as_list, 4096, strategy=name)), 3)
    # TRL moves the tokens as it packs, so they take one byte each here.
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    table = datasets.Dataset(
        pyarrow.table({"input_ids": pyarrow.ListArray.from_arrays(offsets, np.ones(offsets[-1], "i1"))})
    )
    datasets.disable_progress_bars()
    yield "TRL", *timed(lambda: len(pack_dataset(table, 4096, strategy="bfd")), 1)


def peak_bytes(rank, count):
    def kilobytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    documents = Documents(lengths_of(count))
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    seconds, _ = timed(lambda: ms.PackedDataset(documents, 4096), 1)
    return seconds, (kilobytes("VmHWM") - before) * 1024 / count


def packing():
    lengths = lengths_of(10**6)
    print("| 10^6 documents into rows of 4,096 | seconds | rows | full | ours is faster by |\n" + "| --- " * 5 + "|")
    own, rows = timed(lambda: len(ms.PackedDataset(Documents(lengths), 4096)))
    for name, seconds, count in [("megasamplers", own, rows), *other_packers(lengths)]:
        ratio = "" if name == "megasamplers" else f"{seconds / own:,.1f}x"
        print(f"| {name} | {seconds:.3f} | {count:,} | {lengths.sum() / count / 4096:.3%} | {ratio} |", flush=True)
    uncapped = Documents(lengths_of(10**6, 131_072))
    seconds, rows = timed(lambda: ms.PackedDataset(uncapped, 131_072))
    print(f"| megasamplers, rows and lengths up to 131,072 | {seconds:.3f} | {len(rows):,} | {rows.fill:.3%} | |")
    ((seconds, each),) = run_ranks(1, peak_bytes, 10**8, process_group=False)
    print(f"\n10^8 documents take {seconds:.1f} s, and {each:.1f} bytes each at the peak.\n")


def dealt(plan, step, rank):
    return next(deal(plan, plan.layout.share(rank), *plan.steps.span(step)))


def plan_for(data, rows, ranks, layout):
    config = {"name": "shuffled", "micro_batch_size": 1, "global_batch_size": rows, "layout": layout}
    return cursor_of(ms.build_sampler(config, data, data_parallel_rank=0, data_parallel_size=ranks)).plan


def balancing():
    print("| rows | slowest / best possible: contiguous | balanced: mean, worst | dealing 4,096 rows |")
    print("| --- " * 4 + "|")
    documents = Documents(lengths_of(10**6))
    for name, data in (("documents", documents), ("packed", ms.PackedDataset(documents, 4096))):
        plan, ratios = plan_for(data, 512, 64, "balanced"), []
        for step in range(1, 3 if QUICK else 101):
            costs = plan.costs_at(np.array([dealt(plan, step, rank).positions for rank in range(64)]))[..., 0]
            unbalanced = plan.costs_at(np.arange(*plan.steps.span(step))).reshape(-1, 64).T
            ratios.append([one.sum(axis=1).max() / max(one.sum() / 64, one.max()) for one in (unbalanced, costs)])
        before, after = np.transpose(ratios)
        plans = [plan_for(data, 4096, ranks, "balanced") for ranks in (8, 64, 512, 2048)]
        slowest = max(timed(lambda plan=plan: dealt(plan, 7, 0), 21)[0] for plan in plans)
        print(f"| {name} | {before.mean():.3f} | {after.mean():.3f}, {after.max():.3f} | {slowest * 1e3:.1f} ms |")


def step_times(rank):
    """One transformer layer, forward and backward on each document, and then a sum over the ranks."""
    layer, times = torch.nn.TransformerEncoderLayer(64, 2, 256, dropout=0, batch_first=True), {}
    documents, config = (
        Documents(lengths_of(10**4)),
        {"name": "shuffled", "micro_batch_size": 1, "global_batch_size": 16},
    )
    walks = {
        name: ms.build_dataloader(documents, config, layout=name, hidden_size=64).global_batches()
        for name in ("contiguous", "balanced")
    }
    for _ in range(2 if QUICK else 30):
        for name, walk in walks.items():
            start = time.perf_counter()
            for batch in next(walk):
                layer(torch.ones(*batch.shape, 64)).sum().backward()
            torch.distributed.all_reduce(layer.linear1.weight.grad)
            times.setdefault(name, []).append(time.perf_counter() - start)
    return {name: statistics.mean(own[1:]) for name, own in times.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    times = run_ranks(2, step_times)[0]
    packing()
    balancing()
    print(f"\nA step on 2 ranks: {', '.join(f'{name} {seconds * 1e3:.0f} ms' for name, seconds in times.items())}.\n")
