"""The hyperparameters that tell runs apart. Text may hold a secret, so it is marked, and never stored."""

import argparse
import dataclasses
import enum
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy

from lightning_gpustats._private_api.lightning import omegaconf_content
from lightning_gpustats._records.host import SecretText
from lightning_gpustats._util import safe_inspect

_MOST = 100
"""Of numbers, and as many again of texts."""
_MOST_IN_ALL = 2000
_DEEPEST = 3


def as_settings(prefix: str, given: object) -> dict[str, object]:
    """Returns the numbers, booleans and texts, with names such as "hparams.optimizer.lr"."""
    found = list(islice(_values_in(prefix, given, 0), _MOST_IN_ALL))
    numbers = [(name, value) for name, value in found if type(value) is not SecretText]
    texts = [(name, value) for name, value in found if type(value) is SecretText]
    return dict(numbers[:_MOST] + texts[:_MOST])


def _values_in(name: str, value: Any, depth: int) -> Iterator[tuple[str, object]]:
    if safe_inspect.module_of(type(value)).startswith(
        "omegaconf."
    ):  # Hydra's. It stores a node for each entry.
        yield from _values_in(name, omegaconf_content(value), depth)
    elif any(type(value) is kind for kind in (bool, int, float)):
        yield name, value
    elif safe_inspect.is_a(value, (numpy.bool_, numpy.integer, numpy.floating)):
        yield name, value.item()
    elif (text := _text_of(value)) is not None:
        yield name, SecretText(text)
    elif depth > _DEEPEST:
        return
    elif type(value) is list or type(value) is tuple:
        yield from _as_one_text(name, value, depth)
    else:
        for key, item in islice(dict.items(_entries_of(value)), _MOST):
            if type(key) is str:
                yield from _values_in(f"{name}.{key}", item, depth + 1)


def _text_of(value: Any) -> str | None:
    if safe_inspect.is_a(value, str):
        return str.__str__(value)
    if safe_inspect.is_a(value, enum.Enum):
        return _text_of(safe_inspect.attributes(value).get("_name_"))
    if safe_inspect.is_a(value, PurePath) and safe_inspect.module_of(type(value)).startswith("pathlib"):
        return str(value)
    return None


def _as_one_text(name: str, items: list[Any] | tuple[Any, ...], depth: int) -> Iterator[tuple[str, object]]:
    """Lets a list, such as that of the layers' widths or of LoRA's targets, count as one text."""
    inside = (each for item in items[:_MOST] for each in _values_in("", item, depth + 1))
    parts = [(key, _as_part(value)) for key, value in islice(inside, _MOST)]
    if parts:
        yield name, SecretText(repr((len(items), parts)))


def _as_part(value: object) -> str:
    if type(value) is SecretText:
        return value.text
    return hex(value) if type(value) is int else repr(value)  # Python refuses a huge number's decimals.


def _entries_of(value: object) -> dict[Any, Any]:
    if safe_inspect.is_a(value, argparse.Namespace) or dataclasses.is_dataclass(type(value)):
        return safe_inspect.attributes(value)
    return {} if (entries := safe_inspect.entries(value)) is None else entries
