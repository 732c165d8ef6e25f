"""Measures the samplers beside NVIDIA's, torch's, torchdata's and Grain's, and prints the tables of docs/benchmarks.md.

Run `scripts/setup --benchmarks` first. It needs Linux, about 9 GB of memory and an otherwise idle machine.
`--quick` only shows that the benchmarks work: it uses tiny data, and leaves out Grain and lightbinpack.
"""

import argparse
import functools
import json
import multiprocessing
import runpy
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
GRAIN_PYTHON = HERE.parent / ".venv/peers/grain/bin/python"
PACKERS_PYTHON = HERE.parent / ".venv/peers/packers/bin/python"

# The largest power of ten that each is run at: past it, it would need more than 8 GB.
LARGEST = {
    "shuffled": 12,
    "random": 10,
    "unsharded": 9,
    "NeMo random": 9,
    "Megatron-LM unsharded": 8,
    "DistributedSampler": 8,
    "torchdata": 8,
    "Grain": 12,
    "bare lists": 12,
}
# What is compared: ours, theirs, the work, the figure, N and the ranks.
COMPARED = {
    "random: first batch of an epoch": ("random", "NeMo random", "first", "seconds", 10**8, 8),
    "random: first batch, resumed at half": ("random", "NeMo random", "half", "seconds", 10**8, 8),
    "random: peak extra memory over an epoch": ("random", "NeMo random", "epoch", "megabytes", 10**8, 8),
    "random: a whole epoch": ("random", "NeMo random", "epoch", "seconds", 10**8, 8),
    "sequential on 1,024 ranks: per batch": ("sequential", "NeMo sequential", "epoch", "each", 10**8, 1024),
    "unsharded: resumed at half": ("unsharded", "Megatron-LM unsharded", "half", "seconds", 10**8, 8),
    "unsharded: memory, resumed at half": ("unsharded", "Megatron-LM unsharded", "half", "megabytes", 10**8, 8),
    "shuffled: per index, through `take`": ("shuffled", "Grain", "index", "each", 10**8, 1),
}
# The parts that are scripts of their own, and their arguments under --quick.
SCRIPTS = {
    "loader": "--quick",
    "corpus": "--quick",
    "shards": "--quick",
    "buckets": "--quick",
    "packing": "--quick",
    "batch_by_size": "--samples 10000",
    "dispatch": "--megabytes 0.016 --rounds 2 --repeats 1",
    "token_budget": "--samples 2000",
    "tokenizing": "--megabytes 0.05 --also",
}


class Options(argparse.Namespace):
    __hash__ = object.__hash__

    def can_run(self, contender):
        return not (self.quick and contender == "Grain")


def output_of(python, script, words, quick):
    """Under --quick it runs in a fork, because a fresh process spends seconds on importing torch."""
    command = [str(HERE / f"benchmarks/{script}.py"), *map(str, words)]
    if not quick:
        return subprocess.check_output([python, "-W", "ignore", *command], text=True)
    import torch  # noqa: F401

    with tempfile.TemporaryFile("w+", buffering=1) as output:

        def main():
            sys.argv, sys.stdout = command, output
            runpy.run_path(command[0], run_name="__main__")

        process = multiprocessing.get_context("fork").Process(target=main)
        process.start()
        process.join()
        if process.exitcode:
            raise subprocess.CalledProcessError(process.exitcode, command)
        output.seek(0)
        return output.read()


@functools.cache
def measure(contender, work, total, ranks, options, repeats=None):
    """The median of each figure over fresh processes."""
    total, repeats = (min(total, 2**14), 1) if options.quick else (total, repeats or options.repeats)
    print(f"{contender}, {work}, N={total:.0e}", file=sys.stderr)
    command = GRAIN_PYTHON if contender == "Grain" else sys.executable, "samplers", [contender, work, total, ranks]
    runs = [json.loads(output_of(*command, options.quick).splitlines()[-1]) for _ in range(repeats)]
    result = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return result | {"each": result["seconds"] / result.get("items", 1)}


def shown(result, figure):
    value = result[figure]
    if figure == "megabytes":
        return f"{value:,.0f} MB" if value >= 1 else "<1 MB"
    scale, unit = next(pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "ns")) if value >= pair[0])
    return f"{value / (scale or 1e-9):.3g} {unit}"


def both(result):
    return f"{shown(result, 'seconds')}, {shown(result, 'megabytes')}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def samplers(arguments):
    rows = []
    for label, (ours, theirs, work, figure, total, ranks) in COMPARED.items():
        if not arguments.can_run(theirs):
            continue
        mine, other = (measure(name, work, total, ranks, arguments) for name in (ours, theirs))
        ratio = other[figure] / max(mine[figure], 1e-12)  # Tiny data may need no memory.
        rows.append([label, shown(mine, figure), f"{shown(other, figure)} ({theirs})", f"{ratio:,.1f}x"])
    print_table(["work", "here", "compared with", "ratio"], rows)
    alone = {
        "shuffled: resumed at half of 10^12 samples on 4,096 ranks": ("shuffled", "half", 10**12, 4096),
        "random: the longest pause inside an epoch": ("random", "pause", 10**8, 8),
        "shuffled: a whole epoch": ("shuffled", "epoch", 10**8, 8),
        "the floor: only making an epoch's lists": ("bare lists", "epoch", 10**8, 8),
    }
    print_table(["work", "time, memory"], [[k, both(measure(*v, arguments))] for k, v in alone.items()])


def scaling(arguments):
    powers = [6] if arguments.quick else [power for power in (6, 7, 8, 9, 10, 12) if power <= arguments.largest]
    results = {
        name: {power: measure(name, "half", 10**power, 8, arguments) for power in powers if power <= largest}
        for name, largest in LARGEST.items()
        if arguments.can_run(name)
    }
    rows = [[name, *(both(row[power]) if power in row else "" for power in powers)] for name, row in results.items()]
    print_table(["N", *(f"10^{power}" for power in powers)], rows)
    if arguments.plot:
        plot(results, arguments.plot)


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = {"seconds": ("seconds to the first batch", 1e-6), "megabytes": ("peak extra memory (MB, at least 1)", 1)}
    for axes, (name, (label, least)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for contender, row in results.items():
            ours = contender in ("shuffled", "random", "unsharded")
            points = [10**power for power in row], [max(result[name], least) for result in row.values()]
            axes.loglog(*points, "o-" if ours else "x--", label=f"megasamplers {contender}" if ours else contender)
        axes.set(xlabel="samples", ylabel=label)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.suptitle("Resuming at half an epoch on 8 ranks")
    figure.savefig(path, dpi=100)


def blends(arguments):
    rows = []
    # Megatron's time grows with samples x sources, so the last size would take it more than an hour.
    for total, sources, compare in ((10**8, 10, True), (10**6, 5054, True), (1_280_000_000, 5054, False)):
        start, index = (measure("blend", work, total, sources, arguments) for work in ("blend", "blend index"))
        theirs = measure("megatron-core", "blend", total, sources, arguments, 1) if compare else None
        cells = [both(theirs), shown(theirs, "each")] if theirs else ["not run", ""]
        rows.append([f"{sources:,}", f"{total:,}", both(start), shown(index, "each"), *cells])
    print_table(["sources", "samples", "start-up", "per index", "megatron-core: start-up", "per index"], rows)


def script(name, arguments):
    python = PACKERS_PYTHON if name == "packing" else sys.executable
    print(output_of(python, name, SCRIPTS[name].split() if arguments.quick else [], arguments.quick), flush=True)


PARTS = {"samplers": samplers, "scaling": scaling, "blends": blends} | {
    n: functools.partial(script, n) for n in SCRIPTS
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    parser.add_argument("--repeats", type=int, default=3, help="fresh processes for each median (default: 3)")
    parser.add_argument("--largest", type=int, default=12, help="the largest power of ten for scaling (default: 12)")
    parser.add_argument("--plot", metavar="FILE", help="where to draw time and memory against N")
    parser.add_argument("--quick", action="store_true", help="run on tiny data, whose figures mean nothing")
    arguments = parser.parse_args(namespace=Options())
    if not arguments.quick and not GRAIN_PYTHON.exists():
        parser.error("the peers are not installed: run scripts/setup --benchmarks")
    for part in arguments.only:
        PARTS[part](arguments)
