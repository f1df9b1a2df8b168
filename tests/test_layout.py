"""The packages stand in layers, and meet only at their exports."""

import ast
import collections
import importlib
import pathlib

import pytest

PACKAGE = pathlib.Path(__file__).parents[1] / "jaxconcepts"
BOTTOM_UP = [
    "_core",
    "information",
    "layers",
    "penalties",
    "losses",
    "likelihoods",
    "_network",
    "matrices",
    "risk",
    "fisher",
    "gradients",
    "optim",
    "train",
    "inference",
]
IGNORANT = {"_network": {"likelihoods", "losses"}, "matrices": {"likelihoods", "losses"}}
TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")
}


def imports(tree):
    """Each imported name, as the parts of its dotted path."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def crossings(package, tree):
    """The imports that break a rule."""
    for path in imports(tree):
        if path[:2] in (["jax", "_src"], ["jax", "core"]) or path[0] == "chex":
            yield path
        if path[0] != "jaxconcepts" or path[1] == package:
            continue
        other, inner = path[1], path[2:]
        is_below = BOTTOM_UP.index(other) < BOTTOM_UP.index(package) and other not in IGNORANT.get(
            package, ()
        )
        exports = vars(importlib.import_module(f"jaxconcepts.{other}"))
        if not is_below or any(name.startswith("_") for name in inner) or (inner and inner[0] not in exports):
            yield path


def test_imports_go_downwards_and_only_to_exports():
    modules = {path: tree for path, tree in TREES.items() if path.parts != ("__init__.py",)}
    packages = {path: path.parts[0].removesuffix(".py") for path in modules}
    assert set(packages.values()) == set(BOTTOM_UP)
    assert not {
        path: found for path, tree in modules.items() if (found := list(crossings(packages[path], tree)))
    }


@pytest.mark.parametrize(
    "line",
    [
        "from jaxconcepts import optim",
        "from jaxconcepts.matrices._dense import Dense",
        "import jaxconcepts._core._chunks",
        "from jax._src import core",
    ],
)
def test_a_crossing_is_seen(line):
    assert list(crossings("fisher", ast.parse(line)))


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in counts.items() if count > 1]
