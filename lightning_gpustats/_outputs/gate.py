"""Decides whether a CI job may pass."""

from dataclasses import dataclass

from lightning_gpustats._outputs import caveats
from lightning_gpustats._outputs.comparison import Comparison, Named


@dataclass(frozen=True)
class Gate:
    limit_pct: float
    passed: bool
    reason: str
    """A clause, without a full stop."""


def on_faults(runs: Named, limit_pct: float) -> Gate | None:
    """Fails for any run that did not finish, or whose loss was NaN. None where all are sound."""
    faults = [f"{path} {caveats.fault(run)}" for path, run in runs if caveats.fault(run)]
    return Gate(limit_pct, False, "; ".join(faults)) if faults else None


def on_speed(result: Comparison, limit_pct: float) -> Gate:
    """Fails on a change that is beyond both the limit and the noise."""
    change_pct = result.whole_run.change_pct
    changed = f"the time for each {result.whole_run.name} changed by {change_pct:+.1f}%"
    noise = f"the noise of {result.noise.pct:.1f}%"
    if round(change_pct, 6) <= limit_pct:
        return Gate(limit_pct, True, f"{changed}, which is not above {limit_pct:g}%")
    # A limit below zero asks for a gain. Then it is the shortfall that must be more than noise.
    if change_pct - min(limit_pct, 0.0) <= result.noise.pct:
        return Gate(limit_pct, True, f"{changed}, above {limit_pct:g}% but within {noise}. Add repeats")
    return Gate(limit_pct, False, f"{changed}, above {limit_pct:g}% and beyond {noise}")
