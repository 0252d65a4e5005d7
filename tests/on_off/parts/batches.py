"""Kinds of batch. Those of the user's own types note every call that they receive."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter, itemgetter

import torch

from tests.on_off import journal
from tests.on_off.parts import Parts


@dataclass(frozen=True)
class BatchKind:
    pack: Callable
    """Makes a batch from a tensor of features."""
    unpack: Callable
    """Gives that tensor back."""


def as_text(features):
    return {
        "features": features,
        "input_ids": (10 * features).long(),
        "attention_mask": features.gt(0).long(),
    }


class UsersMapping(Mapping):
    """Like one that decodes a field when it is read."""

    def __init__(self, fields):
        self._fields = dict(fields)

    def __getitem__(self, key):
        journal.called("batch", "__getitem__", key)
        return self._fields[key]

    def __iter__(self):
        journal.called("batch", "__iter__")
        return iter(self._fields)

    def __len__(self):
        journal.called("batch", "__len__")
        return len(self._fields)


class UsersObject:
    """Its properties have the names by which batches are commonly measured."""

    def __init__(self, features):
        self._fields = as_text(features)

    def _read(self, name):
        journal.called("batch", name)
        return self._fields[name]

    @property
    def features(self):
        return self._read("features")

    @property
    def input_ids(self):
        return self._read("input_ids")

    @property
    def attention_mask(self):
        return self._read("attention_mask")

    @property
    def shape(self):
        journal.called("batch", "shape")
        return self._fields["features"].shape


@dataclass
class Fields:
    features: torch.Tensor
    input_ids: torch.Tensor
    attention_mask: torch.Tensor


class UsersTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        is_attribute = function.__name__ == "__get__"
        journal.called("batch", function.__self__.__name__ if is_attribute else function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


def unchanged(features):
    return features


BATCHES = Parts()
BATCHES.add("tensor", BatchKind(unchanged, unchanged))
BATCHES.add("tuple", BatchKind(lambda features: (features, features.argmax(1)), itemgetter(0)))
BATCHES.add("dict of tokens", BatchKind(as_text, itemgetter("features")))
BATCHES.add("Mapping", BatchKind(lambda features: UsersMapping(as_text(features)), itemgetter("features")))
BATCHES.add("object with properties", BatchKind(UsersObject, attrgetter("features")))
BATCHES.add("dataclass", BatchKind(lambda features: Fields(**as_text(features)), attrgetter("features")))
BATCHES.add("tensor subclass", BatchKind(lambda features: features.as_subclass(UsersTensor), unchanged))
