"""The commands give the answers for a bucket that they give for the same files on a disk."""

import json
import os

from megasamplers.remote import patience
from tests.cli.test_corpus import train, write
from tests.support.bucket import Bucket
from tests.support.shards import FORMATS, write_unique

KEYS = {"key": "Hush0Hush1", "secret": "Hush2Hush3"}


def test_the_commands_take_urls_and_storage_options(ask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, format in enumerate(FORMATS, 1):
        write_unique(f"web/{format}", number, 200, format)

    def answers(root, name):
        config = {"name": "corpus", "seq_length": 8, "micro_batch_size": 5, "data_parallel_size": 2}
        config |= {"sources": {"web": {"path": f"{root}/web", "dtype": "uint32"}}, "storage_options": KEYS}
        _, checkpoint = train(config, 2)
        state, gone = write(f"{name}.json", checkpoint), f"{root}/web/datatrove.ds"
        later = write("later.json", config | {"exclude": {gone: "all"}})
        found = []
        for run in ([later, "--state", state], [state, f"storage_options={json.dumps(KEYS)}"]):
            found += [ask("plan", *run, "--steps", 5), ask("show", *run, "--step", 2), ask.warnings]
            found += [ask("locate", *run, "--shard", gone, "--document", 1, "--steps", 12)]
        found += [ask("check-resume", later, "--state", state)]
        return json.loads(json.dumps(found).replace(root, "ROOT"))

    with Bucket(tmp_path, password=KEYS["key"].encode()) as bucket:
        there, here = answers(bucket.s3, "remote"), answers(os.getcwd(), "local")
        assert there[1:4] + there[5:8] == here[1:4] + here[5:8]
        assert there[1]["ranks"][0]["sources"][0][0]["documents"] and there[7]["documents"][0]["seen"]
        assert [there[n]["sources"] for n in (0, 4)] == [here[n]["sources"] for n in (0, 4)]
        assert there[8]["safe"] and "Hush" not in json.dumps(there)

        ask("show", "remote.json", "--step", 2)
        assert "Some documents can't be shown" in ask.warnings and "access is denied" in ask.warnings
        monkeypatch.setattr(patience, "SECONDS", 0)
        bucket.set(gone=True, requests=0)
        assert "it has failed for" in ask("show", "remote.json", "--step", 2, code=2)
        assert bucket.state.requests <= 2  # The client tries a kept connection, and then a new one.
