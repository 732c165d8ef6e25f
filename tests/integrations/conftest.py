import functools

import pytest

from tests.support import bridge_script
from tests.support.megatron_data import write_sources
from tests.support.megatron_jobs import Server


@pytest.fixture(scope="session")
def server():
    with Server(bridge_script.import_bridge) as server:
        yield server


@pytest.fixture(scope="session")
def stock(server):
    """Stock Megatron's jobs that neither load nor save, each run once."""
    return functools.cache(server.pretrain)


@pytest.fixture
def token_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sources(tmp_path)
