import sys
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import megasamplers as ms
from tests.support.processes import run_ranks


def build(total=16, seed=0, **options):
    return ms.PretrainingSampler(ms.ShuffledOrder(total, seed), micro_batch_size=2, **options)


def join(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)


def error_of(function, *arguments):
    try:
        function(*arguments)
    except ms.SamplerConfigError as error:
        return str(error)


def test_a_lone_process_is_rank_0_of_1():
    assert (build().data_parallel_rank, build().data_parallel_size) == (0, 1)
    assert ms.check_ranks_agree(build()) is None


def test_ranks_come_from_the_group_or_else_the_world():
    def main(rank):
        pair = [dist.new_group([0, 2]), dist.new_group([1])][rank % 2]
        return [(one.data_parallel_rank, one.data_parallel_size) for one in (build(), build(group=pair))]

    assert run_ranks(3, main) == [[(0, 3), (0, 2)], [(1, 3), (0, 1)], [(2, 3), (1, 2)]]


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"])
def test_under_a_launcher_with_no_group_it_waits_and_never_guesses(variable, monkeypatch):
    monkeypatch.setenv(variable, "4")
    sampler = build(consumed_samples=8)
    for use in (len, list, ms.check_ranks_agree, lambda one: one.state_dict(), lambda one: one.data_parallel_rank):
        with pytest.raises(ms.SamplerConfigError, match=f"{variable}=4"):
            use(sampler)
    assert len(build(data_parallel_rank=0, data_parallel_size=1)) == 8


@pytest.mark.parametrize("announced", [True, False])
def test_a_sampler_built_before_the_group_gets_the_groups_order(announced, tmp_path, monkeypatch):
    if announced:
        monkeypatch.setenv("WORLD_SIZE", "2")

    def main(rank):
        loader = ms.build_dataloader(range(16), {"name": "random", "micro_batch_size": 2, "consumed_samples": 4})
        join(rank, tmp_path)
        batches = [batch.tolist() for batch in loader]
        dist.barrier()
        dist.destroy_process_group()
        return batches, loader.state_dict()["consumed_samples"]

    expected = [(list(ms.MegatronPretrainingRandomSampler(16, 4, 2, rank, 2)), 16) for rank in range(2)]
    assert run_ranks(2, main, process_group=False) == expected


def test_a_group_that_appears_after_data_was_read_is_an_error(tmp_path):
    def main(rank):
        sampler = build()
        next(iter(sampler))
        join(rank, tmp_path)
        return error_of(list, sampler)

    assert all("as rank 0 of 1" in message for message in run_ranks(2, main, process_group=False))


def test_half_given_ranks_must_match_what_is_found():
    with pytest.raises(ms.SamplerConfigError, match="data_parallel_size=4, but this process alone"):
        build(data_parallel_size=4)


def test_megatron_without_a_process_group_is_not_asked(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", SimpleNamespace())
    assert build().data_parallel_size == 1


def test_check_ranks_agree_gives_every_rank_the_same_error():
    def main(rank):
        samplers = [
            build(),
            ms.ResumableLoader(range(16), build()),
            build(total=16 + rank),
            build(seed=rank),
            build(consumed_samples=4 * rank),
            ms.MegatronPretrainingRandomSampler(17 + rank, 0, 2, None, None),
            build(data_parallel_rank=0, data_parallel_size=2),
            SimpleNamespace() if rank else build(),
        ]
        return [error_of(ms.check_ranks_agree, sampler) for sampler in samplers]

    first, second = run_ranks(2, main)
    assert first == second
    assert first[:2] == [None, None]
    expected = ["total_samples: process 0 has 16, and process 1 has 17", "seed", "consumed_samples", "total_samples"]
    for message, part in zip(first[2:], [*expected, "data_parallel_rank=1", "Process 1"], strict=True):
        assert part in message
