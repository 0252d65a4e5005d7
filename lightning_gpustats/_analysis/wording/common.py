"""Phrases that several findings share."""

from lightning_gpustats._analysis.account import share
from lightning_gpustats._base.units import millis
from lightning_gpustats._records.summary import Summary

Words = tuple[str, str]
"""The evidence, and the advice."""


def cost(run: Summary, seconds: float | None) -> str:
    return f"{share(run, seconds or 0.0):.0%} of the time after warm-up"


def of_step(run: Summary, seconds: float | None) -> str:
    own = run.rank_zero
    return f"{millis(1000 * (seconds or 0.0) / max(own.steady_steps, 1))} of each {millis(own.step_ms)} step"


def quote(run: Summary, *names: str) -> str:
    return ", ".join(f"{name}={run.settings[name]}" for name in names if run.settings.get(name) is not None)


def setting(run: Summary, name: str) -> str | None:
    value = run.settings.get(name)
    return None if value is None else str(value)
