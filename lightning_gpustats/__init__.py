"""A GPU monitor for PyTorch Lightning: ``Trainer(callbacks=[GPUStatsMonitor()])``."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_gpustats._callback import GPUStatsMonitor, GpuUsageLogger
    from lightning_gpustats._timing.sections import section
    from lightning_gpustats._watch.monitor import watch

__all__ = ["GPUStatsMonitor", "GpuUsageLogger", "section", "watch"]
__version__ = "0.2.0"

# Loaded on first use: the commands and Lightning's entry point must start without torch.
_HOMES = {
    "GPUStatsMonitor": "_callback",
    "GpuUsageLogger": "_callback",
    "section": "_timing.sections",
    "watch": "_watch.monitor",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
