"""Reading ahead changes no batch, reads each row once, and holds nothing up."""

import functools
import signal
import subprocess
import sys
import threading
import time

import pytest
from torch.utils.data import DataLoader

import megasamplers as ms
from megasamplers.loading import ahead
from megasamplers.remote import files, patience
from megasamplers.remote.files import RemoteFile
from tests.support.peers import ROOT
from tests.support.remote import batches, loader_at, plain
from tests.support.shards import write_unique


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("keys", [{}, {"packing": "best_fit", "seq_length": 40, "micro_batch_size": 1}], ids=str)
def test_what_is_ahead_needs_no_store(bucket, monkeypatch, workers, keys):
    walk = iter(loader_at(bucket.s3, num_workers=workers, **keys))
    seen = [plain(next(walk))]
    monkeypatch.setattr(patience, "SECONDS", 0)
    bucket.set(gone=True)
    seen += [plain(next(walk)) for _ in range(12)]
    assert seen == batches(loader_at(".", **keys), 13)


def test_a_row_is_one_request_of_its_own_bytes_and_the_lead_is_bounded(bucket, monkeypatch):
    loader = loader_at(bucket.s3)
    bucket.set(requests=0, bytes=0)
    assert len(list(loader)) == 60
    assert 300 <= bucket.state.requests <= 303 and bucket.state.bytes <= 303 * 17 * 4  # Each shard's ring wraps once.
    monkeypatch.setattr(ahead, "_MOST_TOKENS", 20 * 16)
    bucket.set(requests=0)
    next(iter(loader))
    assert 20 <= bucket.state.requests <= 23


def test_offsets_are_remembered_within_one_bound_for_all_files(bucket, monkeypatch):
    monkeypatch.setattr(files, "_offset", functools.lru_cache(2)(files._offset.__wrapped__))
    indices = [RemoteFile.at(f"{bucket.s3}/{name}.idx") for name in ("web/a", "web/b", "code/c")]
    bucket.set(requests=0)
    for number in (0, 0, 1, 2, 2, 0):
        indices[number].read([(0, 8)])
    assert bucket.state.requests == 4


def test_shards_are_opened_side_by_side(bucket, monkeypatch):
    everyone, read = threading.Barrier(3, timeout=20), RemoteFile.read

    def together(file, ranges):
        if file.path.endswith(".idx") and ranges == [(0, file.size)]:
            everyone.wait()
        return read(file, ranges)

    monkeypatch.setattr(RemoteFile, "read", together)
    assert len(loader_at(bucket.s3).dataset) == 300


@pytest.mark.parametrize("workers", [0, 1])
def test_reweighting_and_a_load_in_mid_pass(bucket, workers):
    def life(loader):
        steps, seen = loader.global_batches(), []
        for step in range(1, 41):
            seen += map(plain, next(steps).micro_batches)
            if step == 2:
                early = loader.state_dict()
            elif step in (3, 4):
                loader.reweight({"web": 1, "code": step**2})
            elif step == 5:
                loader.reweight({"web": 1}, at_step=30)  # Beyond what has been read ahead.
            elif step == 34:
                loader.load_state_dict(early)
                steps = loader.global_batches()
        return seen

    assert life(loader_at(bucket.s3, num_workers=workers, persistent_workers=bool(workers))) == life(loader_at("."))


def test_workers_that_are_forked_while_readers_run_have_their_own_client(bucket):
    bucket.set(delay=0.02)
    loader, wanted = loader_at(bucket.s3), loader_at(".")
    walk, seen = iter(loader), []
    for start in (0, 10):
        seen += [plain(next(walk)) for _ in range(10)]
        here, there = (
            [*map(plain, DataLoader(one.dataset, sampler=range(start, 300, 30), num_workers=workers))]
            for one, workers in ((wanted, 0), (loader, 2))
        )
        assert there == here
    assert seen == batches(wanted, 20)


def test_a_source_alone_and_a_dataset_with_its_own_read_ahead_load_as_any_other(bucket):
    class Own(list):
        def read_ahead(self):
            raise AssertionError

    config = {"name": "sequential", "micro_batch_size": 2}
    assert next(iter(ms.build_dataloader(Own([1, 2]), config))).tolist() == [1, 2]
    here, there = (loader_at(root).dataset.sources["web"] for root in (".", bucket.s3))
    assert batches(ms.build_dataloader(there, config), 2) == batches(ms.build_dataloader(here, config), 2)


SCRIPT = """
import sys
from tests.support.remote import loader_at
packings = "chunk", "best_fit"
walks = [iter(loader_at(root, packing=packing, seq_length=40)) for root in sys.argv[1:] for packing in packings]
print(len([*map(next, walks)]), flush=True)
count = int(input())
try:
    for walk in walks:
        for _ in range(count):
            next(walk)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.long
@pytest.mark.usefixtures("plain_python")
@pytest.mark.parametrize("interrupted", [False, True])
def test_a_script_ends_quietly_while_requests_hang(bucket, interrupted):
    """They would never be answered, so a script that waited for them would reach the time-out."""
    write_unique("web/d", 4, 20_000)
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SCRIPT}", bucket.s3, bucket.http]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as script:
        try:
            assert script.stdout.readline() == "4\n"
            bucket.set(delay=1000, requests=0)
            print(100 if interrupted else 8, file=script.stdin, flush=True)
            while interrupted and bucket.state.requests < 32:
                time.sleep(0.05)
            if interrupted:
                script.send_signal(signal.SIGINT)
            _, errors = script.communicate(timeout=60)
        finally:
            script.kill()
    assert (script.returncode, errors) == (130 * interrupted, "")


def test_a_row_that_failed_long_before_it_was_due_is_read_again(bucket, monkeypatch):
    seen = [plain(next(walk := iter(loader_at(bucket.s3))))]
    monkeypatch.setattr(patience, "SECONDS", 0)
    bucket.set(gone=True, requests=0)
    seen += [plain(next(walk)) for _ in range(10)]
    while bucket.state.requests < 50:
        time.sleep(0.01)
    monkeypatch.setattr(patience, "SECONDS", 20)
    bucket.set(gone=False)
    assert [*seen, *map(plain, walk)] == batches(loader_at("."), 60)
