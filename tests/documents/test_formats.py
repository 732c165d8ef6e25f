"""Each format from its own writer, files of other kinds, and damaged ones."""

import gzip
import json
import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.documents.shards import ShardFile, find_shards, open_shard
from tests.documents.test_indexed import build
from tests.support.corpora import documents
from tests.support.peers import PEERS
from tests.support.shards import FORMATS, write_shard

DOCS = documents(300, shortest=0)
TOKENS = np.concatenate(DOCS).tolist()


def opened(name, dtype=None):
    (found,) = find_shards(str(name))
    return open_shard(found, dtype)


def tokens_of(shard):
    return shard.read([(0, shard.tokens)])[0].tolist()


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_shard_is_known_by_its_values_in_any_format_and_can_be_sent(tmp_path, format, dtype):
    name = write_shard(tmp_path / "a", DOCS, format, dtype)
    first = opened(name, dtype if format == "bare" else None)
    for shard in (
        first,
        ShardFile.from_json(json.loads(json.dumps(first.as_json()))),
        pickle.loads(pickle.dumps(first)),
    ):
        assert (shard, shard.name, tokens_of(shard)) == (first, name, TOKENS)
        assert (shard.head, shard.tail) == ("d457014dabbc", "3274472c8a2f")
    assert first.documents == (300 if format in ("megatron", "datatrove") else 0)
    if first.documents:
        lengths = [len(doc) for doc in DOCS]
        assert [first.edge(n) for n in range(301)] == np.cumsum([0, *lengths]).tolist()
        assert [first.document_at(n) for n in range(200)] == np.repeat(range(300), lengths)[:200].tolist()
        assert first.document_at(first.tokens - 1) == np.flatnonzero(lengths)[-1]
    else:
        with pytest.raises(ms.SamplerConfigError, match="Packing needs edges"):
            ms.PackedDataset(first, 32)


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_shard_has_no_tokens_and_a_repeated_end_is_marked(tmp_path, format):
    assert opened(write_shard(tmp_path / "empty", [], format)).tokens == 0
    shard = opened(write_shard(tmp_path / "a", [[1, *[7] * 1024]], format), "uint32")
    assert (len(shard.head), shard.tail[0], len(shard.tail)) == (12, "=", 13)


@pytest.mark.long
def test_megatrons_own_files(tmp_path):
    theirs, ours = build(tmp_path / "a", DOCS, np.uint16), write_shard(tmp_path / "b", DOCS, dtype="uint16")
    assert all(Path(theirs + end).read_bytes() == Path(ours + end).read_bytes() for end in (".idx", ".bin"))
    assert tokens_of(opened(theirs + ".idx")) == TOKENS


DATATROVE = """
import json, sys
from datatrove.pipeline.tokens.tokenizer import TokenizedFile
docs = json.load(sys.stdin)
for width in (2, 4):
    file = TokenizedFile(sys.argv[1], f"{width}.ds", True, True, None, "gpt2", True, width)
    for doc in docs:
        file.write(doc, [token % 3 > 0 for token in doc])
    file.close()
"""


def test_datatroves_own_files_with_their_loss_masks(tmp_path):
    environment, docs = (
        os.environ | {"PYTHONPATH": str(PEERS / "datatrove")},
        json.dumps([*map(np.ndarray.tolist, DOCS)]),
    )
    subprocess.run([sys.executable, "-c", DATATROVE, tmp_path], input=docs, text=True, env=environment, check=True)
    for width, found in zip((2, 4), find_shards(str(tmp_path)), strict=True):
        ours, shard = write_shard(tmp_path / "ours", DOCS, "datatrove", f"uint{8 * width}"), open_shard(found)
        assert all(Path(found.path + end).read_bytes() == Path(ours + end).read_bytes() for end in ("", ".index"))
        masked = [{"input_ids": doc, "loss_mask": doc % 3 > 0} for doc in DOCS]
        for kind in (ms.ChunkedDataset, ms.PackedDataset):
            np.testing.assert_equal(*(as_arrays(kind(docs, 64)) for docs in (shard, masked)))
            assert kind(shard, 64).fingerprint == kind(masked, 64).fingerprint


def as_arrays(rows):
    return [{key: np.asarray(value) for key, value in row.items()} for row in rows]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["int16", "int64"])
def test_numpys_own_files(tmp_path, version, dtype):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, np.array(TOKENS, dtype), version)
    assert tokens_of(opened(tmp_path, "uint32")) == TOKENS


@pytest.mark.parametrize("width", [2, 4])
def test_automodels_header_gives_the_width(tmp_path, width):
    header = struct.pack("<4i", 278895051, 1, len(TOKENS), width).ljust(1024, b"\0")
    (tmp_path / "a.bin").write_bytes(header + np.array(TOKENS, f"<u{width}").tobytes())
    assert tokens_of(opened(tmp_path)) == TOKENS


FAIRSEQ = struct.pack("<9sQBQiq", b"MMIDIDX", 1, 8, 1, 1, 0)


@pytest.mark.parametrize(
    ("files", "dtype", "words"),
    [
        ({"a.jsonl.gz": gzip.compress(b"{}", mtime=0)}, None, "(?s)compressed.*tokenise"),
        ({"a.bin": b"PAR1" * 8}, "uint16", "Parquet"),
        ({"a.jsonl": b"{}"}, "uint16", "(?s)is text.*Tokenise"),
        ({"a.bin": b"ab", "a.idx": FAIRSEQ}, None, "fairseq"),
        ({"a.bin": b"ab", "a.idx": b"TNTIDX\0\0" + bytes(64)}, None, "TNTIDX"),
        ({"a.bin": struct.pack("<256i", 20240522, *[0] * 255)}, "uint16", "multiple-choice"),
        ({"a.bin": b"abcd"}, None, "a.idx is missing.*dtype"),
        ({"a.idx": FAIRSEQ}, None, "Can't read .*a.bin"),
        ({"a.npy": b"abcd"}, None, "give the source a dtype"),
        ({"a.npy": b"abcdef"}, "uint32", "no whole number"),
        ({"a.npy": b"abcd"}, "float32", "dtype="),
        ({"a.ds": b"abcd"}, None, "a.ds.metadata"),
        ({"a.ds": b"abcd", "a.ds.metadata": b"gpt2|2", "a.ds.loss": b"\1"}, None, "a.ds.loss describes 1"),
    ],
)
def test_what_cannot_be_read_says_what_it_is(tmp_path, files, dtype, words):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for path in (tmp_path, tmp_path / next(iter(files))):
        with pytest.raises(ms.SamplerConfigError, match=words):
            opened(path, dtype)


@pytest.mark.parametrize("array", [np.ones((2, 2), "u2"), np.ones(2, "f4"), np.ones(2, ">u2"), np.array([None])])
def test_an_array_of_something_else_is_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ms.SamplerConfigError, match="integers in one dimension"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("format", "end", "header"),
    [
        ("megatron", ".idx", 34 + 12 * 9),
        ("datatrove", ".metadata", 16),
        ("datatrove", ".index", 8 * 9),
        ("llmc", "", 20),
        ("npy", "", 80),
    ],
)
def test_a_fuzzed_header_gives_the_right_tokens_or_an_error(tmp_path, format, end, header):
    docs, random, refused = documents(9), np.random.default_rng(0), 0
    name = write_shard(tmp_path / "a", docs, format)
    good = Path(name + end).read_bytes()
    for attempt in range(300):
        data = bytearray(good)
        for place in random.integers(header, size=random.integers(1, 3)):
            data[place] = random.choice([0, 1, 255, data[place] ^ 1, random.integers(256)])
        Path(name + end).write_bytes(data if attempt % 10 else good[: random.integers(1, len(good))])
        try:
            shard = opened(name, "uint32" if attempt % 2 else None)
            found = [tokens_of(shard)]
            if shard.documents:
                found.append(sorted(n for row in ms.PackedDataset(shard, 999) for n in row["tokens"].tolist()))
        except ms.SamplerConfigError as error:
            refused += 1
            assert name in str(error)
        else:  # Another dtype of the same width is another reading of the same bytes, which no reader can tell.
            assert all(one == np.concatenate(docs).tolist() for one in found) or shard.dtype.kind == "f"
    assert refused > 30
