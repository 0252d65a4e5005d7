"""Imports run one way, topics keep to themselves, and the light parts stay light."""

import ast

import pytest

from lightning_gpustats._topics import TOPICS
from tests.helpers import ROOT, python
from tests.structure.source import PACKAGE, TREES, imports_in

LAYERS = [
    *(
        "_util",
        "_records",
        "_account",
        "_traces",
        "_private_api",
        "_core",
        "_topics",
        "_outputs",
        "_adapters",
        "_cli",
    ),
    *("_entry_point.py", "__init__.py", "__main__.py"),
]
REPORT = str(ROOT / "tests" / "stored" / "gpustats-format-1.json")


def own_imports(tree):
    """Without the package's name, and without its public names."""
    return [rest for top, *rest in imports_in(tree) if top == "lightning_gpustats" and rest[0] in LAYERS]


def test_a_folder_imports_only_from_those_before_it():
    for path, tree in TREES.items():
        for layer, *_ in own_imports(tree):
            assert LAYERS.index(layer) <= LAYERS.index(path.parts[0]), f"{path} imports {layer}"


def test_the_list_of_topics_names_every_folder():
    assert set(TOPICS) == {path.parent.name for path in PACKAGE.glob("_topics/*/collect.py")}


def test_no_topic_imports_another():
    for path, tree in TREES.items():
        if path.parts[0] == "_topics" and path.name != "order.py":  # It lists their rules.
            imported = {name for layer, name, *_ in own_imports(tree) if layer == "_topics"}
            assert imported.intersection(TOPICS) <= {path.parts[1]}, path


def test_no_adapter_imports_another():
    adapters = {path.parts[1] for path in TREES if path.parts[0] == "_adapters" and len(path.parts) > 2}
    for path, tree in TREES.items():
        if path.parts[0] == "_adapters" and path.name != "watch.py":  # It chooses among them.
            imported = {name for layer, name, *_ in own_imports(tree) if layer == "_adapters"}
            assert imported.intersection(adapters) <= {path.parts[1]}, path


def test_only_its_adapter_and_the_demo_import_lightning():
    importing = {
        path.as_posix()
        for path, tree in TREES.items()
        for top, *_ in imports_in(tree)
        if top in ("lightning", "pytorch_lightning", "lightning_fabric")
    }
    assert importing == {"_adapters/lightning/namespaces.py", "_cli/demo_training.py"}


def test_nothing_asks_which_front_end_it_has():
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                assert node.attr != "front_end", f"{path}:{node.lineno}"
            if isinstance(node, ast.Compare):
                assert "framework.name" not in ast.unparse(node), f"{path}:{node.lineno}"


@pytest.mark.parametrize(
    "code",
    [
        "from lightning_gpustats._entry_point import callbacks; assert callbacks() == []",
        f"from lightning_gpustats._cli.main import main; assert main(['report', {REPORT!r}]) == 0",
        f"from lightning_gpustats._cli.main import main; assert main(['compare', *[{REPORT!r}] * 2]) == 0",
        "from lightning_gpustats._topics import order, verdict; assert order.LOSSES",
    ],
    ids=["the entry point", "report", "compare", "the rules"],
)
def test_what_must_start_quickly_imports_nothing_heavy(code):
    loaded = python("-c", f"{code}; import sys; print(*sys.modules)").stdout.splitlines()[-1].split()
    assert {"torch", "lightning", "pynvml", "psutil"}.isdisjoint(loaded)
