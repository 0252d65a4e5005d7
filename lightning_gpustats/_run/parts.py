"""Calls a run's probes or sinks so that one's failure costs that one alone."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_gpustats._base.notices import Notices
from lightning_gpustats._probes.probe import Probe
from lightning_gpustats._run.sink import Sink


def each(parts: Sequence[Probe | Sink], method: str, notices: Notices) -> Callable[..., list[Any]]:
    """A function that calls this method of the parts that override it, and lists what they return."""
    empty = (getattr(Probe, method, None), getattr(Sink, method, None))
    calls = [(part, getattr(part, method)) for part in parts if getattr(type(part), method) not in empty]

    def call_each(*arguments: object) -> list[Any]:
        results = []
        for part, call in calls:
            try:  # The guard, written out: this runs on every batch.
                results.append(call(*arguments))
            except Exception as error:  # noqa: BLE001
                notices.failed(part.name, error, gap=part.name if isinstance(part, Probe) else None)
        return results

    return call_each
