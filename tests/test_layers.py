"""What ruff and import-linter don't see."""

import ast

import grimp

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


def test_no_module_imports_itself_by_way_of_others():
    """An import inside a function counts, and one under TYPE_CHECKING doesn't."""
    graph = grimp.build_graph("megasamplers", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert sum(map(len, imports.values())) > 100
    cycles = set()
    for module, imported in imports.items():
        if chains := [chain for other in sorted(imported) if (chain := graph.find_shortest_chain(other, module))]:
            chain = min(chains, key=len)
            first = chain.index(min(chain))
            cycles.add(" -> ".join(chain[first:] + chain[: first + 1]))
    assert not cycles, "\n".join(sorted(cycles))
