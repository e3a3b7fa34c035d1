"""The source's layers: the core, then the kernels, then tuning, with no import cycle."""

import ast
import graphlib

import pytest

from checkout import ROOT

pytestmark = pytest.mark.host
LAYERS = ("pallas_spec", "kernels", "tuning")


def module_name(path):
    parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
    return ".".join(parts if parts[0] == "pallas_spec" else ["pallas_spec", *parts])


# rglob does not follow the links to the other two folders that are in pallas_spec/.
FILES = {module_name(path): path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}


def imports(path):
    """Returns the modules of ours that a file imports, inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found & FILES.keys()


def test_there_is_no_import_cycle():
    graph = {name: imports(path) for name, path in FILES.items()}
    assert "pallas_spec.op" in graph["pallas_spec.dispatch.call"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_core_imports_no_kernel_and_kernels_import_no_tuning():
    layer = lambda name: LAYERS.index(FILES[name].relative_to(ROOT).parts[0])
    assert set(map(layer, FILES)) == {0, 1, 2}
    assert not [(name, x) for name, path in FILES.items() for x in imports(path) if layer(x) > layer(name)]
