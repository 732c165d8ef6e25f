"""Listing shards, and reading files that change."""

import mmap
import os
import re
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.documents import storage
from megasamplers.documents.shards import find_shards, is_prefix, names_shards
from tests.documents.test_formats import opened, tokens_of
from tests.support.shards import FORMATS, write_shard


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def touch(names):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()

    return touch


def names(path):
    return " ".join(found.name for found in find_shards(path))


def test_folders_patterns_files_and_prefixes(files):
    files("d/a.bin d/a.idx d/a/c.npy d/b.ds d/b.ds.index d/x.ds.metadata d/README d/c.csv.gz d/.e.bin")
    files(
        "d/cache/GPTDataset_indices/0a-GPTDataset-train-sample_index.npy d/a_train_indexmap_9ns_doc_idx.npy e[1]/h.bin"
    )
    files("d/.git/f.bin d/g.tok")
    os.symlink("..", "d/a/up")
    for path, expected in {
        "d": "d/a d/a/c.npy d/b.ds",
        "~/d/": "~/d/a ~/d/a/c.npy ~/d/b.ds",
        "./d/*.*": "./d/a ./d/b.ds",
        "d/a": "d/a",
        "d/a.bin": "d/a",
        "d/*.idx": "d/a",
        "d/b.ds": "d/b.ds",
        "d/*.tok": "d/g.tok",
        "e[1]": "e[1]/h.bin",
        "e*/**/*.bin": "e[1]/h.bin",
    }.items():
        assert names(path) == expected
    assert [is_prefix(path) for path in ("d/a", "~/d/a.idx", "d", "e[1]/h.bin", "\0")] == [True, True] + [False] * 3
    assert [names_shards(path) for path in ("d", "d/b.ds", "none/*", "none")] == [True, True, True, False]
    for path in ("none", "none/*", "d/cache"):
        with pytest.raises(ms.SamplerConfigError, match=re.escape(path)):
            find_shards(path)


def test_a_pattern_may_match_prefixes(files):
    files("a_0_text.bin a_0_text.idx a_1_text.bin a_1_text.idx")
    assert names("a_*_text") == "a_0_text a_1_text"


@pytest.mark.parametrize(
    ("held", "rest"),
    [
        ("d/x_val_000.bin", "d/x_train_001.bin d/x_train_002.bin"),
        ("d/val.bin", "d/train.bin"),
        ("d/a/test/0.ds", "d/a/train/0.ds d/b/train/0.ds"),
    ],
)
def test_held_out_files_are_refused_with_a_pattern_that_works(files, held, rest):
    files(f"{held} {rest}")
    with pytest.raises(ms.SamplerConfigError, match=held) as error:
        find_shards("d")
    assert names(re.search(r'"(.*)"', str(error.value))[1]) == rest


def test_names_that_only_resemble_held_out_ones_are_read(files):
    files("val/0.bin val/1.bin d/medieval.bin d/unit_test.bin d/values.bin")
    assert (len(find_shards("val")), len(find_shards("d"))) == (2, 3)


@pytest.mark.parametrize("tick", [0, 10**12])
@pytest.mark.parametrize("format", FORMATS)
def test_a_touched_or_copied_file_goes_on_and_a_changed_one_is_named(tmp_path, monkeypatch, format, tick):
    monkeypatch.setattr(storage, "_TICK_NS", tick)  # As for an old file, and for one that was only just written.
    tokens = np.arange(9000)
    shard = opened(write_shard(tmp_path / "a", [tokens], format), "uint32")
    path = shard.data.path
    os.utime(path, (1, 1))
    assert tokens_of(shard) == tokens.tolist()
    os.replace(shutil.copy(path, tmp_path / "copy"), path)
    shard = shard.from_json(shard.as_json())
    assert tokens_of(shard) == tokens.tolist()
    for change in (lambda: write_shard(tmp_path / "a", [[*tokens[:-1], 0]], format), lambda: os.truncate(path, 6000)):
        change()
        os.utime(path, (2, 2))
        with pytest.raises(ms.SamplerConfigError, match=f"{path} has changed"):
            shard.read([(10, 20)])


@pytest.fixture
def _few_descriptors():
    """The highest limit under which no more than 64 files stay open. test_indexed.py has a higher one."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2048, limits[0]), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.usefixtures("_few_descriptors")
def test_threads_read_many_files_with_few_descriptors_and_no_map(tmp_path, monkeypatch):
    monkeypatch.delattr(mmap, "mmap")
    before = len(os.listdir("/dev/fd"))
    rows = [ms.ChunkedDataset(write_shard(tmp_path / str(n), [[n, n]]), 1) for n in range(300)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda one: one[0]["tokens"].item(), rows * 5)) == list(range(300)) * 5
    assert len(os.listdir("/dev/fd")) <= before + 64
