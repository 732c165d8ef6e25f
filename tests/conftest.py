import atexit
import gc
import os

import pytest

# Tests fork, and OpenMP's threads don't survive that. Nothing here is large enough to gain from them.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages for torch, whose largest permutations wait on memory.
# The frameworks make millions of objects, which Python would search for garbage during each import, in each fork and
# at exit.
gc.set_threshold(50_000)
os.register_at_fork(after_in_child=gc.freeze)
atexit.register(gc.freeze)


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
