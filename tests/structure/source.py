"""The package's own source, as syntax trees."""

import ast

from tests.helpers import ROOT

PACKAGE = ROOT / "lightning_gpustats"
TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")
}
"""By the path inside the package."""


def imports_in(tree):
    """Each as the parts of its dotted name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
