"""What the source imports. import-linter checks the order of the packages."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import fsdpfix


def import_graph(package):
    """Every import counts: those inside functions, and those for type checking."""
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    graph = {}
    for name, path in files.items():
        graph[name] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                graph[name] |= {source, *(f"{source}.{alias.name}" for alias in node.names)}
    return graph


def test_no_files_import_each_other_in_a_circle():
    graph = import_graph(Path(fsdpfix.__file__).parent)
    assert "fsdpfix.fsdp2.group" in graph["fsdpfix.fsdp2.units"]
    graphlib.TopologicalSorter(graph).prepare()
    graph["fsdpfix.fsdp2.group"].add("fsdpfix.fsdp2.runtime")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_importing_loads_only_what_sharding_needs():
    code = "import sys, fsdpfix; print(*(m for m in sys.modules if m.startswith('fsdpfix')))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fsdpfix.fsdp2.apply" in loaded and len(loaded) <= 120
    optional = ("fsdpfix.tools", "fsdpfix.hosts", "fsdpfix.compiling", "fsdpfix.weights.checkpoint")
    assert [name for name in loaded if name.startswith(optional)] == []
