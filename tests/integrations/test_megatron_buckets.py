"""Megatron's real pretrain() and its real reader, on s3://."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from megasamplers.megatron_data.tables import digest
from tests.support.bucket import Bucket, settings_for
from tests.support.corpora import write_pair
from tests.support.megatron_jobs import RUN, Job, command, launch, until


@pytest.fixture
def bucket(token_files):
    with Bucket(".") as bucket:
        yield bucket


def _killed_in_iteration_7(arguments, keys):
    import torch.distributed as dist
    from megatron.training import get_args, training

    def train_step(*arguments, stock=training.train_step, **keywords):
        if get_args().curr_iteration == 6:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        return stock(*arguments, **keywords)

    training.train_step, os.environ["NOTES"] = train_step, "notes"
    launch(arguments, keys)


def test_a_corpus_in_a_bucket_is_killed_and_resumes_on_other_ranks(server, bucket):
    def keys(root):
        return f"name=corpus sources={{web:{root}/web,more:[{root}/code,{root}/math]}} weights={{web:3,more:1}}"

    run, secret, environment = f"{RUN} --num-workers 1", "Hush0Hush1Hush2", settings_for(bucket.endpoint)
    unbroken = server.pretrain(RUN, keys=keys("."))
    run += " --load saved --save saved --save-interval 4"
    remote = f"{keys(bucket.s3)} storage_options={{key:{secret},secret:{secret}}}"
    bucket.set(faults=0.05, password=secret.encode())
    os.mkdir("notes")
    with pytest.raises(EOFError):
        server.run(2, _killed_in_iteration_7, run, remote, **environment)
    first = Job([json.loads(line) for file in Path("notes").iterdir() for line in file.read_text().splitlines()], "")
    second = server.pretrain(run, 1, remote, **environment)
    assert ([*first.rows()], [*second.rows()]) == ([*range(1, 7)], [*range(5, 13)])
    assert first.rows() | second.rows() == second.rows() | first.rows() == unbroken.rows()
    assert second.rows(training=False)[12] == unbroken.rows(training=False)[12]
    saved = b"".join(file.read_bytes() for file in Path("saved").rglob("*.pt"))
    assert secret.encode() not in saved + second.output.encode()
    code, shown = command(f"show saved --step 12 storage_options.key={secret} storage_options.secret={secret}")
    assert code == 0 and f"{bucket.s3}/web" in shown and "can't be shown" not in shown


def test_stock_datasets_move_to_a_bucket_and_become_a_corpus_there(server, stock, bucket):
    environment = settings_for(bucket.endpoint)
    remote = f"{RUN} --data-path 3 {bucket.s3}/web 1 {bucket.s3}/code --data-cache-path cache"
    remote += " --object-storage-cache-path indices --no-mmap-bin-files"
    jobs = [server.pretrain(f"{RUN} {until(4)}", keys="")]
    jobs += [server.pretrain(f"{remote} {until(8)}", keys="", **environment)]
    assert "(edits are checked)" in jobs[1].output
    assert jobs[1].rows() == {step: stock(RUN).rows()[step] for step in range(5, 9)}
    code, verdict = command("check-resume name=corpus --state saved")
    assert code == 0 and "The takeover is safe" in verdict
    jobs += [server.pretrain(f"{remote} {until(12)}", keys="name=corpus", **environment)]
    tokens = [token for job in jobs for token in job.tokens()]
    assert len(tokens) == len({*tokens}) == 96 * 8


@pytest.mark.filterwarnings("ignore:::megatron")
def test_the_fingerprint_of_a_stock_dataset_is_the_local_one_from_exact_ranges(bucket):
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.object_storage_utils import ObjectStorageConfig

    write_pair("large", np.arange(10**6).reshape(100, -1))
    remote = IndexedDataset(f"{bucket.s3}/large", mmap=False, object_storage_config=ObjectStorageConfig("indices"))
    bucket.set(requests=0, bytes=0)
    assert digest(remote) == digest(IndexedDataset("large"))
    assert (bucket.state.requests, bucket.state.bytes) == (16, 16 * 256 * 4)
    assert remote[50].tolist() == [*range(500_000, 510_000)]
