"""The docs' snippets run, their links lead somewhere, and the reference leaves nothing out."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys

import pytest

import megasamplers as ms
from megasamplers.config.samplers import LOADER_KEYS, NAMES, keys_of
from tests.support.peers import ROOT
from tests.support.run_page import blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_SNIPPETS = [page for page in PAGES if any(block[0] in ("python", "console") for block in blocks(page))]
WITH_EXAMPLES = [file for file in sorted((ROOT / "megasamplers").rglob("*.py")) if ">>>" in file.read_text()]


@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path):
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")  # As in a checkout.
    command = [sys.executable, ROOT / "tests/support/run_page.py", page]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("file", WITH_EXAMPLES, ids=lambda file: file.stem)
def test_the_docstrings_examples_are_true(file):
    module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
    failed, attempted = doctest.testmod(module, extraglobs={name: getattr(ms, name) for name in ms.__all__})
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page_and_the_config_page_every_key():
    readme, config = ((ROOT / name).read_text() for name in ("README.md", "docs/config.md"))
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    keys = {*NAMES, *LOADER_KEYS, *(key for name in NAMES for key in keys_of(name))}
    assert sorted(key for key in keys if f"`{key}`" not in config) == []


def test_the_built_reference_has_an_entry_for_every_public_name(tmp_path):
    """It leaves out members that have no docstring. An override may do with its base class's entry."""
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    entries = set(re.findall(r'<h\d id="(megasamplers[\w.]+)"', (tmp_path / "api.html").read_text()))
    members = [entry.rpartition(".") for entry in entries if re.search(r"\.[A-Z]\w+\.", entry)]
    names = {line.split("(")[0].strip() for line in (ROOT / "tests/fixtures/public-api.txt").open()}

    def is_inherited(owner, _, member):
        cls = pkgutil.resolve_name(owner)
        bases = (pkgutil.resolve_name(base) for base, _, name in members if name == member)
        return isinstance(cls, type) and any(issubclass(cls, base) for base in bases)

    assert sorted(name for name in names - entries if not is_inherited(*name.rpartition("."))) == []
    assert [page.name for page in tmp_path.glob("*.html") if "```" in page.read_text()] == []  # A fence gone wrong.
