"""The arithmetic of a call of one of torch's linear layers or convolutions. No other part's is known."""

import math

from torch import Tensor

from lightning_gpustats._core import batch_contents
from lightning_gpustats._topics.modules.parts import Part
from lightning_gpustats._util import safe_inspect

FLOPS_OF_ELEMENT = 200
"""To read or write one takes about as long as this many FLOPs of a large matrix product."""
DROPPING_PADDING = ("PackPaddedSequence", "Varlen", "IndexFirstAxis", "NestedTensor")
_DEEPEST = 2

Shape = tuple[int, ...]


def shapes_in(value: object, depth: int = 0) -> list[Shape]:
    """Returns the shapes of the tensors among a call's arguments or results.

    Use it under `tensors.hidden`.
    """
    if safe_inspect.is_a(value, Tensor):
        return [batch_contents.shape_of(value) or ()]
    parts = batch_contents.parts_of(value) if depth < _DEEPEST else ()
    return [shape for part in parts for shape in shapes_in(part, depth + 1)]


def of_call(part: Part, inputs: list[Shape], outputs: list[Shape]) -> float:
    """Returns its FLOPs, with an allowance for the elements that it reads and writes. 0 if not known."""
    if not (part.kernel and inputs and outputs):
        return 0.0
    channels, *for_each_channel = part.kernel
    flops = 2 * math.prod(outputs[0]) * math.prod(for_each_channel)
    elements = math.prod(inputs[0]) + math.prod(outputs[0]) + channels * math.prod(for_each_channel)
    return flops + FLOPS_OF_ELEMENT * elements
