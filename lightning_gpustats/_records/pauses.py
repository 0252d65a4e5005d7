"""What held the training thread up unseen: garbage, compiling, other threads and debugging."""

from dataclasses import dataclass, field

from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.stacks import Hotspot


@dataclass(frozen=True)
class Compiles:
    """torch.compile's work on one function."""

    file: str
    line: int
    function: str
    recompiles: int = 0
    seconds: float = 0.0
    """Of the recompiles."""
    reason: str = ""
    hit_limit: bool = False
    step: int | None = None
    """Of the first recompile."""


@dataclass(frozen=True)
class GilHolder:
    """Another thread that kept the training thread from running."""

    thread: str
    share: float
    """Of the steady steps, about how much it held the GIL for."""
    place: Place


@dataclass(frozen=True, kw_only=True)
class PausesOfRank:
    collections: tuple[Hotspot, ...] = ()
    """Of garbage. The activity is "explicit" or "automatic", and `samples` counts the full collections."""
    compiles: tuple[Compiles, ...] = ()
    gil_holder: GilHolder | None = None
    gil_waits_s: dict[str, float] = field(default_factory=dict)
    """By label, how long the training thread waited for that thread."""
    debug_modes: tuple[str, ...] = ()
    """Of "anomaly", "launch_blocking", "profiler" and "cprofile"."""
