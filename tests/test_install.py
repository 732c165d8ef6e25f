"""The quick form of scripts/check-install, and the core on the newest Hydra and OmegaConf."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.peers import ROOT, python_with

APP = """
import hydra, megasamplers, megasamplers.conf
from megasamplers.cli import main
with hydra.initialize(version_base=None):
    config = hydra.compose(overrides=["+sampler=random", "sampler.seed=7", "sampler.micro_batch_size=2"])
print(megasamplers.__file__, megasamplers.conf.__file__, list(megasamplers.build_sampler(config.sampler, 6)))
main(["--version"])
"""


def test_without_a_compiler_the_sdist_still_gives_a_whole_working_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    left_out = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    shutil.copytree(ROOT, source, ignore=left_out)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, env={**os.environ, "CC": "/nonexistent"}, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(site)
    configs = {file.relative_to(ROOT / "conf") for file in (ROOT / "conf").rglob("*.yaml")}
    assert all((site / "megasamplers" / name).exists() for name in ["py.typed", *(f"conf/{file}" for file in configs)])

    # -S leaves out the editable install, so the dependencies are put back by hand.
    path = os.pathsep.join([str(site), *(entry for entry in sys.path if entry.endswith("site-packages"))])
    output = subprocess.check_output(
        [sys.executable, "-S", "-c", APP], cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}, text=True
    )
    assert output.count(str(site)) == 2
    assert "[[3, 0], [1, 5], [2, 4]]" in output
    assert "Python twin" in output


@pytest.mark.long
def test_configs_work_with_the_newest_hydra_and_omegaconf():
    command = [python_with("newest"), "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/config"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
