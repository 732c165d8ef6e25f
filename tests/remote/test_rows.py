"""Whatever a corpus does on a disk, it does behind a URL, with the same batches."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import megasamplers as ms
from tests.support.bucket import Bucket, new_name, settings_for
from tests.support.examples import example
from tests.support.peers import ROOT, python_with
from tests.support.processes import run_ranks
from tests.support.remote import batches, loader_at
from tests.support.shards import FORMATS, write_unique

_MOTO = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""
ODD = ["a b", "c+d", "e%20f", "g&h=i", "j[1]", "k#l", "über", "m@n", "deep/er/o"]


def write_odd_shards():
    """Every format, and names that need escaping in a URL, in XML or in a pattern."""
    for number, name in enumerate(ODD):
        write_unique(f"odd/{name}", 10 + number, 3001, FORMATS[(number + 1) % 5])
    Path("odd/.hidden.npy").write_text("no tokens")
    (np.arange(3001) % 3 > 0).tofile("odd/a b.ds.loss")


def check_odd_shards(root):
    here, there = (loader_at(one, sources={"odd": {"path": f"{one}/odd", "dtype": "uint32"}}) for one in (".", root))
    assert len(there.dataset.shards.names) == len(ODD)
    assert batches(there, 8) == batches(here, 8)


@pytest.mark.parametrize("scheme", ["s3", "http", "file"])
def test_a_folder_of_all_formats_with_odd_names(bucket, scheme):
    write_odd_shards()
    check_odd_shards(getattr(bucket, scheme, f"file://{os.getcwd()}"))


@pytest.mark.long
def test_a_real_s3_server(bucket, monkeypatch):
    import boto3

    write_odd_shards()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen([python_with("moto"), "-c", _MOTO], text=True, **pipes) as server,
        monkeypatch.context() as env,
    ):
        for key, value in settings_for(f"http://127.0.0.1:{int(server.stdout.readline())}").items():
            env.setenv(key, value)
        client, name = boto3.Session().client("s3"), new_name()
        client.create_bucket(Bucket=name)
        client.put_object(Bucket=name, Key="web/", Body=b"")  # As the console marks a folder.
        for path in (path for path in Path().rglob("*") if path.is_file()):
            client.put_object(Bucket=name, Key=str(path), Body=path.read_bytes())
        check_odd_shards(root := f"s3://{name}")
        batches(first := loader_at("."), 7)
        assert batches(loader_at(root, first.state_dict(), num_workers=1), 5) == batches(first, 5)

        rows = loader_at(root).dataset
        client.put_object(Bucket=name, Key="web/a.bin", Body=bytes(os.path.getsize("web/a.bin")))
        with pytest.raises(ms.SamplerConfigError, match=f"{root}/web/a.bin has changed"):
            rows[0]
        with pytest.raises(ms.SamplerConfigError, match="no such bucket"):
            loader_at(f"s3://{new_name()}")


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_every_way_to_name_shards(bucket, scheme):
    root = getattr(bucket, scheme)
    write_unique("web2/d", 4, 1601, "npy")
    Path("blend.txt").write_text(f"2 {root}/web/a\n1 {root}/web2/*.npy\n")
    named = {
        "web": ["web/a", "web/b"],
        "web/": ["web/a", "web/b"],
        "web/a": ["web/a"],
        "web/a.idx": ["web/a"],
        "web/[b-z]": ["web/b"],
        "web*": ["web/a", "web/b", "web2/d.npy"],
        "**/*.npy": ["web2/d.npy"],
        "web2/d.npy": ["web2/d.npy"],
        "blend.txt": ["web/a", "web2/d.npy"],
        "": ["code/c", "web/a", "web/b", "web2/d.npy"],
    }
    for path, shards in named.items():
        corpus = ms.Corpus.from_data_path(f"{root}/{path}", 16)
        assert corpus.shards.names == [f"{root}/{shard}" for shard in shards], path


@pytest.mark.parametrize(
    "keys",
    [
        {"split": "8,2", "part": "valid"},
        {"packing": "best_fit", "seq_length": 80, "micro_batch_size": 1},
        {"reset_attention_mask": True, "eod_token": 1000036, "layout": "balanced", "hidden_size": 8},
        {"num_workers": 2, "persistent_workers": True, "split": "2,8"},
        pytest.param({"num_workers": 1, "multiprocessing_context": "spawn", "split": "3,7"}, marks=pytest.mark.long),
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_options_and_exclusions(bucket, keys):
    alone = {"num_workers": 0, "persistent_workers": False, "multiprocessing_context": None}
    here, there = (
        loader_at(root, exclude={f"{root}/web/a": [2, 40, "100:200"], f"{root}/web/b.bin": "all"}, **keys | own)
        for root, own in ((".", alone), (bucket.s3, {}))
    )
    assert batches(there, 11) == batches(here, 11)


def test_a_run_moves_to_a_bucket_and_back_and_changes_its_length_there(bucket):
    legs = [{}, {}, {"seq_length": 32, "longer_rows": "join", "num_workers": 1}, {"seq_length": 32}]
    lives = []
    for roots in ([".", ".", ".", "."], [".", bucket.s3, bucket.http, "."]):
        state, seen = None, []
        for root, keys in zip(roots, legs, strict=True):
            seen += batches(loader := loader_at(root, state, **keys), 7)
            state = loader.state_dict()
        lives.append(seen)
    assert lives[0] == lives[1]


@pytest.mark.parametrize("paths", [["web", "code"], ["web/a", "web/b", "code/c"]], ids=["folders", "prefixes"])
def test_a_run_of_release_0_2_moves_to_a_bucket_and_back(bucket, paths):
    state = json.loads((ROOT / "tests/fixtures/released-0.2/corpus-of-prefixes.json").read_text())["state"]

    def at(root, state):
        return loader_at(root, state, data_path=[f"{root}/{path}" for path in paths], split="9,1")

    here, there = at(".", state), at(bucket.s3, state)
    assert batches(there, 6) == batches(here, 6)
    assert batches(at(".", there.state_dict()), 20) == batches(here, 20)


def test_ranks_open_each_shard_once_between_them_and_once_for_all_parts(bucket):
    def requests(ranks, parts):
        bucket.set(requests=0)
        run_ranks(ranks, lambda _: [len(loader_at(bucket.s3, split="8,1,1", part=part)) for part in parts])
        return bucket.state.requests

    for number in range(10):
        write_unique(f"web/{number}", 10 + number, 5000)
    listing, alone = 4, requests(1, ["train"])
    assert alone <= listing + 3 * 13
    assert requests(3, ["train"]) == alone
    assert requests(2, ["train", "valid"]) <= alone + listing + 2 * 13  # Where the part begins and ends.


def test_a_listing_of_several_pages(bucket):
    os.mkdir("many")
    for number in range(2500):
        Path(f"many/{number:04}.txt").touch()
    names = [write_unique(f"many/{number:04}", 10 + number // 100, 100, "npy") for number in (0, 997, 1999, 2499)]
    assert ms.Corpus.from_data_path(f"{bucket.s3}/many", 16).shards.names == [f"{bucket.s3}/{name}" for name in names]


def test_a_bucket_that_may_be_read_and_not_listed(bucket):
    bucket.set(unlisted=True)
    paths = ["web/a", write_unique("web/d", 4, 1601, "npy")]
    here, there = (loader_at(root, sources={"web": [f"{root}/{p}" for p in paths]}) for root in (".", bucket.s3))
    assert batches(there, 3) == batches(here, 3)
    for path in ("web", "web/*.npy"):
        with pytest.raises(ms.SamplerConfigError, match="access is denied"):
            loader_at(bucket.s3, data_path=f"{bucket.s3}/{path}")


def test_the_example_in_the_docs(tmp_path):
    for number, name in enumerate(["web/0", "code/0"]):
        write_unique(tmp_path / name, number, 20_000, "datatrove")

    def main(_):
        exec(example("buckets"), names := {})
        return [*names["batch"]["tokens"].shape]

    with Bucket(tmp_path, "corpus"):
        assert run_ranks(1, main, process_group=False) == [[2, 4096]]
