"""Lightning's two namespaces, imported so that each keeps its own log level.

They share one log object, which belongs to whichever was imported last. We need both, so where the user had
not imported both already, the object is replaced by one that asks who is speaking.
"""

import logging
import sys
from traceback import walk_stack

_LOGGERS = {
    "lightning": "lightning.pytorch",
    "pytorch_lightning": "pytorch_lightning",
    "lightning_fabric": "pytorch_lightning",
}
_already = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]

import lightning.pytorch  # noqa: E402
import pytorch_lightning  # noqa: E402
from lightning.fabric.utilities import exceptions  # noqa: E402
from lightning_fabric.utilities import exceptions as standalone_exceptions  # noqa: E402
from lightning_utilities.core import rank_zero  # noqa: E402

NAMESPACES = (lightning.pytorch, pytorch_lightning)


class _CallersLog:
    def __getattr__(self, name: str) -> object:
        packages = (
            frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_stack(sys._getframe())
        )
        default = _already[0] if _already else "lightning.pytorch"
        namespace = next((_LOGGERS[package] for package in packages if package in _LOGGERS), default)
        return getattr(logging.getLogger(f"{namespace}.utilities.rank_zero"), name)


if len(_already) < 2:
    rank_zero.log = _CallersLog()  # type: ignore[assignment]


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """One that either Trainer, and either LightningCLI, takes for its own."""


class Misconfiguration(exceptions.MisconfigurationException, standalone_exceptions.MisconfigurationException):
    """Lightning's MisconfigurationException, from whichever namespace the user catches it."""


def is_callback(callback: object, *class_names: str) -> bool:
    return any(
        isinstance(callback, getattr(space.callbacks, name)) for space in NAMESPACES for name in class_names
    )
