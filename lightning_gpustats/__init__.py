"""A GPU monitor for PyTorch Lightning: ``Trainer(callbacks=[GPUStatsMonitor()])``."""

from importlib import import_module
from typing import TYPE_CHECKING

from lightning_gpustats._records import migrations

if TYPE_CHECKING:
    from lightning_gpustats._adapters.lightning.callback import GPUStatsMonitor, GpuUsageLogger
    from lightning_gpustats._adapters.watch import watch
    from lightning_gpustats._core.sections import section

__all__ = ["GPUStatsMonitor", "GpuUsageLogger", "section", "watch"]
__version__ = "0.4.0"

# Each is loaded on first use, since the commands and Lightning's entry point must start without torch.
_HOMES = {
    "GPUStatsMonitor": "_adapters.lightning.callback",
    "GpuUsageLogger": "_adapters.lightning.callback",
    "section": "_core.sections",
    "watch": "_adapters.watch",
}

migrations.answer_for_old_modules()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
