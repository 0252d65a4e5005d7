"""Turns records into JSON values and back. msgspec holds each value to its annotation."""

import dataclasses
import functools
import math
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_LARGEST = 2**64
"""Of a measurement. The bound also keeps out NaN, and whole numbers that would overflow a float."""
_NUMBERS = (float, int)
_LONGEST_TEXT = 100_000
"""So that no setting or name can make a file too large to open."""
_LONGEST_SETTING_BITS = 2000
"""Python may refuse to print or parse a whole number of over 640 digits."""


def to_plain(record: Any) -> dict[str, Any]:
    """Returns strict JSON values that `from_plain` accepts.

    A measurement that is NaN or out of all range is left out: it becomes null, leaves its collection, or is 0
    where the record needs a number. A setting that JSON has no number for becomes text, such as "inf".
    """
    values: dict[str, Any] = {}
    kind: Any = type(record)
    for name, stand_in in _stand_ins(kind):
        value = getattr(record, name)
        if name == "settings":
            values[name] = plain_settings(value)
        elif value is None or (type(value) in _NUMBERS and abs(value) < _LARGEST):  # Most are, so no call.
            values[name] = value
        else:
            plain = _plain(value)
            values[name] = stand_in if plain is None else plain
    return values


def from_plain(kind: type[T], values: object) -> T:
    """Builds a record from JSON values.

    Unknown fields are passed over. Raises ValueError, which names the field that is wrong.
    """
    try:
        record = msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    refuse_wild_numbers(record)
    return record


def refuse_wild_numbers(record: object) -> None:
    """Raises ValueError if any number in the record is out of range."""
    _refuse_wild_numbers(msgspec.to_builtins(record), "the top level")


def check(annotation: Any, value: object) -> None:
    """Raises an error unless a field with this annotation could be written with this value, and read back."""
    msgspec.convert(msgspec.to_builtins(value, enc_hook=float), annotation)


def plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings as JSON values.

    Unlike a measurement, a setting may rightly be infinite or huge, so none is left out.
    """
    plain = {}
    for name, value in settings.items():
        if isinstance(value, str):
            value = _plain(value)
        elif isinstance(value, float) and not math.isfinite(value):
            value = str(value)
        elif isinstance(value, int) and value.bit_length() > _LONGEST_SETTING_BITS:
            value = "inf" if value > 0 else "-inf"
        plain[_plain(name)] = value
    return plain


@functools.cache
def _stand_ins(kind: Any) -> list[tuple[str, int | None]]:
    """Returns each field's name, and what takes the place of a bad number in it.

    The record's own fields lead.
    """
    fields = sorted(dataclasses.fields(kind), key=lambda field: bool(field.kw_only))
    return [(field.name, None if field.default is None else 0) for field in fields]


def _plain(value: Any) -> Any:
    """Returns a JSON value, or None for a number that is to be left out."""
    if isinstance(value, _NUMBERS):
        return value if abs(value) < _LARGEST else None
    if isinstance(value, str):
        text = value[:_LONGEST_TEXT]
        # Many JSON parsers refuse a lone surrogate.
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        pairs = zip(map(_plain, value), map(_plain, value.values()), strict=True)
        return {key: item for key, item in pairs if item is not None}
    if isinstance(value, tuple):
        return [item for item in map(_plain, value) if item is not None]
    if dataclasses.is_dataclass(value):
        return to_plain(value)
    return _plain(float(value))  # One of NumPy's.


def _refuse_wild_numbers(value: Any, where: str) -> None:
    """Raises ValueError for a number that is out of range.

    No run wrote such a number, and arithmetic on it would overflow.
    """
    if isinstance(value, float | int):
        if not abs(value) < _LARGEST:
            raise ValueError(f"{where} is out of range")
    elif isinstance(value, dict):
        for name, item in value.items():
            if name != "settings":
                _refuse_wild_numbers(item, name)
    elif isinstance(value, tuple | list):
        for item in value:
            _refuse_wild_numbers(item, where)
