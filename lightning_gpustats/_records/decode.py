"""Builds the summary's records from JSON values, checking each against its annotation."""

import dataclasses
import functools
import types
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

_LARGEST = 1e18  # Also keeps out NaN, and whole numbers that overflow a float.
_hints = functools.cache(get_type_hints)


def load(record: type[T], value: object, where: str = "") -> T:
    """Unknown fields are passed over. Raises ValueError, naming the field that is wrong."""
    loaded: T = _load(record, value, where)
    return loaded


def _load(kind: Any, value: Any, where: str) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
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
