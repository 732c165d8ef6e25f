"""The docs' links lead somewhere, and the reference leaves nothing out."""

import pkgutil
import re
import subprocess
import sys

import pytest

from megasamplers.config.samplers import LOADER_KEYS, NAMES, keys_of
from tests.support.examples import PAGES
from tests.support.peers import ROOT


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
