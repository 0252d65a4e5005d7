"""Makes one class a Callback in both of Lightning's namespaces, and imports neither.

The two share one log object, which belongs to whichever was imported last. So an import of ours could send
Lightning's messages past the log level that the user has set.
"""

import sys
from typing import TYPE_CHECKING, Any

_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def _imported_callbacks() -> tuple[type, ...]:
    """Returns the Callback class of each namespace that has got as far as defining it."""
    modules = [sys.modules.get(f"{namespace}.callbacks.callback") for namespace in _NAMESPACES]
    return tuple(module.Callback for module in modules if module and hasattr(module, "Callback"))


class _NoNamespaceYet:
    """A placeholder among the bases. Python cannot change the bases of a class that has only `object`."""


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(_NoNamespaceYet):
        """One that each imported namespace's Trainer and LightningCLI take for their own."""


def adopt_imported_namespaces() -> None:
    if len(Callback.__bases__) < len(_NAMESPACES):
        bases = _imported_callbacks()
        if bases and bases != Callback.__bases__:
            Callback.__bases__ = bases


class _LateImports:
    """Notices a namespace that the user imports after us.

    Python asks it about every import, and it finds nothing. A namespace imports many more modules after its
    Callback class, so that class is a base of ours before the user's import returns.
    """

    def find_spec(self, *arguments: object, **keywords: object) -> None:
        adopt_imported_namespaces()


adopt_imported_namespaces()
if len(Callback.__bases__) < len(_NAMESPACES):
    sys.meta_path.insert(0, _LateImports())


def namespace_of(trainer: object) -> Any:
    """Returns the package lightning.pytorch or pytorch_lightning."""
    homes = [kind.__module__ for kind in type(trainer).__mro__]
    is_standalone = any(home.startswith("pytorch_lightning.") for home in homes)
    return sys.modules[_NAMESPACES[is_standalone]]


def is_callback(callback: object, *class_names: str) -> bool:
    """Tells whether it is one of Lightning's own of that name, or a subclass, in either namespace."""
    return any(
        kind.__name__ in class_names and kind.__module__.startswith(_NAMESPACES)
        for kind in type(callback).__mro__
    )
