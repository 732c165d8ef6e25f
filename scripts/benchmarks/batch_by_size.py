"""Times batch_by_size beside the compiled one of fairseq 0.12.2, which `scripts/setup --dev` builds.

    python scripts/benchmarks/batch_by_size.py [--samples 10000000] [--max-tokens 4096 65536] [--json]

Lengths are log-normal and the indices sorted by length, as a dataset's ordered_indices() gives them. A time is the
median of runs that alternate between the two libraries, in seconds of CPU. The batches are checked to be equal.
"""

import argparse
import functools
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from megasamplers.compat.fairseq import batch_by_size

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support import peers


def timed(function):
    start = time.process_time()
    batches = function()
    return time.process_time() - start, [len(batch) for batch in batches], np.concatenate(batches)


def measure(ours, theirs, repeats):
    times = []
    for _ in range(repeats):
        (our_time, *our_batches), (their_time, *their_batches) = timed(ours), timed(theirs)
        if not all(map(np.array_equal, our_batches, their_batches)):
            raise RuntimeError("The two libraries made different batches.")
        times.append((our_time, their_time))
    ours_s, theirs_s = map(statistics.median, zip(*times, strict=True))
    return {
        "batches": len(our_batches[0]),
        "megasamplers_s": ours_s,
        "fairseq_s": theirs_s,
        "speedup": theirs_s / ours_s,
    }


def rows(args):
    sizes = np.random.default_rng(0).lognormal(4, 0.7, args.samples).clip(1, 1024).astype(np.int64)
    indices = np.argsort(sizes, kind="stable")
    vector, fairseq = sizes[indices], peers.fairseq()

    def num_tokens(index):
        return sizes[index]

    forms = {
        "num_tokens_vec": ((None, vector), functools.partial(fairseq.batch_by_size_vec, indices, vector)),
        "num_tokens_fn": ((num_tokens, None), functools.partial(fairseq.batch_by_size_fn, indices, num_tokens)),
    }
    for max_tokens in args.max_tokens:
        for form, (lengths, theirs) in forms.items():
            ours = functools.partial(batch_by_size, indices, *lengths, max_tokens, None, 8)
            result = measure(ours, functools.partial(theirs, max_tokens, -1, 8), args.repeats)
            yield {"samples": args.samples, "lengths": form, "max_tokens": max_tokens, **result}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=10**7)
    parser.add_argument("--max-tokens", type=int, nargs="+", default=[4096, 65536])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.json:
        print(json.dumps(list(rows(args)), indent=2))
        return
    print(
        "| samples | lengths from | max_tokens | batches | megasamplers, s | fairseq, s | speed-up |\n"
        + "|---" * 7
        + "|"
    )
    for row in rows(args):
        print("| {:,} | {} | {} | {:,} | {:.3f} | {:.3f} | {:.2f}x |".format(*row.values()))


if __name__ == "__main__":
    main()
