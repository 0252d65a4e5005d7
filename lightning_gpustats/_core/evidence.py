"""Merges the collectors' evidence into a report's fields. One bad field costs that field alone."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from lightning_gpustats._core.dispatcher import Part
from lightning_gpustats._records import allowed, codec
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._util.notices import Guard, Notices

Fields = dict[str, Any]


def gather(parts: Sequence[Part], notices: Notices) -> tuple[Fields, Fields]:
    """Returns the fields of `Rank`, and those of `Summary`. Each may be stored, and survives the file."""
    of_rank: Fields = {}
    of_summary: Fields = {}
    for part in parts:
        guard = notices.guard(part.name, part.name)
        with guard:
            for record in part.evidence():
                if type(record) in Rank.__bases__:
                    _merge(of_rank, record, guard)
                elif type(record) in Summary.__bases__:
                    _merge(of_summary, record, guard)
                else:
                    raise TypeError(f"{type(record).__name__} is no part of the report")
    return of_rank, of_summary


def _merge(found: Fields, record: Any, guard: Guard) -> None:
    """Adds a record's fields to those found.

    Several collectors may each fill some fields of one record, or some entries of one dict.
    """
    kind: Any = type(record)
    for name, annotation, default in _fields_of(kind):
        value = getattr(record, name)
        if value is default:
            continue
        with guard:
            codec.check(annotation, value)
            value = allowed.only_allowed(name, value)
            found[name] = found.get(name, {}) | value if isinstance(value, dict) else value


@functools.cache
def _fields_of(kind: Any) -> list[tuple[str, Any, Any]]:
    return [(field.name, field.type, field.default) for field in dataclasses.fields(kind)]
