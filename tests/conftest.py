import os
import runpy
import signal
from pathlib import Path

import pytest

# Tests fork, and OpenMP's threads don't survive that. Nothing here is large enough to gain from them.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages for torch, whose largest permutations wait on memory.
STARTUP = Path(__file__).parent / "support/startup"
PATH = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", str(STARTUP))]
os.environ["PYTHONPATH"] = os.pathsep.join([str(STARTUP), *PATH])
runpy.run_path(str(STARTUP / "sitecustomize.py"))
# A shell starts a job in the background with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
FRAMEWORK_FOLDERS = "integrations", "docs"


@pytest.fixture
def plain_python(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(PATH))


def pytest_itemcollected(item):
    """A test is quick unless it is long or in a folder of the frameworks. There, a few resumes are marked by hand."""
    if item.path.parent.name not in FRAMEWORK_FOLDERS and not item.get_closest_marker("long"):
        item.add_marker("quick")


@pytest.hookimpl(trylast=True)  # After -m and -k have chosen.
def pytest_collection_modifyitems(items):
    """Each of scripts/test's three workers begins on a third of this list, and then takes from the others' ends.

    So each third opens with tests that should stay together: the long ones, which must not start last; those of
    Megatron's server, which should start once; and those that import the frameworks, which one worker should pay for.
    """
    long, served, frameworks, rest = [], [], [], []
    for item in items:
        if item.get_closest_marker("long"):
            long.append(item)
        elif {"server", "titan"} & {*item.fixturenames}:
            served.append(item)
        else:
            (frameworks if item.path.parent.name in FRAMEWORK_FOLDERS else rest).append(item)
    for third in (served, long):
        room = max(len(items) // 3 - len(third), 0)
        third += rest[:room]
        del rest[:room]
    items[:] = long + served + frameworks + rest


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
