"""torch.distributed.checkpoint and device meshes, on real processes."""

import itertools
import json
import os
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import megasamplers as ms
from megasamplers.integrations.checkpoint import LoaderState
from megasamplers.ranks import data_parallel_group
from tests.support.megatron_jobs import command
from tests.support.peers import ROOT
from tests.support.processes import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

RANDOM = {"name": "random", "micro_batch_size": 2, "global_batch_size": 8}


class Job:
    """As in PyTorch's tutorials, one object collects the state."""

    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        state = self.loader.state_dict()
        return {"consumed_samples": int(state["consumed_samples"]), "data": {"train": state}}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["data"]["train"])
        assert self.loader.state_dict()["consumed_samples"] == state["consumed_samples"]


WRAPPERS = pytest.mark.parametrize("wrap", [LoaderState, lambda loader: loader, Job], ids=["wrapped", "bare", "nested"])


@pytest.fixture(scope="module", autouse=True)
def imported():
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch. Pay once, before the forks.


def steps_of(loader, count):
    return [torch.cat(list(step)).tolist() for step in itertools.islice(loader.global_batches(), count)]


def train(shape, steps, load=None, save=None):
    """Gives the weights, and each step's samples on this process."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)).double()
    rows = torch.randn(44, 4, dtype=torch.float64)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    loader = ms.build_dataloader(range(44), RANDOM, group=mesh["dp"])
    if load:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments, "loader": LoaderState(loader)}, checkpoint_id=load)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    seen = {}
    for step in loader.global_batches():
        for indices in step:
            ((model(rows[indices]) - rows[indices].flip(1)).square().mean() / len(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen[step.step] = torch.cat(list(step)).tolist()
        if save and step.step == 3:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": moments, "loader": LoaderState(loader)}, checkpoint_id=save)
        if step.step == steps:
            return torch.cat([each.full_tensor().detach().flatten() for each in model.parameters()]), seen


def test_fsdp2_with_tensor_parallelism_resumes_on_another_mesh(tmp_path):
    results = run_ranks(4, lambda _: (train((2, 2), 8, save=tmp_path), train((4, 1), 8, load=tmp_path)))
    unbroken, resumed = ([seen for _, seen in each] for each in zip(*results, strict=True))
    assert unbroken[0] == unbroken[1] != unbroken[2] == unbroken[3]
    assert list(resumed[0]) == [4, 5, 6, 7, 8]
    for step in resumed[0]:
        assert sorted(i for each in resumed for i in each[step]) == sorted(unbroken[0][step] + unbroken[2][step])
    torch.testing.assert_close(results[0][1][0], results[0][0][0], rtol=0, atol=1e-10)
    shown = json.loads(command(f"show {tmp_path} --step 5 --json")[1])["ranks"]
    assert [sum(rank["micro_batches"], []) for rank in shown] == [unbroken[0][5], unbroken[2][5]]  # noqa: RUF017


def test_the_commands_choose_among_saved_loaders_and_say_when_there_is_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaders = {name: ms.build_dataloader(range(44), RANDOM, consumed_samples=n) for name, n in (("a", 8), ("b", 16))}
    dcp.save({name: LoaderState(loader) for name, loader in loaders.items()}, checkpoint_id="two")
    assert "--key: a, b" in command("plan two")[1]
    torch.save({"b": LoaderState(loaders["b"]).state_dict(), "image": {"bytes": b"PK, but no archive"}}, "one.pt")
    for name in ("two/metadata.json", "two/meta.pt"):  # The user's own, named like Megatron's and Lightning's.
        torch.save({"step": 1}, name)
    for line in (
        "two --key b",
        "one.pt",
        "name=random total_samples=44 micro_batch_size=4 --state two --key b",
    ):
        assert json.loads(command(f"plan {line} --json")[1])["consumed_samples"] == 16
    dcp.save({"loader": loaders["a"]}, checkpoint_id="bare")
    os.truncate("two/__0_0.distcp", 100)
    shutil.copytree("bare", "unfinished", ignore=shutil.ignore_patterns(".metadata"))
    for given, message in {
        "bare": "holds no LoaderState",
        "bare/.metadata": "Give its folder",
        "two": "damaged",
        "one.pt --key c": "It has: b.",
        "unfinished": "never finished",
        ".": "one step's checkpoint",
    }.items():
        code, output = command(f"plan {given}")
        assert code == 2 and message in output


@WRAPPERS
@pytest.mark.parametrize("edit", [{"data_parallel_size": 4}, {"skip_steps": [5]}, {"global_batch_size": 16}], ids=str)
def test_a_load_is_load_state_dict_whatever_the_state_has_gained(tmp_path, wrap, edit):
    config = RANDOM | {"data_parallel_rank": 0, "data_parallel_size": 2}
    saved = ms.build_dataloader(range(100), config)
    for restart in ("first", "second"):  # By the second, the edit is in the saved state's past.
        steps_of(saved, 3)
        dcp.save({"loader": wrap(saved)}, checkpoint_id=tmp_path / restart)
        expected, loaded = (ms.build_dataloader(range(100), config | edit) for _ in range(2))
        expected.load_state_dict(saved.state_dict())
        dcp.load({"loader": wrap(loaded)}, checkpoint_id=tmp_path / restart)
        assert loaded.state_dict() == expected.state_dict()
        assert steps_of(loaded, 15) == steps_of(expected, 15)
        saved = loaded


@WRAPPERS
def test_a_corpus_with_an_added_source_goes_on(tmp_path, wrap):
    def loader(*names):
        return ms.build_dataloader(
            ms.Corpus({name: range(n * 100, n * 100 + 50) for name, n in names}), RANDOM, name="corpus"
        )

    saved, (expected, loaded) = loader(("web", 0)), (loader(("math", 1), ("web", 0)) for _ in range(2))
    seen = steps_of(saved, 3)
    dcp.save({"loader": wrap(saved)}, checkpoint_id=tmp_path)
    dcp.load({"loader": wrap(loaded)}, checkpoint_id=tmp_path)
    expected.load_state_dict(saved.state_dict())
    assert loaded.state_dict() == expected.state_dict()
    rows = [row for step in seen + steps_of(loaded, 4) for row in step]
    assert len(set(rows)) == 56 and max(rows) >= 100


def test_another_order_is_refused_unless_the_position_alone_is_asked_for(tmp_path):
    saved, other = (ms.build_dataloader(range(100), RANDOM, seed=seed) for seed in (0, 1))
    steps_of(saved, 2)
    dcp.async_save({"loader": LoaderState(saved)}, checkpoint_id=tmp_path).result()
    with pytest.raises(ms.StateMismatchError, match="seed"):
        dcp.load({"loader": LoaderState(other)}, checkpoint_id=tmp_path)
    with pytest.raises(ms.StateMismatchError, match="not the state of a LoaderState"):
        LoaderState(other).load_state_dict(saved.state_dict())
    assert other.consumed_samples == 0
    dcp.load({"loader": LoaderState(other, strict=False)}, checkpoint_id=tmp_path)
    assert other.consumed_samples == 16


def test_a_dispatched_loader_is_saved_too(tmp_path):
    saved, loaded = (ms.DispatchLoader(ms.build_dataloader(range(16), RANDOM | {"global_batch_size": 2})) for _ in "ab")
    next(batches := iter(saved))
    dcp.save({"loader": LoaderState(saved)}, checkpoint_id=tmp_path)
    dcp.load({"loader": LoaderState(loaded)}, checkpoint_id=tmp_path)
    assert [batch.tolist() for batch in loaded] == [batch.tolist() for batch in batches]


def test_ranks_are_the_places_along_a_meshs_data_parallel_dimensions():
    def main(rank):
        def mesh(*names):
            return init_device_mesh("cpu", (2, 2), mesh_dim_names=names or None)

        def ranks_in(group):
            sampler = ms.build_sampler(RANDOM, 100, group=group)
            ms.check_ranks_agree(sampler, group)
            peers = data_parallel_group(group)
            assert (peers.rank(), peers.size()) == (sampler.data_parallel_rank, sampler.data_parallel_size)
            return peers.rank(), peers.size()

        usual = mesh("dp", "tp")
        assert ranks_in(usual["dp"]) == ranks_in(usual) == ranks_in(mesh("mine", "tp")["mine"]) == (rank // 2, 2)
        assert ranks_in(mesh("pp", "dp_shard")) == (rank % 2, 2)
        assert ranks_in(mesh("dp_replicate", "dp_shard")) == (rank, 4)
        for unclear in (mesh(), mesh("dp", "ep"), usual["tp"]):
            with pytest.raises(ms.SamplerConfigError, match="which of them are data-parallel"):
                ranks_in(unclear)
        half = DeviceMesh("cpu", [0, 1])
        if rank >= 2:
            with pytest.raises(ms.SamplerConfigError, match="not in group"):
                ranks_in(half)

        for group in (usual, usual["dp"], usual.get_group("dp")):
            with pytest.raises(ms.SamplerConfigError, match="data_parallel_size=4, but the group has 2"):
                ms.check_ranks_agree(ms.build_sampler(RANDOM, 100), group)
        sampler = ms.build_sampler(RANDOM, 100, group=usual)
        with pytest.raises(ms.SamplerConfigError, match="data_parallel_size=2, but the group has 4"):
            ms.check_ranks_agree(sampler, mesh("dp_replicate", "dp_shard"))
        ms.check_ranks_agree(sampler, dist.group.WORLD)  # The world may have tensor-parallel peers in it.

    run_ranks(4, main)


def test_a_released_checkpoint_goes_on_with_the_samples_that_the_release_gave():
    released = ROOT / "tests/fixtures/released-0.2/loader-state"
    run = json.loads((released / "run.json").read_text())
    loader = ms.build_dataloader(range(run["total_samples"]), run["config"])
    dcp.load({"loader": LoaderState(loader)}, checkpoint_id=released / "checkpoint")
    assert [torch.cat(list(step)).tolist() for step in loader.global_batches(steps=9)] == run["steps_after"]
