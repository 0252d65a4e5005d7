"""Finds a tensor whose autograd graph goes on from step to step. It keeps no node alive."""

import heapq
from typing import Any, NamedTuple

import torch

from lightning_gpustats._private_api.tensors import birth_of
from lightning_gpustats._util import safe_inspect
from lightning_gpustats._util.signals import ignoring

_MOST_NODES = 1000
_LOOKS_TO_BE_SURE = 2


class _Followed(NamedTuple):
    birth: int
    """Of its last node."""
    looks: int
    """For how many in a row the graph has grown."""


def node_of(value: object) -> Any:
    """Returns the autograd node behind a tensor, or None."""
    if type(value) is torch.Tensor:
        with ignoring(RuntimeError):  # Some views refuse to tell, once their base has changed in place.
            return value.grad_fn
    return None


def is_node(value: object) -> bool:
    kind = type(value)
    return safe_inspect.declares(kind, "next_functions") and safe_inspect.declares(kind, "register_prehook")


class GrowingGraphs:
    def __init__(self) -> None:
        self._followed: dict[str, _Followed] = {}

    def look(self, nodes: dict[str, Any]) -> str | None:
        """Takes the last node behind each name. Returns a name whose graph keeps growing."""
        followed = {}
        for name, node in nodes.items():
            birth = birth_of(node)
            before = self._followed.get(name, _Followed(birth, 0))
            has_grown = birth > before.birth and _descends_from(node, before.birth)
            if has_grown is None:
                followed[name] = _Followed(birth, before.looks)
            else:
                followed[name] = _Followed(birth, before.looks + 1 if has_grown else 0)
        self._followed = followed
        return next((name for name, graph in followed.items() if graph.looks >= _LOOKS_TO_BE_SURE), None)


def _descends_from(node: Any, ancestor: int) -> bool | None:
    """Tells whether the node that was born as `ancestor` lies behind this one.

    None: the search was cut short.
    """
    oldest_first = [(birth_of(node), node)]
    seen = set()
    for _ in range(_MOST_NODES):
        if not oldest_first:
            return False
        _, oldest = heapq.heappop(oldest_first)
        for parent, _ in oldest.next_functions:
            birth = -1 if parent is None else birth_of(parent)
            if birth == ancestor:
                return True
            if birth > ancestor and birth not in seen:
                seen.add(birth)
                heapq.heappush(oldest_first, (birth, parent))
    return None
