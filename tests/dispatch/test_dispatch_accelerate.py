"""DispatchLoader beside the real Accelerate, on inputs where Accelerate loses no rows."""

import itertools
import os

import pytest
from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader, DistributedSampler

from megasamplers import DispatchLoader
from tests.support.processes import run_ranks


def reversed_slice(batch, rows, process_index, num_processes):
    return {key: value[rows].flip(0) for key, value in batch.items()}


def observe(loader):
    return [
        ({key: value.tolist() for key, value in batch.items()}, loader.remainder if loader.end_of_dataloader else None)
        for batch in loader
    ]


@pytest.mark.parametrize("size", [2, 3])
def test_batches_lengths_and_remainders_equal_those_of_accelerate(size):
    def main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        assert PartialState(cpu=True).num_processes == size

        def compare(total, split, drop_last, passes, **options):
            dataset = [{"x": index, "y": -index} for index in range(total)]
            theirs_reads, ours_reads = (
                {
                    "batch_size": 2 * size if split else 2,
                    "drop_last": drop_last,
                    "sampler": DistributedSampler(dataset, num_replicas=1, rank=0),
                }
                for _ in range(2)
            )
            theirs = DataLoaderDispatcher(dataset, split, _drop_last=drop_last, **theirs_reads, **options)
            ours = DispatchLoader(DataLoader(dataset, **ours_reads), split_batches=split, **options)
            assert len(ours) == len(theirs) - options.get("skip_batches", 0)
            for _ in range(passes):
                assert observe(ours) == observe(theirs), (total, split, drop_last, options)

        for split, drop_last in itertools.product([False, True], repeat=2):
            for total in range(4 * size, 6 * size):
                compare(total, split, drop_last, passes=2)
            compare(4 * size + 1, split, drop_last, passes=1, skip_batches=1)
            compare(4 * size, split, drop_last, passes=1, slice_fn=reversed_slice)

    run_ranks(size, main)
