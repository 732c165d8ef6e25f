"""What each rank gets. Every test starts its ranks once and runs many cases on them."""

import collections
import dataclasses
import itertools
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from megasamplers import DispatchLoader, PretrainingSampler, ResumableLoader, SamplerConfigError, SequentialOrder
from tests.support.processes import run_ranks

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    source: str


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class Untouchable:
    def __getattribute__(self, name):
        raise AssertionError(f"a rank that doesn't read asked its loader for {name}")


def observe(loader):
    return [(batch.tolist(), loader.real_rows, loader.end_of_dataloader, loader.remainder) for batch in loader]


def real_rows_in_order(ranks):
    return [row for shares in zip(*ranks, strict=True) for batch, real, _, _ in shares for row in batch[:real]]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_row_arrives_once_and_in_order_and_no_batch_is_empty(size):
    cases = list(itertools.product([0, 1, 9, 12], [2, 5], [False, True], [False, True]))

    def main(rank):
        results = []
        for total, batch_size, split, drop_last in cases:
            source = Untouchable() if rank else DataLoader(range(total), batch_size)
            loader = DispatchLoader(source, split_batches=split, drop_last=drop_last)
            results.append((len(loader), observe(loader)))
        return results

    for (total, batch_size, split, drop_last), *results in zip(cases, *run_ranks(size, main), strict=True):
        step = batch_size if split else batch_size * size
        rounds = [list(range(start, min(start + step, total))) for start in range(0, total, step)]
        if drop_last and rounds and len(rounds[-1]) < (size if split else batch_size * (size - 1) + 1):
            rounds.pop()
        assert real_rows_in_order(seen for _, seen in results) == [row for rows in rounds for row in rows]
        for length, seen in results:
            assert length == len(seen) == len(rounds)
            assert all(batch for batch, *_ in seen)
            flags = [(False, -1)] * (len(rounds) - 1) + [(True, len(rows)) for rows in rounds[-1:]]
            assert [(end, remainder) for _, _, end, remainder in seen] == flags


def test_the_tail_of_a_stream_is_filled_or_dropped_and_its_real_rows_are_counted():
    def main(rank):
        inherited = DispatchLoader(DataLoader(Stream(9), 2, drop_last=True))
        with pytest.raises(TypeError, match="no len"):
            len(inherited)
        loaders = [DispatchLoader(DataLoader(Stream(9), 2), drop_last=drop_last) for drop_last in (False, True)]
        return [observe(loader) for loader in (*loaders, inherited)]

    for rank, (filled, dropped, inherited) in enumerate(run_ranks(4, main)):
        first = [2 * rank, 2 * rank + 1]
        assert filled == [(first, 2, False, -1), ([[8, 0, 1, 2][rank]], int(rank == 0), True, 1)]
        assert dropped == inherited == [(first, 2, True, 8)]


def test_ragged_batches_and_leaves_of_any_type_arrive_whole():
    def ragged(width, rows=2):
        return {"tokens": torch.arange(rows * width).view(rows, width), "text": [f"{width} wide"] * rows}

    odd = {
        "strided": torch.arange(12.0).view(3, 4).T[::2],
        "one of a column": torch.arange(6).view(3, 2)[1:2, 1],
        "dtypes": [torch.ones(2, dtype=t) for t in (torch.bool, torch.bfloat16, torch.uint16, torch.float8_e5m2)],
        "conjugate": torch.tensor([1j, 2]).conj(),
        "sparse": torch.eye(2).to_sparse(),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(3),
        "others": (np.arange(2), None, b"x", {1}, Pair(1, Record(torch.ones(2), "web"))),
    }

    def main(rank):
        expected = [[ragged(6), odd, ragged(3, rows=1)], [ragged(9), odd, ragged(6)]][rank]
        assert repr(list(DispatchLoader([ragged(6), ragged(9)]))) == repr(expected[:1])
        loader = DispatchLoader([ragged(6), ragged(9), odd, odd, ragged(3, rows=1)])
        assert repr(list(loader)) == repr(expected)
        return loader.real_rows, loader.remainder

    assert run_ranks(2, main) == [(1, 1), (0, 1)]


def test_splitting_cuts_whatever_has_an_entry_per_row_and_copies_the_rest():
    def forms(rows):
        values, names = torch.tensor(rows), [f"row {row}" for row in rows]
        return [
            {"x": values, "text": names, "array": values.numpy(), "step": 7, "options": ["a", "b", "c"]},
            [values, values * 2, values * 3, tuple(names)],
            collections.UserDict(boxes=[torch.zeros(row + 1, 4) for row in rows], x=values),
            Pair(values, Record(values, "web")),
            [torch.zeros(row + 1) for row in rows],
            {"ids": [[row] * (row + 1) for row in rows]},
            (names, rows),
            [{"x": torch.full([4], row)} for row in rows],
            names,
        ]

    def main(rank):
        shares = list(DispatchLoader(forms([0, 1, 2, 3]), split_batches=True))
        assert list(map(repr, shares)) == list(map(repr, forms([2 * rank, 2 * rank + 1])))
        pairs = [({"x": row}, {"x": -row}) for row in range(2)]
        assert list(DispatchLoader(DataLoader(pairs, 2), split_batches=True)) == [list(pairs[rank])]
        (listed,) = DispatchLoader(DataLoader(torch.eye(2), 2, collate_fn=list), split_batches=True)
        assert (type(listed), torch.stack(listed).tolist()) == (list, [[1 - rank, rank]])
        texts = DataLoader([("a", "b"), ("c", "d")], 2)
        assert list(DispatchLoader(texts, split_batches=True)) == [[[("a",), ("b",)], [("c",), ("d",)]][rank]]
        for batch, message in [
            ({"x": torch.zeros(4), "offsets": torch.zeros(5)}, r"batch\['offsets'\] has 5 rows.*slice_fn"),
            (types.SimpleNamespace(x=torch.zeros(4)), "can't find rows in a SimpleNamespace"),
        ]:
            with pytest.raises(SamplerConfigError, match=message):
                list(DispatchLoader([batch], split_batches=True))

    run_ranks(2, main)


def test_filler_rows_carry_no_loss_and_are_not_spoilt_by_training():
    def main(rank):
        samples = [{"x": row + 1, "loss_mask": 1, "is_padding": False} for row in range(7)]
        for batch in DispatchLoader(DataLoader(samples, batch_sampler=[[0, 1], [2, 3], [4, 5, 6]])):
            last = {key: value.tolist() for key, value in batch.items()}
            batch["x"].zero_()
        return last

    assert run_ranks(2, main) == [
        {"x": [5, 6], "loss_mask": [1, 1], "is_padding": [False, False]},
        {"x": [7, 1], "loss_mask": [1, 0], "is_padding": [False, True]},
    ]


def test_slice_fn_device_and_empty_batches():
    def keep_offsets(batch, rows, process_index, num_processes):
        return {"x": batch["x"][rows], "offsets": batch["offsets"], "who": (process_index, num_processes)}

    def main(rank):
        batch = {"x": torch.arange(4), "offsets": torch.arange(3)}
        (share,) = DispatchLoader([batch], split_batches=True, slice_fn=keep_offsets)
        assert (share["x"].tolist(), len(share["offsets"]), share["who"]) == ([2 * rank, 2 * rank + 1], 3, (rank, 2))
        (moved,) = DispatchLoader([[Record(torch.ones(2), "web")]] * 2, device="meta", non_blocking=True)
        assert moved[0].values.device.type == "meta"
        assert list(DispatchLoader([[0], [], torch.empty(0), [1]])) == [[rank]]

    run_ranks(2, main)


def test_any_group_can_share_or_deal_and_no_shard_goes_unread():
    def resumable(**ranks):
        return ResumableLoader(range(8), PretrainingSampler(SequentialOrder(8), micro_batch_size=2, **ranks))

    def main(rank):
        group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
        shard = {"data_parallel_rank": rank // 2, "data_parallel_size": 2}
        for loader, options, message in [
            (resumable(), {}, "data_parallel_size=4, but only 1"),
            (resumable(), {"group": group, "replicate": True}, "data_parallel_size=4, but only 2"),
            (resumable(**shard), {"group": group}, "data_parallel_size=2, but only 1"),
            (DataLoader(range(8), sampler=DistributedSampler(range(8))), {}, "num_replicas=4, but only 1"),
        ]:
            with pytest.raises(SamplerConfigError, match=message):
                DispatchLoader(loader, **options)
        loaders = [DispatchLoader(resumable(**shard), group=group, **{mode: True}) for mode in ("replicate", "sharded")]
        sys.modules["megatron.core.parallel_state"] = types.SimpleNamespace(
            model_parallel_is_initialized=lambda: True, get_data_parallel_group=lambda: group
        )
        loaders.append(DispatchLoader(DataLoader(range(2))))
        return [[batch.tolist() for batch in loader] for loader in loaders]

    replicated, dealt, under_megatron = zip(*run_ranks(4, main), strict=True)
    assert replicated == ([[0, 1], [4, 5]],) * 2 + ([[2, 3], [6, 7]],) * 2
    assert dealt == ([[0, 1]], [[4, 5]], [[2, 3]], [[6, 7]])
    assert under_megatron == ([[0]], [[1]]) * 2


def test_an_error_on_the_reader_is_raised_on_every_rank_after_the_good_batches():
    class UnpicklableError(Exception):
        pass

    def failing(error):
        yield from ([0], [1], [2], [3])
        raise error

    def main(rank):
        loader = DispatchLoader(failing(KeyError("shard 7")))
        batches = iter(loader)
        assert next(batches) == [rank]
        with pytest.raises(KeyError, match="shard 7") as caught:
            next(batches)
        assert rank == 0 or "in failing" in str(caught.value.__cause__)
        assert loader.state_dict()["batches"] == 3
        with pytest.raises(SamplerConfigError, match="failed in an earlier pass"):
            list(loader)
        with pytest.raises(RuntimeError if rank else UnpicklableError, match="odd"):
            list(DispatchLoader(failing(UnpicklableError("odd"))))
        with pytest.raises(TypeError, match="pickle"):
            list(DispatchLoader([[0], [1], [threading.Lock()]], drop_last=True))
        with pytest.raises(SamplerConfigError, match="loader=None must be an iterable"):
            DispatchLoader([[0]] if rank else None)

    run_ranks(3, main)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip_batches": -1}, "skip_batches=-1 is too small"),
        ({"drop_last": "maybe"}, "drop_last='maybe' must be true or false"),
        ({"split_batches": True, "replicate": True}, "replicate=True sends whole batches"),
        ({"slice_fn": "rows"}, "slice_fn='rows' must be a function"),
        ({"device": "gpu"}, "device='gpu' can't be used"),
        ({"group": "world"}, "group='world' must be a process group"),
    ],
)
def test_bad_arguments_are_refused_at_construction(options, message):
    with pytest.raises(SamplerConfigError, match=message):
        DispatchLoader([], **options)


def test_it_never_takes_itself_for_the_only_process_when_there_are_others(monkeypatch, tmp_path):
    def main(rank):
        early = DispatchLoader([[0], [1]])
        dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=2, rank=rank)
        with pytest.raises(SamplerConfigError, match="built before the process group"):
            list(early)

    run_ranks(2, main, process_group=False)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SamplerConfigError, match="no process group to dispatch over"):
        DispatchLoader([])
