"""What a ResumableLoader with no workers costs for each micro-batch, beside a plain DataLoader."""

import statistics
import sys
import time

import torch

import megasamplers as ms


class Rows:
    tokens = torch.zeros(64, 2049, dtype=torch.int64)

    def __len__(self):
        return 8000

    def __getitem__(self, index):
        row = self.tokens[index % 64]
        return {"tokens": row[:-1], "labels": row[1:]}


def main():
    torch.set_num_threads(1)
    ours = ms.build_dataloader(Rows(), {"name": "shuffled", "micro_batch_size": 4, "global_batch_size": 32})
    plain = torch.utils.data.DataLoader(Rows(), batch_size=4, shuffle=True)
    passes = {
        "a plain DataLoader": lambda: plain,
        "`for batch in loader`": lambda: ours,
        "`global_batches()`": lambda: ours.global_batches(steps=ours.consumed_samples // 32 + 250),
    }
    times = {name: [] for name in passes}
    for _ in range(1 if "--quick" in sys.argv else 15):
        for name, batches in passes.items():
            start = time.process_time()
            for _ in batches():
                pass
            times[name].append((time.process_time() - start) / 2000 * 1e6)
    print("| 4 rows of 2,048 tokens | µs a micro-batch | of plain |\n| --- | --- | --- |")
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, median in medians.items():
        print(f"| {name} | {median:.1f} | {median / medians['a plain DataLoader']:.2f} |")
    print()


if __name__ == "__main__":
    main()
