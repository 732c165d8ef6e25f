"""Runs the tests of the integrations on the frameworks' other versions."""

import subprocess

import pytest

from tests.support.peers import ROOT, python_with


def check_passes(overlay, package, version, *files):
    code = (
        f"import importlib.metadata, sys, pytest; assert importlib.metadata.version({package!r}) == {version!r}; "
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    paths = [f"tests/integrations/{file}" for file in files]
    command = [python_with(overlay), "-c", code, "-q", "-p", "no:cacheprovider", "--tb=short", "--show-capture=no"]
    done = subprocess.run([*command, *paths], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.mark.long
def test_the_newest_lightning_passes_the_same_tests():
    check_passes(
        "newest",
        "lightning",
        "2.6.6",
        "test_lightning.py",
        "test_lightning_automatic.py",
        "test_lightning_setups.py",
        "test_lightning_resume.py",
        "test_lightning_hardware.py",
    )


@pytest.mark.long
def test_nemo_2_passes_the_same_tests_and_those_of_its_data_sampler():
    check_passes("nemo2", "nemo_toolkit", "2.7.3", "test_nemo.py", "nemo2_cases.py")


@pytest.mark.long
def test_the_oldest_transformers_passes_the_same_tests():
    check_passes("oldest-transformers", "transformers", "4.57.1", "test_transformers.py", "test_transformers_rows.py")


def test_nemo_3_says_that_the_data_sampler_needs_nemo_2():
    with pytest.raises(ImportError, match="class of NeMo 2"):
        from megasamplers.integrations.nemo import MegatronDataSampler  # noqa: F401
