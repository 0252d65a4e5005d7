"""Finds a linear head that scores positions which its cross-entropy then ignores.

Autograd's graph shows that no other gradient comes from the scores, and the loss has counted its targets.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gpustats._core import scalars
from lightning_gpustats._core.clocks import HostClock
from lightning_gpustats._private_api import tensors
from lightning_gpustats._topics.modules.parts import Part

_LOSSES = ("NllLossBackward", "NllLoss2DBackward")
_SOFTMAX = "LogSoftmaxBackward"
_PRODUCTS = ("AddmmBackward", "MmBackward")
_KEEPING_ROWS_APART = (
    *(_SOFTMAX, "ToCopyBackward", "CloneBackward", "SliceBackward"),
    *("ViewBackward", "UnsafeViewBackward", "TransposeBackward", "PermuteBackward"),
)


class Scoring(NamedTuple):
    """A head whose scores get their gradient from one loss alone."""

    head: Part
    nodes: list[Any]
    """From the loss back to the head's own. Do not keep them: they hold the graph."""
    targets: tensors.LossTargets


class TargetCount(NamedTuple):
    head: Part
    targets: int
    counted: Tensor
    """On the host, or on its way there."""

    def ignored(self) -> float:
        """Returns how many targets the loss ignored. Call it once the copy has arrived."""
        with tensors.hidden():
            counted = float(self.counted.item())
        return self.targets - counted if 0 <= counted <= self.targets else 0.0


def find(graph: Sequence[Any], part_of: Callable[[Any], Part]) -> list[Scoring]:
    """Returns the scorings among all the nodes of a backward."""
    losses = [node for node in graph if node.name().startswith(_LOSSES)]
    if not losses:
        return []
    users = Counter(source for node in graph for source, _ in node.next_functions)
    return [scoring for loss in losses if (scoring := _behind(loss, users, part_of))]


def _behind(loss: Any, users: Counter[Any], part_of: Callable[[Any], Part]) -> Scoring | None:
    nodes = [loss]
    node = loss.next_functions[0][0]
    while node is not None and users[node] == 1 and node.name().startswith(_KEEPING_ROWS_APART):
        nodes.append(node)
        node = node.next_functions[0][0]
    if node is None or users[node] > 1 or not node.name().startswith(_PRODUCTS):
        return None
    head = part_of(node)
    targets = tensors.targets_of(loss)
    # With another number of classes, one row of the head serves several targets.
    if targets is None or not head.is_linear or head.kernel[0] != targets.classes:
        return None
    # A softmax over the positions needs them all.
    softmaxes = [each for each in nodes if each.name().startswith(_SOFTMAX)]
    if any(tensors.length_of_softmax(each) != targets.classes for each in softmaxes):
        return None
    return Scoring(head, [each for each in nodes if part_of(each) is not head], targets)


def start_count(scoring: Scoring, device_clock: HostClock) -> TargetCount | None:
    """Starts to read the loss's own count, without waiting for the GPU. None where that cannot be done."""
    counted = scoring.targets.counted
    with tensors.hidden():
        # In half precision, a sum of ones stalls after a few hundred.
        if not scalars.can_read_unseen(counted) or counted.dtype.itemsize < torch.float32.itemsize:
            return None
        if not (counted.is_cpu or scalars.can_follow_copy(counted.device, device_clock)):
            return None
        copy = Tensor.detach(counted).to("cpu", non_blocking=True, copy=True)
    return TargetCount(scoring.head, scoring.targets.number, copy)
