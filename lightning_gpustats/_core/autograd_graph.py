"""A walk back through autograd's graph."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from lightning_gpustats._private_api import tensors


def nodes_behind(losses: Iterable[object]) -> Iterator[Any]:
    """Yields the autograd nodes behind these losses, nearest first."""
    with tensors.hidden():
        waiting = deque(loss.grad_fn for loss in losses if isinstance(loss, Tensor) and loss.grad_fn)
    seen = set(waiting)
    while waiting:
        node = waiting.popleft()
        yield node
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                waiting.append(parent)


def is_leaf(node: Any) -> bool:
    """Tells whether it adds a gradient to a weight, which it has as `variable`."""
    return type(node).__name__ == "AccumulateGrad"
