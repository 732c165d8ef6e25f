import collections
import importlib
import itertools
import json
import multiprocessing
import sys
import types

import numpy as np
import pytest
import torch
from infinibatch import iterators

import megasamplers as ms
from megasamplers.compat import fairseq
from megasamplers.compat.fairseq import BaseBatchGen, LoaderBatchGen
from tests.support import peers
from tests.support.processes import run_ranks


def take(iterator, count):
    return [next(iterator) for _ in range(count)]


def loader_of(name="shuffled", rank=0, size=1, dataset=range(14), **settings):
    sizes = {"micro_batch_size": 2, "global_batch_size": 8} | settings
    if name == "token_budget":
        sizes = {"lengths": [1, 2, 3, 4, 5, 6, 7] * 2, "max_tokens": 12}
    ranks = {"data_parallel_rank": rank, "data_parallel_size": size}
    return ms.build_dataloader(dataset, {"name": name, **sizes, **ranks}, collate_fn=list)


def dispatched():
    return ms.DispatchLoader(loader_of(global_batch_size=None))


LOADERS = {
    "shuffled": loader_of,
    "ramp-up": lambda: loader_of("random", global_batch_size="0:4 10:6"),
    "sequential": lambda: loader_of("sequential"),
    "batch": lambda: loader_of("batch"),
    "token_budget": lambda: loader_of("token_budget"),
    "dispatch": dispatched,
    "dispatch of a list": lambda: ms.DispatchLoader([[0], [1], [2]]),
    "dispatch in steps": lambda: ms.DispatchLoader(loader_of()),
}


def torchscale_mlm_loader(base):
    """torchscale's released MLMLoader, with `base` as the module that it imports BaseBatchGen from."""
    folder = "torchscale/examples/fairseq/tasks/data"
    package = types.ModuleType("torchscale_data")
    package.__path__ = [str(peers.PEERS / folder)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, package.__name__, package)
        if base:
            patch.setitem(sys.modules, "torchscale_data.basic_loader", base)
        try:
            return importlib.import_module("torchscale_data.mlm_loader").MLMLoader
        finally:
            for name in ("mlm_loader", "basic_loader", "utils"):
                sys.modules.pop(f"torchscale_data.{name}", None)


def test_torchscales_own_subclass_gives_the_same_batches_and_loads_its_old_checkpoints(tmp_path):
    (tmp_path / "text").write_text("\n".join(" ".join(map(str, range(n, n + 6))) for n in range(10, 40)))
    symbols = {"<mask>": 3, **{f"<mask_{i}>": 4 + i for i in range(5)}}
    dictionary = types.SimpleNamespace(bos=lambda: 0, pad=lambda: 1, eos_index=2, index=int, indices=symbols)
    sources = [{"source": ["text"], "source_lang": "en", "count": 1}]
    dataset = types.SimpleNamespace(data=sources, data_dir=tmp_path, shuffle=True)
    args = types.SimpleNamespace(
        tokens_per_sample=16, sample_break_mode="none", batch_read_ahead=4, mask_prob=0.2, span_length=2
    )
    args.pad_to_max_length = False

    def main(_):
        ours, theirs = (
            torchscale_mlm_loader(base)(args, dataset, dictionary, tokenizer, max_sentences=2)
            for base in (fairseq, None)
        )
        try:
            assert isinstance(ours, BaseBatchGen) and not isinstance(theirs, BaseBatchGen)
            torch.testing.assert_close(take(ours.next_epoch_itr(), 5), take(theirs.next_epoch_itr(), 5))
            states, expected = (ours.state_dict(), theirs.state_dict()), take(theirs, 3)
            assert states[0] == {"epoch": 1, **states[1]}
            for state in states:
                ours.load_state_dict(state)
                torch.testing.assert_close(take(iter(ours), 3), expected)
            for name in ("first_batch", "epoch", "next_epoch_idx", "sharded_checkpoint", "should_close_after_finished"):
                assert getattr(ours, name) == getattr(theirs, name)
            assert (len(ours), ours.end_of_epoch()) == (len(theirs), theirs.end_of_epoch())
        finally:
            ours.close()
            theirs.close()

    tokenizer = types.SimpleNamespace(EncodeAsPieces=str.split)
    run_ranks(1, main, process_group=False)


@pytest.mark.parametrize(
    "use", [iter, next, BaseBatchGen.getstate, BaseBatchGen.close, BaseBatchGen._build_iter, lambda g: g.setstate(None)]
)
def test_a_generator_that_is_not_built_says_so(use):
    with pytest.raises(NotImplementedError, match="_build_iter"):
        use(BaseBatchGen())


def test_nested_arrays_become_tensors_and_all_else_is_kept():
    pair, array = collections.namedtuple("Pair", "first second"), np.arange(2)
    ordered = collections.OrderedDict(x=array)
    ordered.note = "kept"
    moved = BaseBatchGen()._move_to_tensor({"a": [array, (array, "text")], "b": ordered, "c": pair(array, 3)})
    for tensor in (moved["a"][0], moved["a"][1][0], moved["b"]["x"], moved["c"].first):
        assert torch.equal(tensor, torch.arange(2))
    assert (moved["a"][1][1], moved["b"].note, moved["c"].second) == ("text", "kept", 3)
    assert ordered["x"] is array
    assert BaseBatchGen()._move_to_tensor([]) == {}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_loaders_generator_is_endless_and_resumes_after_every_batch(make):
    loader, generator, used = make(), LoaderBatchGen(make()), LoaderBatchGen(make())
    expected = [batch for _ in range(24) for batch in loader][:24]
    for position in range(20):
        state, fresh = json.loads(json.dumps(generator.state_dict())), LoaderBatchGen(make())
        assert state["epoch"] == 1
        for resumed in (fresh, used):
            resumed.load_state_dict(state)
            assert resumed.state_dict() == state
            assert take(resumed, 4) == expected[position : position + 4]
        assert next(generator) == expected[position]


def test_none_goes_back_to_where_it_was_built_and_close_keeps_the_place():
    generator = LoaderBatchGen(loader_of(consumed_samples=8))
    expected = take(generator, 6)
    generator.setstate(None)
    first = take(generator, 3)
    generator.close()
    assert first + take(generator, 3) == expected


def test_moving_the_loader_itself_moves_the_generator():
    generator = LoaderBatchGen(loader_of())
    expected = take(generator, 5)
    generator.loader.consumed_samples = 0
    assert generator.getstate()["beyond_step"] == 0
    assert take(generator, 5) == expected


def test_a_dispatching_generator_has_one_state_on_real_ranks_and_resumes_in_mid_step_on_fewer():
    def main(rank):
        generator = LoaderBatchGen(ms.DispatchLoader(None if rank else loader_of()))
        return take(generator, 3), generator.state_dict()

    (first, state), (second, other_state) = run_ranks(2, main)
    alone = LoaderBatchGen(ms.DispatchLoader(loader_of()))
    expected = take(alone, 10)
    assert (first, second, state) == (expected[0:6:2], expected[1:6:2], other_state)
    alone.load_state_dict(state)
    assert take(alone, 4) == expected[6:]


def test_a_batch_that_failed_is_tried_again_and_none_is_repeated():
    class Flaky(list):
        failures = 1

        def __getitem__(self, index):
            if index == 4 and self.failures:
                self.failures = 0
                raise OSError
            return index

    generator = LoaderBatchGen(loader_of("sequential", dataset=Flaky(range(14))))
    assert take(generator, 2) == [[0, 1], [2, 3]]
    with pytest.raises(OSError):
        next(generator)
    assert take(generator, 2) == [[4, 5], [6, 7]]


def test_an_evaluation_ends_resumes_and_starts_again_for_each_validation():
    generator = LoaderBatchGen(loader_of("evaluation", dataset=range(6), global_batch_size=None))
    next(generator)
    middle = generator.getstate()
    assert list(generator) == [[2, 3], [4, 5]]
    end = generator.getstate()
    for state, rest in ((middle, [[2, 3], [4, 5]]), (end, [])):
        generator.setstate(state)
        assert list(generator) == rest
    assert len(generator) == len(list(generator.next_epoch_itr(shuffle=False))) == 3


def test_state_is_equal_on_all_ranks_and_goes_on_in_mid_step_on_another_layout():
    ranks, alone = [LoaderBatchGen(loader_of(rank=rank, size=2)) for rank in range(2)], LoaderBatchGen(loader_of())
    expected = take(alone, 9)
    for generator in ranks:
        take(generator, 3)
    assert ranks[0].state_dict() == ranks[1].state_dict()
    assert not ranks[0].sharded_checkpoint
    alone.load_state_dict(ranks[1].state_dict())
    assert take(alone, 3) == expected[6:]


def test_a_state_that_cant_be_followed_is_refused_and_changes_nothing():
    saved, generator = LoaderBatchGen(loader_of()), LoaderBatchGen(loader_of(size=2))
    take(saved, 5)
    next(generator)
    for state, message in (
        (saved.getstate(), "inside a step"),
        (LoaderBatchGen(loader_of(seed=1)).getstate(), "seed"),
        (saved.loader.state_dict(), "not a LoaderBatchGen's state"),
    ):
        with pytest.raises(ms.StateMismatchError, match=message):
            generator.setstate(state)
    assert take(generator, 3) == take(LoaderBatchGen(loader_of(size=2)), 4)[1:]


def test_only_this_packages_loaders_are_taken():
    with pytest.raises(ms.SamplerConfigError, match="must be a ResumableLoader or a DispatchLoader"):
        LoaderBatchGen([[0]])


class Counting(BaseBatchGen):
    def __init__(self):
        super().__init__()
        self._build_iter()

    def _build_iter(self):
        source = iterators.InfinitePermutationSourceIterator(list(range(9)), seed=1)
        self._iter = iterators.FixedBatchIterator(source, 2)


STAGES = {
    "map": lambda source: iterators.MapIterator(source, sum),
    "shuffle": lambda source: iterators.BufferedShuffleIterator(iterators.SelectManyIterator(source), 5),
    "prefetch": lambda source: iterators.PrefetchIterator(source, 3),
    "prefetch in the main process": lambda source: iterators.PrefetchIterator(source, 3, buffer_in_main_process=True),
}


@pytest.mark.parametrize("source", [Counting, lambda: LoaderBatchGen(loader_of())], ids=["subclass", "loader"])
@pytest.mark.parametrize("stage", STAGES)
def test_infinibatch_stages_checkpoint_through_a_generator(source, stage):
    def main(_):
        pipeline = STAGES[stage](source())
        try:
            head, state, tail = take(pipeline, 7), pipeline.getstate(), take(pipeline, 6)
            pipeline.setstate(state)
            assert take(pipeline, 6) == tail
            pipeline.setstate(None)
            assert take(pipeline, 13) == head + tail
            return head + tail
        finally:
            pipeline.close()
            for child in multiprocessing.active_children():  # infinibatch's close() may leave its process running.
                child.kill()

    (items,) = run_ranks(1, main, process_group=False)
    if stage.startswith("prefetch"):
        assert items == list(itertools.islice(source(), 13))
