import os
import runpy
from pathlib import Path

import pytest

# Tests fork, and OpenMP's threads don't survive that. Nothing here is large enough to gain from them.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages for torch, whose largest permutations wait on memory.
STARTUP = Path(__file__).parent / "support/startup"
PATH = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", str(STARTUP))]
os.environ["PYTHONPATH"] = os.pathsep.join([str(STARTUP), *PATH])
runpy.run_path(str(STARTUP / "sitecustomize.py"))


@pytest.fixture
def plain_python(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(PATH))


def pytest_collection_modifyitems(items):
    """A long test that started last would leave the other workers idle."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    """A missing framework must not pass for a working integration."""
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"A skipped test counts as a failure: {report.longrepr}"
    return report
