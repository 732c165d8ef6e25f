"""What NCCL needs of dispatch, as far as gloo can show it."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from megasamplers import DispatchLoader
from megasamplers.dispatch import scatter
from tests.support.processes import run_ranks


def test_each_batch_of_sends_meets_one_batch_of_receives(monkeypatch):
    batches, real = [], dist.batch_isend_irecv
    monkeypatch.setattr(dist, "batch_isend_irecv", lambda ops: batches.append([op.peer for op in ops]) or real(ops))
    monkeypatch.setattr(dist, "recv", None)

    def main(rank):
        data = [{"x": torch.tensor([n]), "y": torch.tensor([-n]), "empty": torch.ones(1, 0)} for n in range(3)]
        ((x, y),) = [(batch["x"].item(), batch["y"].item()) for batch in DispatchLoader(data)]
        assert (x, y) == (rank, -rank)
        return batches

    sent, *received = run_ranks(3, main)
    for rank, own in enumerate(received, 1):
        assert [peers.count(rank) for peers in sent] == [len(peers) for peers in own] == [1, 1, 1, 1, 2]


def test_the_waiting_ranks_hear_from_a_reader_that_replays(monkeypatch):
    monkeypatch.setattr(scatter, "_SIGN_OF_LIFE", 0.01)
    heard, real = multiprocessing.get_context("fork").Semaphore(0), scatter.Scatter._receive_part

    def receive(scatter, layouts):
        tensors = real(scatter, layouts)
        if [tensor.tolist() for tensor in tensors] == [[0]]:
            heard.release()
        return tensors

    def stream():
        assert all(heard.acquire(timeout=60) for _ in range(3))  # It is as slow as it takes.
        yield from ([n] for n in range(6))

    def main(_):
        loader = DispatchLoader(stream())
        loader.load_state_dict(loader.state_dict() | {"batches": 4})
        return list(loader)

    monkeypatch.setattr(scatter.Scatter, "_receive_part", receive)
    assert run_ranks(2, main) == [[[4]], [[5]]]


@pytest.mark.parametrize(("device", "expected"), [("cuda", ("cuda", True)), ("cpu", ("cpu", False))])
def test_cuda_is_the_current_device_and_copies_to_the_host_are_waited_for(monkeypatch, device, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: (str(device), non_blocking))
    assert list(DispatchLoader([torch.ones(1)], device=device, non_blocking=True)) == [expected]


def test_a_dimension_of_a_mesh_is_a_group():
    def main(_):
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        return [list(DispatchLoader([[0], [1]], group=group)) for group in (mesh["tp"], mesh)]

    assert run_ranks(2, main) == [[[[0]], [[0], [1]]], [[[1]], [[0], [1]]]]
