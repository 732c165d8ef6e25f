import copy
import json

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import megasamplers as ms
from megasamplers.compat import bridge, megatron_lm, nemo2

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

SIZE, EPOCHS = 14, 3


def named(name, **settings):
    ranks = {"data_parallel_rank": 1, "data_parallel_size": 2}
    sizes = {} if name == "token_budget" else {"micro_batch_size": 2}
    return lambda: ms.build_sampler({"name": name, **sizes, **ranks, **settings}, SIZE)


SAMPLERS = {
    "sequential": named("sequential"),
    "padded": named("sequential", global_batch_size=4, drop_last=False, pad_samples_to_global_batch_size=True),
    "short": named("sequential", micro_batch_size=4, drop_last=False),
    "random": named("random"),
    "vision": named("vision", data_sharding=False),
    "batch": named("batch", micro_batch_size=1, global_batch_size=4),
    "random_batch": named("random_batch", micro_batch_size=1, global_batch_size=4),
    "shuffled": named("shuffled"),
    "accumulating": named("shuffled", micro_batch_size=1, global_batch_size=4),
    "ramp-up": named("shuffled", micro_batch_size=1, global_batch_size="0:2 4:6"),
    "blend": named("blend", sizes=[9, 5], weights=[1, 2]),
    "token_budget": named("token_budget", lengths=[1, 2, 3, 4, 5, 6, 7] * 2, max_tokens=12),
    "evaluation": named("evaluation"),
    "megatron_lm": lambda: megatron_lm.MegatronPretrainingSampler(SIZE, 0, 2, 1, 2),
    "cyclic": lambda: megatron_lm.MegatronPretrainingRandomSampler(None, SIZE, 0, 2, 1, 2, True),
    "bridge": lambda: bridge.MegatronPretrainingBatchSampler(SIZE, 0, 1, 4, 1, 2, seed=3),
    "nemo2": lambda: nemo2.MegatronPretrainingSampler(SIZE, 0, 2, 1, 2),
}


def loader_of(name, **options):
    return StatefulDataLoader(range(SIZE), batch_sampler=SAMPLERS[name](), collate_fn=list, **options)


def unbroken(name):
    sampler = SAMPLERS[name]()
    return [[[index % SIZE for index in batch] for batch in sampler] for _ in range(EPOCHS + 2)]


def checkpoints(loader):
    """(epoch, batches taken, state): before each epoch's loop, which is after the last one's, and after each batch."""
    for epoch in range(EPOCHS):
        if epoch:
            yield epoch, 0, copy.deepcopy(loader.state_dict())
        for taken, _ in enumerate(loader, 1):
            yield epoch, taken, copy.deepcopy(loader.state_dict())


def check_resume(name, epoch, taken, state, **options):
    epochs, sampler = unbroken(name), SAMPLERS[name]()
    if taken and name in ("accumulating", "ramp-up"):  # A step that was left half done begins again.
        for _ in range(epoch):
            list(sampler)
        start = sampler.consumed_samples
        for _ in zip(range(taken), sampler, strict=False):
            pass
        taken = (sampler.state_dict()["consumed_samples"] - start) // 2
    if name == "evaluation" and taken < len(epochs[epoch]):
        taken = 0
    resumed = loader_of(name, **options)
    resumed.load_state_dict(state)
    assert [list(resumed), list(resumed)] == [epochs[epoch][taken:], epochs[epoch + 1]], (epoch, taken)


@pytest.mark.parametrize("name", SAMPLERS)
def test_every_sampler_resumes_after_every_batch_and_after_every_epochs_end(name):
    for checkpoint in checkpoints(loader_of(name)):
        check_resume(name, *checkpoint)


@pytest.mark.parametrize("persistent", [False, True], ids=["workers", "persistent workers"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_workers_that_read_ahead_lose_nothing(name, persistent):
    options = {"num_workers": 2 if name == "shuffled" else 1, "persistent_workers": persistent}
    last = len(unbroken(name)[1])
    for epoch, taken, state in list(checkpoints(loader_of(name, **options))):
        if (epoch, taken) in ((1, 1), (1, last), (2, 0)):
            check_resume(name, epoch, taken, state, **options)


@pytest.mark.parametrize("name", ["sequential", "random", "shuffled", "token_budget"])
def test_a_run_that_is_restarted_after_every_batch_equals_an_unbroken_one(name):
    expected, seen, state = [batch for epoch in unbroken(name) for batch in epoch], [], None
    for _ in expected:
        loader = loader_of(name)
        if state:
            loader.load_state_dict(state)
        seen.append(next(batch for _ in range(2) for batch in loader))
        state = json.loads(json.dumps(loader.state_dict()))
    assert seen == expected


@pytest.mark.parametrize("name", ["accumulating", "evaluation"])
def test_state_from_between_two_snapshots_repeats_and_loses_nothing(name):
    options = {"num_workers": 1, "snapshot_every_n_steps": 3}
    live, resumed = loader_of(name, **options), loader_of(name, **options)
    batches = iter(live)
    assert [next(batches) for _ in range(4)] == unbroken(name)[0][:4]
    resumed.load_state_dict(copy.deepcopy(live.state_dict()))
    alone = ms.build_sampler({"name": "shuffled", "micro_batch_size": 1, "global_batch_size": 4}, SIZE)
    if name == "accumulating":
        elsewhere = StatefulDataLoader(range(SIZE), batch_sampler=alone, **options)
        elsewhere.load_state_dict(live.state_dict())
        with pytest.raises(ms.StateMismatchError, match="between two snapshots"):
            iter(elsewhere)
    assert [list(resumed), list(resumed)] == [unbroken(name)[0][4:], unbroken(name)[1]]


def test_the_state_of_one_rank_of_two_resumes_a_single_rank():
    def loader(rank, size):
        sampler = ms.MegatronPretrainingRandomSampler(16, 0, 2, rank, size)
        return StatefulDataLoader(range(16), batch_sampler=sampler, collate_fn=list)

    ranks, alone = [loader(0, 2), loader(1, 2)], loader(0, 1)
    seen = [index for rank in ranks for index in next(iter(rank))]
    alone.load_state_dict(ranks[0].state_dict())
    assert sorted(seen + [index for batch in alone for index in batch]) == list(range(16))
