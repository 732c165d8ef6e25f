"""Against Megatron's real datasets, over data in which no token occurs twice."""

import contextlib
import json
import random
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.documents.indexed import IndexedStore
from megasamplers.megatron_data.arguments import blend_from
from megasamplers.megatron_data.cache import Cache
from megasamplers.megatron_data.spare import WithSpareRows
from megasamplers.megatron_data.tables import describe, parts_of
from megasamplers.rows.equal import OPTIONS
from megasamplers.rows.megatron import MegatronRows
from megasamplers.sampling.sampler import cursor_of
from tests.support.megatron_data import SOURCES, VOCABULARY, write_documents, write_sources
from tests.support.processes import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::megatron")


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    import megatron.core.datasets.blended_megatron_dataset_builder
    import megatron.core.tokenizers.text.models  # noqa: F401  Once, and not in each fork.

    monkeypatch.chdir(tmp_path)
    write_sources(tmp_path)


def build(data_path="3 web 1 code", samples=96, seed=1, seq_length=8, split="8,1,1", **options):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list
    from megatron.core.tokenizers import MegatronTokenizer

    tokenizer = MegatronTokenizer.from_pretrained(metadata_path={"library": "null"}, vocab_size=VOCABULARY)
    options |= dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
    blend = get_blend_from_list(data_path.split())
    config = GPTDatasetConfig(seed, seq_length, blend, split=split, tokenizer=tokenizer, **options)
    config.split_matrix[1:] = None, None
    return BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]


def loader_of(dataset, name="sequential", **settings):
    return ms.build_dataloader(dataset, {"name": name, "micro_batch_size": 1, **settings})


def state_of(dataset, count, **settings):
    return json.loads(json.dumps(loader_of(dataset, consumed_samples=count, **settings).state_dict()))


def tokens(dataset, indices):
    return [token for index in indices for token in dataset[index]["tokens"].tolist()]


def on_one_rank(function):
    """Megatron's blend needs a process group."""
    return run_ranks(1, lambda _: function())[0]


def test_the_tables_worked_out_from_the_arguments_give_megatrons_rows():
    def main():
        from megatron.core.datasets.indexed_dataset import IndexedDataset

        kinds = set()
        for data_path in ("web", "1 web", "web code", "0.3 web 0.1 code 0.7 math"):
            for samples in (1, 90, 170, 330, 700):
                dataset = build(data_path, samples, seq_length=7)
                arguments = {"data_path": data_path.split(), "split": "8,1,1", "seed": 1, "seq_length": 7}
                blend = blend_from(arguments, samples, IndexedDataset)
                assert blend == describe(dataset)
                for source, part in zip(blend.sources, parts_of(dataset), strict=True):
                    file, options = IndexedStore(source.path).file, dict.fromkeys(OPTIONS, False)
                    options |= {"seed": 0, "eod_token": None, "pad_token": None}
                    for tables in (None, Cache([]).find_or_build(source, source.path, lambda: 1 / 0)):
                        rows = MegatronRows(file, source, tables, **options)
                        for row in range(0, len(part), 3):
                            found = rows.row_from([(7 * row, 7 * row + 7)], 0)
                            assert all(found[key].equal(part[row][key]) for key in ("tokens", "labels"))
                    kinds.add((min(source.epochs, 3), source.last_epoch_apart))
                if len(blend.sources) > 1:
                    in_python = blend.draws_after(np.zeros(len(blend.sources)), len(dataset))
                    assert in_python.tolist() == blend.draws(len(dataset)).tolist() == dataset.dataset_index.tolist()
        return kinds

    assert on_one_rank(main) == {(1, False), (2, False), (2, True), (3, False), (3, True)}


@pytest.mark.parametrize("name", ["sequential", "shuffled"])
def test_an_edit_is_refused_exactly_if_tokens_would_repeat(name):
    """Runs begin within one epoch of each source, where any repeated token is the edit's doing."""

    def edited(chance, old):
        words = old["data_path"].split()
        nudged = [f"{float(words[0]) * chance.choice([1.0001, 1.01, 1.05, 0.9, 3])}", *words[1:]]
        return old | chance.choice(
            [
                {"data_path": " ".join(nudged)},
                {"data_path": " ".join(nudged)},
                {"data_path": " ".join(words[2:] + words[:2])},
                {"data_path": " ".join(words[2:])},
                {"samples": chance.choice([70, 100, 130, 400])},
                {"samples": chance.choice([70, 100, 130, 400])},
                {"data_path": " ".join(word + "0" * word.isdigit() for word in words)},
                {"seed": 2},
                {"seq_length": 7},
                {"split": "9,1,0"},
            ]
        )

    def main():
        chance, outcomes = random.Random(0), Counter()
        for _ in range(80):
            old = {"data_path": chance.choice(["1 web 1 code", "3 web 1 code", "5 web 3 code 1 math"]), "samples": 90}
            new, count = edited(chance, old), chance.randrange(20, 50)
            before, after = build(**old), build(**new)
            given = tokens(before, loader_of(before, name).batch_sampler.order.take(range(count)))
            coming = tokens(after, loader_of(after, name).batch_sampler.order.take(range(count, len(after))))
            loader = loader_of(after, name)
            cursor_of(loader.batch_sampler).data.may_pass_over = True
            with contextlib.suppress(ms.StateMismatchError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                loader.load_state_dict(state_of(before, count, name=name))
            repeats = bool({*given} & {*coming})
            repeats |= name == "shuffled" and len(before) != len(after)  # Another shuffle, whatever luck it has.
            assert loader.consumed_samples == (0 if repeats else count), (old, new, count)
            outcomes[repeats, any(new.get(key) != old[key] for key in ("data_path", "samples"))] += 1
        return outcomes

    outcomes = on_one_rank(main)
    assert min(outcomes[True, True], outcomes[True, False], outcomes[False, True]) >= 3


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"seed": 2}, "seed of web was 1, and is now 2"),
        ({"seq_length": 4}, "sequence length of web was 8, and is now 4"),
        ({"split": "1,1,0"}, "split of web was documents 0 to"),
        ({"samples": 240}, "web anew: it was built for 1 epoch, and is now for 1 epoch and part of another"),
        ({"data_path": "1 web 3 code"}, r"was \[0.75 web, 0.25 code\], .* 12 rows of web would come again"),
        ({"data_path": "web"}, "No token repeats, but 12 rows will never be trained on"),
        ({"data_path": "3 web 1 math"}, "math is new"),
        ({"data_path": "3 web 1 code", "replaced": True}, "code holds other data"),
    ],
)
def test_a_refusal_says_what_changed_and_what_to_do(edit, message):
    def main():
        state = state_of(build(), 48)
        if edit.pop("replaced", False):
            write_documents("code", SOURCES["math"])
        loader = loader_of(build(**edit))
        with pytest.raises(ms.StateMismatchError, match=f"(?s){message}.*Restore the .* strict=[fF]alse"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, strict=False)
        return loader.consumed_samples

    assert on_one_rank(main) == 48


def test_harmless_edits_load():
    def main():
        state = state_of(build(), 48)
        for extension in ("bin", "idx"):
            shutil.copy(f"web.{extension}", f"moved.{extension}")
        loader_of(build("3 moved 1 code")).load_state_dict(state)
        build(path_to_cache="cache")
        loader_of(build(path_to_cache="cache", defer_npy_index_mmap=True)).load_state_dict(state)
        for samples in (400, 430):  # Both need two epochs and a part of the third.
            loader_of(build("web", samples)).load_state_dict(state_of(build("web", 380), 200))
        with pytest.raises(ms.StateMismatchError, match="built for 2 epochs and part of another, and is now for 3"):
            loader_of(build("web", 470)).load_state_dict(state_of(build("web", 380), 200))

    on_one_rank(main)


def test_spare_rows_go_on_as_a_longer_blend_would_until_all_are_used():
    def main():
        dataset, longer = build(), build(samples=160)
        blend = describe(dataset)
        extended = WithSpareRows(dataset, blend, blend.spare_rows, longer=True)
        found = tokens(extended, range(len(extended)))
        assert found[: 160 * 8] == tokens(longer, range(160))
        assert len({*found}) == len(found) == 8 * sum(map(len, dataset.datasets))

    on_one_rank(main)
