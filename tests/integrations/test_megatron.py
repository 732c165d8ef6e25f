import functools
import importlib
import itertools
import runpy
import sys

import pytest
import torch

import megasamplers as ms
from tests.support import peers
from tests.support.processes import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::megatron")


@pytest.fixture(scope="module")
def external_iterator():
    """Also imports Megatron, once, before any fork."""
    importlib.import_module("megatron.core")
    return importlib.import_module("megasamplers.integrations.megatron").external_iterator


def loader_of(name="shuffled", dataset=range(30), **settings):
    return ms.build_dataloader(dataset, {"name": name, "micro_batch_size": 2, "global_batch_size": 8, **settings})


def take(iterator, count):
    return [next(iterator).tolist() for _ in range(count)]


def test_tensor_pipeline_and_context_parallel_peers_get_identical_batches(external_iterator):
    from megatron.core import parallel_state

    kinds = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    layouts = [{kind: 2} for kind in kinds] + [dict.fromkeys(kinds[:2], 2), {}]

    def main(_):
        results = []
        for layout in layouts:
            early = loader_of("random")  # Built while torch.distributed alone would say 4 ranks.
            parallel_state.initialize_model_parallel(**layout)
            ms.check_ranks_agree(early)
            batches = [take(external_iterator(loader), 9) for loader in (early, loader_of("random"))]
            results.append((parallel_state.get_data_parallel_rank(), batches))
            parallel_state.destroy_model_parallel()
        return results

    for size, results in zip((2, 2, 2, 1, 4), zip(*run_ranks(4, main), strict=True), strict=True):
        assert sorted(rank for rank, _ in results) == sorted([*range(size)] * (4 // size))
        for rank, batches in results:
            expected = take(external_iterator(loader_of("random", data_parallel_rank=rank, data_parallel_size=size)), 9)
            assert batches == [expected, expected]


@pytest.mark.parametrize("name", ["sequential", "batch"])
def test_every_form_of_a_step_feeds_megatrons_schedule(external_iterator, name):
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.rerun_state_machine import RerunDataIterator
    from megatron.core.transformer import TransformerConfig

    def forward_step(iterator, model):
        batch = next(iterator)
        return model(batch.float()[:, None]), lambda output: (output.sum(), batch.tolist())

    def main(_):
        runpy.run_path(peers.ROOT / "scripts/recipes/megatron_on_cpu.py")["stand_in_for_cuda"]()
        parallel_state.initialize_model_parallel()
        model, collated = torch.nn.Linear(1, 1), []
        model.config = TransformerConfig(num_layers=1, hidden_size=1, num_attention_heads=1)
        model.model_type, model.set_input_tensor = None, lambda _: None
        run = functools.partial(
            get_forward_backward_func(), forward_step_func=forward_step, model=model, seq_length=1, micro_batch_size=2
        )

        def collate(samples):
            collated.append(len(samples))
            return torch.tensor(samples)

        steps = loader_of(name, collate_fn=collate).global_batches()
        forms = [next(steps), iter(next(steps)), next(steps).iterators(1)]
        external = RerunDataIterator(external_iterator(loader_of(name)))
        return [
            [run(data_iterator=form, num_microbatches=4) for form in all_] for all_ in (forms, [external] * 3)
        ], collated

    ((results, collated),) = run_ranks(1, main)
    assert results == [torch.arange(24).view(3, 4, 2).tolist()] * 2
    assert collated == ([8] * 3 if name == "batch" else [2] * 12)


def test_each_model_chunk_gets_the_whole_step():
    first, second = next(loader_of("batch").global_batches()).iterators(2)
    assert take(first, 3) + take(second, 4) + take(first, 1) == [[2 * i, 2 * i + 1] for i in (0, 1, 2, 0, 1, 2, 3, 3)]


@pytest.mark.parametrize(("name", "workers"), [("shuffled", 0), ("sequential", 0), ("random_batch", 0), ("random", 1)])
def test_the_external_iterator_cycles_and_resumes_from_its_last_whole_step(external_iterator, name, workers):
    expected = [batch.tolist() for step in itertools.islice(loader_of(name).global_batches(), 9) for batch in step]
    live, used = (external_iterator(loader_of(name, num_workers=count)) for count in (workers, 0))
    for position in range(30):
        state, start = live.save_state(), position - position % 4
        assert state["consumed_samples"] == 2 * start
        for resumed in (external_iterator(loader_of(name)), used):
            resumed.restore_state(state)
            assert resumed.save_state() == state
            assert take(resumed, 5) == expected[start : start + 5]
        assert take(live, 1) == [expected[position]]


def test_the_file_that_megatron_writes_resumes_another_layout(external_iterator, tmp_path):
    from megatron.core.rerun_state_machine import RerunDataIterator

    ranks = [external_iterator(loader_of("random", data_parallel_rank=rank, data_parallel_size=2)) for rank in range(2)]
    for iterator in ranks:
        take(iterator, 4)
    torch.save({"dataloader_state_dict": RerunDataIterator(ranks[1]).iterable.save_state()}, tmp_path / "state.pt")
    alone = external_iterator(loader_of("random"))
    alone.restore_state(torch.load(tmp_path / "state.pt", weights_only=True))
    for _ in range(5):
        step = [index for iterator in ranks for batch in take(iterator, 2) for index in batch]
        assert sorted(itertools.chain(*take(alone, 4))) == sorted(step)


def test_a_rerun_replays_a_step_without_moving_the_loader(external_iterator):
    from megatron.core import rerun_state_machine as rerun

    def main(_):
        rerun.initialize_rerun_state_machine(mode=rerun.RerunMode.VALIDATE_RESULTS)
        iterator = rerun.RerunDataIterator(external_iterator(loader_of("sequential")))
        first = take(iterator, 4)
        iterator.rewind()
        assert take(iterator, 4) == first
        iterator.advance()
        return iterator.iterable.save_state()["consumed_samples"], take(iterator, 1)

    assert run_ranks(1, main) == [(8, [[8, 9]])]


def test_a_refused_state_leaves_the_iterator_in_mid_step(external_iterator):
    iterator = external_iterator(loader_of("batch"))
    next(iterator)
    with pytest.raises(ms.StateMismatchError):
        iterator.restore_state(loader_of("shuffled").state_dict())
    assert take(iterator, 1) == [[2, 3]]


def test_two_iterators_cant_share_a_loader(external_iterator):
    loader = loader_of()
    first, second = external_iterator(loader), external_iterator(loader)
    next(first), next(second)
    with pytest.raises(ms.SamplerConfigError, match="one loader for each iterator"):
        next(first)
    with pytest.raises(ms.SamplerConfigError, match="must be a ResumableLoader"):
        external_iterator(torch.utils.data.DataLoader(range(4)))


def test_padding_carries_no_loss_on_megatrons_datasets(external_iterator, tmp_path):
    from megatron.core.datasets.blended_dataset import BlendedDataset
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
    from megatron.core.datasets.utils import Split
    from megatron.core.tokenizers import MegatronTokenizer

    def main(_):
        prefix = str(tmp_path / "corpus")
        builder = IndexedDatasetBuilder(f"{prefix}.bin")
        builder.add_document(torch.arange(1, 14), [13])
        builder.finalize(f"{prefix}.idx")
        tokenizer = MegatronTokenizer.from_pretrained(metadata_path={"library": "null"}, vocab_size=20)
        masks = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
        config = GPTDatasetConfig(0, 4, ([prefix], None), split="1,0,0", tokenizer=tokenizer, **masks)
        gpt = GPTDataset(IndexedDataset(prefix), prefix, torch.arange(1).int().numpy(), None, Split.train, config)
        for dataset in (gpt, BlendedDataset([gpt, gpt], [0.5, 0.5], 3, config)):
            assert len(dataset) == 3
            padded = {"global_batch_size": 4, "drop_last": False, "pad_samples_to_global_batch_size": True}
            for sampler in (
                ms.MegatronPretrainingSampler(3, 0, 1, 0, 1, **padded),
                ms.MegatronCorePretrainingSampler(3, 0, 1, 0, 1, **padded),
                ms.MegatronPretrainingBatchSampler(3, 0, 1, data_parallel_rank=0, data_parallel_size=1, **padded),
                ms.EvaluationSampler(3, micro_batch_size=1, global_batch_size=4),
            ):
                loader = ms.ResumableLoader(dataset, sampler)
                for step in (next(loader.global_batches()), list(itertools.islice(external_iterator(loader), 4))):
                    assert [batch["loss_mask"].sum().item() for batch in step] == [4, 4, 4, 0]
                    assert [batch["is_padding"].item() for batch in step] == [False, False, False, True]

    run_ranks(1, main)


def test_a_padded_batch_can_be_cut_for_context_parallelism(external_iterator):
    from megatron.core import parallel_state
    from megatron.core.utils import get_batch_on_this_cp_rank

    def main(_):
        parallel_state.initialize_model_parallel(context_parallel_size=2)
        rows = [{"tokens": torch.arange(4), "loss_mask": torch.ones(4)}]
        batch = get_batch_on_this_cp_rank(next(external_iterator(loader_of("evaluation", rows))))
        return [batch[key].tolist() for key in ("tokens", "loss_mask", "is_padding")]

    rest = [[1, 1], [0, 0]], [[False, False], [True, True]]
    assert run_ranks(2, main) == [[[[0, 3]] * 2, *rest], [[[1, 2]] * 2, *rest]]


def test_ranks_that_have_no_dataset_take_part_in_the_check(external_iterator):
    from megatron.core import parallel_state

    def main(rank):
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
        dataset = range(30) if rank % 2 else None
        ms.check_ranks_agree(external_iterator(loader_of(dataset=dataset)))
        ms.check_ranks_agree(None)
        with pytest.raises(ms.SamplerConfigError, match="seed: process 1 has 1, and process 3 has 3"):
            ms.check_ranks_agree(external_iterator(loader_of(dataset=dataset, seed=rank)))

    run_ranks(4, main)


def test_the_length_is_a_pass_in_micro_batches(external_iterator):
    assert [len(external_iterator(loader_of(name))) for name in ("evaluation", "batch")] == [16, 12]


def test_the_builders_loader_saves_and_restores_as_megatron_asks():
    from megasamplers.compat.megatron_lm import build_pretraining_data_loader

    saving, restoring = (
        build_pretraining_data_loader(range(30), 0, micro_batch_size=2, pin_memory=False) for _ in "ab"
    )
    iterator = iter(saving)
    take(iterator, 3)
    assert saving.save_state() == iterator.save_state()
    restoring.restore_state({"dataloader_state_dict": iterator.save_state()})
    assert take(iter(restoring), 1) == [[6, 7]]


def test_without_megatron_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.core", None)
    monkeypatch.delitem(sys.modules, "megasamplers.integrations.megatron", raising=False)
    with pytest.raises(ImportError, match=r"megasamplers\[megatron\]"):
        importlib.import_module("megasamplers.integrations.megatron")
