"""What ruff and import-linter don't see."""

import ast
import re

from tests.support.peers import ROOT

PACKAGE = ROOT / "megasamplers"


def test_no_subpackage_imports_anothers_underscored_name():
    imported = [
        (file.relative_to(PACKAGE).parts[0], f"{node.module}.{alias.name}".split(".")[1:])
        for file in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("megasamplers")
        for alias in node.names
    ]
    assert len(imported) > 100
    assert [path for home, path in imported if path[0] != home and any(name[0] == "_" for name in path[1:])] == []


def test_the_engine_knows_nothing_of_other_projects():
    words = (
        r"__setattr__|vars\(self\)|Lightning|Accelerate|NVIDIA|micro_batch_times|pad_samples|data_sharding|drop_last"
    )
    found = {file.name: re.findall(words, file.read_text()) for file in (PACKAGE / "sampling").glob("*.py")}
    assert {name: words for name, words in found.items() if words} == {}
