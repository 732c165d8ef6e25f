"""The examples in the docs and docstrings, for the tests that run them.

A key on a block's fence says how it is run:

    none           `python` blocks run in order in one namespace. In a `console` block each `$` command must print
                   what follows it.
    title="FILE"   It is written to that file, for the blocks after it.
    ranks="N"      It runs on N processes.
    from="FILE"    It is an excerpt of a script that the page runs.
    test="NAME"    It needs more than the page gives. A test fetches it by that name, as it does a docstring's
                   `Example::` by the name of its class or function.
"""

import ast
import contextlib
import functools
import io
import re
import shlex
import textwrap
from typing import NamedTuple

from megasamplers.cli import main
from tests.support.peers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = sorted((ROOT / "megasamplers").rglob("*.py"))


class Block(NamedTuple):
    language: str
    key: str
    value: str
    text: str


def blocks(page):
    found = re.findall(r'^```(\w+)(?: (\w+)="(.*)")?\n((?:.*\n)*?)```$', page.read_text(), re.MULTILINE)
    assert 2 * len(found) == page.read_text().count("```"), f"{page.name} has a fence of another form"
    return [Block(*block) for block in found]


@functools.cache
def named_examples():
    found = [(block.value, block.text) for page in PAGES for block in blocks(page) if block.key == "test"]
    for file in (file for file in SOURCES if "Example" in file.read_text()):
        for node in ast.walk(ast.parse(file.read_text())):
            text = isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node)
            if text and (match := re.search(r"^Example:+\n+", text, re.MULTILINE)):
                found.append((node.name, textwrap.dedent(text[match.end() :])))
    assert len(dict(found)) == len(found), "two examples have one name"
    return dict(found)


def example(name):
    return named_examples()[name]


def commands(name):
    """The words of each command in a shell block."""
    return _words(example(name))


def commands_in_help(command):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return _words(re.search(r"^examples:\n((?:  .*\n)+)", output.getvalue(), re.MULTILINE)[1])


def _words(lines):
    return [shlex.split(line, comments=True) for line in lines.replace("\\\n", "").splitlines()]


def run_example(name, **given):
    """Runs Python with the names that it takes for granted, and returns its own."""
    exec(example(name), given)
    return given


def shape_of(output):
    """For a report whose figures vary from run to run."""
    return re.sub(r"\d[\d,.]*(e[-+]\d+)?", "N", output.strip())


def under_torchrun(words):
    """The number of processes and what Python is given, as torchrun's own parser reads them."""
    from torch.distributed.run import parse_args

    assert words[0] == "torchrun"
    found = parse_args(words[1:])
    return int(found.nproc_per_node), [*["-m"] * found.module, found.training_script, *found.training_script_args]
