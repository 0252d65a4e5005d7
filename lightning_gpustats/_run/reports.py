"""Gathers what the probes and sinks report, so that one bad field costs that field alone."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from lightning_gpustats._base.notices import Notices
from lightning_gpustats._probes.probe import Probe
from lightning_gpustats._records import decode
from lightning_gpustats._records.summary import Rank, Summary
from lightning_gpustats._run.sink import Sink

Fields = dict[str, Any]

_OF_RANK = frozenset(field.name for field in fields(Rank))
_SET_BY_THE_RUN = frozenset(
    ("rank", "checkpoints", "error", "not_measured", "format", "stage", "status", "steps", "wall_s")
) | frozenset(("budget_s", "run_id", "started", "unsaved", "ranks", "version", "front_end"))


def gather(parts: Sequence[Probe | Sink], notices: Notices) -> tuple[Fields, Fields]:
    """The fields of `Rank`, and those of `Summary`. Each is known to survive a trip through the file."""
    of_rank: Fields = {}
    of_summary: Fields = {}
    for part in parts:
        guard = notices.guard(part.name, part.name)
        report = []
        with guard:
            report = list(part.report().items())
        for name, value in report:
            with guard:
                if name in _OF_RANK:
                    _add(of_rank, Rank, name, value)
                else:
                    _add(of_summary, Summary, name, value)
    return of_rank, of_summary


def _add(found: Fields, record: type, name: str, value: Any) -> None:
    if name in _SET_BY_THE_RUN:
        raise ValueError(f"{name} is the run's to report")
    decode.check_field(record, name, value)
    if name in found and isinstance(value, dict):
        value = found[name] | value
    found[name] = value
