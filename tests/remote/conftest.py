import pytest

from megasamplers.remote import patience
from tests.support.bucket import Bucket
from tests.support.shards import write_unique


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The working directory, with three shards of 100 rows of 16."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(patience, "SECONDS", 20)
    for number, name in enumerate(["web/a", "web/b", "code/c"], 1):
        write_unique(name, number, 1601)
    with Bucket(tmp_path) as bucket:
        yield bucket
