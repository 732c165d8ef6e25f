"""The reader, on files from megatron-core's builder and on damaged ones."""

import gc
import os
import pickle
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

import megasamplers as ms
from tests.support.corpora import documents, write_pair
from tests.support.processes import run_ranks
from tests.support.samplers import take


def build(prefix, docs, dtype=np.int32, multimodal=False):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
    for doc in docs:
        builder.add_item(torch.tensor(doc))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("multimodal", [False, True])
def test_every_dtype_gives_the_same_documents_rows_and_fingerprint(tmp_path, dtype, multimodal):
    docs = [doc % 128 for doc in documents(40, shortest=0)]
    ours = ms.IndexedDocuments(build(tmp_path / "a", docs, getattr(np, dtype), multimodal))
    assert [doc.tolist() for doc in ours] == [doc.tolist() for doc in docs]
    assert (ours[-1].dtype, ours.lengths.tolist()) == (dtype, [len(doc) for doc in docs])
    on_disk, in_memory = ms.ChunkedDataset(ours, 7), ms.ChunkedDataset(docs, 7)
    assert [row["tokens"].tolist() for row in on_disk] == [row["tokens"].tolist() for row in in_memory]
    assert on_disk.fingerprint == in_memory.fingerprint


def test_the_tests_own_writer_makes_the_builders_files(tmp_path):
    one, other = build(tmp_path / "a", documents(9)), write_pair(tmp_path / "b", documents(9))
    assert all(Path(one + end).read_bytes() == Path(other + end).read_bytes() for end in (".idx", ".bin"))


def test_it_pickles_as_its_path_and_takes_either_files_name(tmp_path):
    prefix = write_pair(tmp_path / "my data", documents(5000))
    for path in (prefix + ".bin", Path(prefix + ".idx")):
        ours = ms.IndexedDocuments(path)
        assert (ours[3].tolist(), len(pickle.dumps(ours)) < 300) == (pickle.loads(pickle.dumps(ours))[3].tolist(), True)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_the_same_rows(tmp_path, context):
    config = {
        "name": "corpus",
        "data_path": write_pair(tmp_path / "a", documents(50)),
        "seq_length": 8,
        "micro_batch_size": 2,
    }
    alone = ms.build_dataloader(None, config)
    expected = [batch["tokens"].tolist() for batch in alone]
    alone.dataset[0]  # The files are open when the workers start.
    loader = ms.build_dataloader(alone.dataset, config, data_path=None, num_workers=1, multiprocessing_context=context)
    assert [batch["tokens"].tolist() for batch in loader] == expected


def edited(path, place, value):
    data = bytearray(Path(path).read_bytes())
    data[place] = value
    Path(path).write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda a: os.remove(a + ".bin"), "a.bin"),
        (lambda a: os.remove(a + ".idx"), "a.idx"),
        (lambda a: os.truncate(a + ".bin", 100), "a.bin"),
        (lambda a: os.truncate(a + ".idx", 100), "a.idx"),
        (lambda a: os.truncate(a + ".idx", 0), "a.idx"),
        (lambda a: edited(a + ".idx", 0, 0), "a.idx"),
        (lambda a: edited(a + ".idx", 9, 2), "a.idx"),
        (lambda a: edited(a + ".idx", 17, 9), "a.idx"),
    ],
)
def test_a_missing_or_cut_file_is_named_at_construction(tmp_path, damage, named):
    damage(prefix := write_pair(tmp_path / "a", documents(30)))
    for read in (ms.IndexedDocuments, lambda path: ms.Corpus.from_data_path(f"1 {path}", 4)):
        with pytest.raises(ms.SamplerConfigError, match=named):
            read(prefix)


def test_an_index_beside_the_wider_tokens_of_another_pair_is_refused(tmp_path):
    narrow, wide = (build(tmp_path / dtype.__name__, [[100, 101]], dtype) for dtype in (np.uint16, np.int32))
    os.replace(wide + ".bin", narrow + ".bin")
    with pytest.raises(ms.SamplerConfigError, match=r"(?s)uint16.bin has 8 bytes.* describes 4.*make the pair again"):
        ms.IndexedDocuments(narrow)


def test_a_fuzzed_index_gives_the_right_tokens_or_an_error_that_names_it(tmp_path):
    def read(prefix):
        docs = ms.IndexedDocuments(prefix)
        rows = ms.ChunkedDataset(docs, 5), ms.PackedDataset(docs, 16, oversized="split")
        return [one.fingerprint and [row["tokens"].tolist() for row in one] for one in rows], [*map(list, docs)]

    docs, random, refused = documents(12), np.random.default_rng(0), 0
    expected = read(write_pair(tmp_path / "good", docs))
    for attempt in range(600):
        prefix = write_pair(tmp_path / f"fuzzed{attempt}", docs)
        for _ in range(random.integers(1, 3)):
            edited(
                prefix + ".idx", random.integers(34 + 12 * 12), random.choice([0, 1, 128, 255, random.integers(256)])
            )
        try:
            found = read(prefix)
        except ms.SamplerConfigError as error:
            refused += 1
            assert prefix in str(error)
        else:  # Another dtype of the same width is another reading of the same bytes, which no reader can tell.
            assert found == expected or Path(prefix + ".idx").read_bytes()[17] == 7
    assert refused > 300


def test_a_file_that_is_written_anew_is_not_served_from_the_old_descriptor(tmp_path):
    for token in (1, 2):
        write_pair(tmp_path / "new", [np.array([token])])
        for end in (".bin", ".idx"):
            os.replace(tmp_path / f"new{end}", tmp_path / f"a{end}")
        assert ms.IndexedDocuments(tmp_path / "a")[0].tolist() == [token]


def test_5000_sources_run_with_few_file_descriptors(tmp_path):
    paths = [write_pair(tmp_path / f"s{n}", [np.arange(5) + 5 * n]) for n in range(5000)]

    def main(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        config = {"name": "corpus", "data_path": paths, "seq_length": 4, "micro_batch_size": 500, "num_workers": 2}
        return [n for batch in take(ms.build_dataloader(None, config), 10) for n in batch["tokens"][:, 0].tolist()]

    assert sorted(run_ranks(1, main, process_group=False)[0]) == list(range(0, 25000, 5))


def test_files_stay_open_above_the_low_descriptors_until_their_dataset_goes(tmp_path):
    paths = [write_pair(tmp_path / f"s{n}", [np.arange(5) + 5 * n]) for n in range(700)]

    def main(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        before = {*map(int, os.listdir("/proc/self/fd"))}
        datasets = [ms.ChunkedDataset(path, 4) for path in paths]
        assert [int(rows[0]["tokens"][0]) for rows in datasets] == list(range(0, 3500, 5))
        assert pickle.loads(pickle.dumps(datasets[0]))[0]["tokens"].tolist() == [0, 1, 2, 3]
        kept = {*map(int, os.listdir("/proc/self/fd"))} - before
        assert len(kept) > 500 and max(kept) < 2048 and sum(number < 1024 for number in kept) <= 65
        datasets.clear()
        gc.collect()
        return len({*map(int, os.listdir("/proc/self/fd"))} - before)

    assert run_ranks(1, main, process_group=False)[0] <= 65


def test_files_that_are_touched_are_read_and_those_that_are_swapped_are_not(tmp_path):
    touched, swapped = (ms.ChunkedDataset(write_pair(tmp_path / name, [np.arange(9)]), 4) for name in "ab")
    assert touched.fingerprint == swapped.fingerprint
    write_pair(tmp_path / "b", [np.arange(9) + 1])
    for name in "ab":
        os.utime(tmp_path / f"{name}.bin", (1, 1))
    assert touched[0]["tokens"].tolist() == [0, 1, 2, 3]
    with pytest.raises(ms.SamplerConfigError, match="has changed since"):
        swapped[0]
