"""Imports run one way, and the light parts stay light."""

import ast

import pytest

from tests.helpers import ROOT, python

PACKAGE = ROOT / "lightning_gpustats"
# Each part may import only from itself and from those before it.
CORE = [
    "_base",
    "_records",
    "_options",
    "_analysis",
    "_views",
    "_gpu",
    "_timing",
    "_ranks",
    "_probes",
    "_run",
]
LAYERS = [
    *CORE,
    "_lightning",
    "_callback",
    "_watch",
    "_entry_point",
    "_cli",
    "_report",
    "__init__",
    "__main__",
]
WITHOUT_TORCH = LAYERS[: LAYERS.index("_timing")]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_imports_run_one_way():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for top, *rest in imports_of(path):
            if top == "lightning_gpustats":
                if rest[0] == "__version__":
                    continue
                assert LAYERS.index(rest[0]) <= LAYERS.index(part), f"{path} imports {rest[0]}"
            elif "lightning" in top:
                assert part not in CORE, f"{path} imports {top}"
            elif top == "torch":
                assert part not in WITHOUT_TORCH or path.name == "patch.py", f"{path} imports {top}"


REPORT = str(ROOT / "tests" / "stored" / "gpustats-format-1.json")


@pytest.mark.parametrize(
    "code",
    [
        "from lightning_gpustats._entry_point import callbacks; assert callbacks() == []",
        f"from lightning_gpustats._cli.main import main; assert main(['report', {REPORT!r}]) == 0",
        f"from lightning_gpustats._cli.main import main; assert main(['compare', *[{REPORT!r}] * 2]) == 0",
    ],
    ids=["the entry point", "report", "compare"],
)
def test_what_must_start_quickly_imports_nothing_heavy(code):
    loaded = python("-c", f"{code}; import sys; print(*sys.modules)").stdout.splitlines()[-1].split()
    assert {"torch", "lightning", "pynvml", "psutil"}.isdisjoint(loaded)
