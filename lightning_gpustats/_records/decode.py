"""Turns the summary's records into JSON values and back, holding each to its annotation."""

import dataclasses
import functools
import math
import types
from collections.abc import Callable
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from lightning_gpustats._records.summary import Setting

T = TypeVar("T")

_LARGEST = 2**64  # Of a measurement. Also keeps out NaN, and whole numbers that overflow a float.
_LONGEST_SETTING_BITS = 2000  # Python may refuse to print or parse a whole number of over 640 digits.
_hints: Callable[[type], dict[str, Any]] = functools.cache(get_type_hints)


@functools.cache
def _shape(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


def dump(record: object) -> dict[str, Any]:
    """Strict JSON values that `load` accepts.

    A setting that JSON has no number for becomes text, such as "inf". A measurement that is NaN or out of all
    range is left out: it becomes null, leaves its collection, or is 0 where the record needs a number.
    """
    return {name: _dump_field(kind, getattr(record, name)) for name, kind in _hints(type(record)).items()}


def check_field(record: type, name: str, value: object) -> None:
    """Raises an error unless the record has such a field, and this value could be written and read back."""
    kind = _hints(record).get(name)
    if kind is None:
        raise ValueError(f"{record.__name__} has no field {name!r}")
    _load(kind, _dump_field(kind, value), name)


def _dump_field(kind: Any, value: Any) -> Any:
    dumped = _dump(kind, value)
    return kind() if dumped is None and kind in (int, float) else dumped


def _dump(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, str):  # Many JSON parsers refuse a lone surrogate.
        return value.encode(errors="backslashreplace").decode()
    if kind is float or kind is int:
        return kind(value) if abs(value) < _LARGEST else None
    if kind == Setting:
        return _setting(value)
    origin, parts = _shape(kind)
    if origin is types.UnionType:
        return _dump(parts[0], value)
    if origin is dict:
        pairs = ((_dump(str, key), _dump(parts[1], item)) for key, item in value.items())
        return {key: item for key, item in pairs if item is not None or parts[1] == Setting}
    if origin is tuple:
        return [dumped for item in value if (dumped := _dump(parts[0], item)) is not None]
    return bool(value) if kind is bool else dump(value)


def _setting(value: Setting) -> Setting:
    if isinstance(value, int) and value.bit_length() > _LONGEST_SETTING_BITS:
        return "inf" if value > 0 else "-inf"
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def load(record: type[T], value: object, where: str = "") -> T:
    """Unknown fields are passed over. Raises ValueError, naming the field that is wrong."""
    loaded: T = _load(record, value, where)
    return loaded


def _load(kind: Any, value: Any, where: str) -> Any:
    origin, parts = _shape(kind)
    if kind == Setting and type(value) in parts:
        return _setting(value)  # 0.1.0 wrote Infinity and NaN as numbers.
    if isinstance(value, dict) and dataclasses.is_dataclass(kind):
        return _load_record(kind, value, f"{where}." if where else "")
    if isinstance(value, dict) and origin is dict:
        return {key: _load(parts[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, list) and origin is tuple:
        return tuple(_load(parts[0], item, where) for item in value)
    if origin is types.UnionType:
        return _load(type(value) if type(value) in parts else parts[0], value, where)
    if kind in (int, float):
        if type(value) in (int, kind) and abs(value) < _LARGEST:
            return kind(value)
    elif type(value) is kind:
        return value
    raise ValueError(f"{where or 'the top level'} has a value of the wrong kind")


def _load_record(record: Any, value: dict[str, Any], prefix: str) -> Any:
    hints = _hints(record)
    for field in dataclasses.fields(record):
        if field.name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{prefix}{field.name} is missing")
    return record(**{name: _load(hints[name], value[name], prefix + name) for name in hints if name in value})
