"""Model FLOPs of one operator. A multiply and an add are two.

Attention counts the whole square, causal or not, and its backward as twice its forward (PaLM's convention).
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

# By name, the place of the left-hand matrix among the arguments.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "matmul", "linear", "_scaled_mm", "_int_mm"), 0),
    **dict.fromkeys(("addmm", "addmm_", "addmv", "addmv_", "baddbmm", "baddbmm_", "_addmm_activation"), 1),
}
_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention")
_HEAVY = re.compile(
    r"^(?!_thnn_fused).*(mm(_|$)|matmul|linear(_|$)|conv(?!ert)|attention|transformer|rnn|lstm|gru"
    r"|einsum|tensordot|multi_dot|cdist|euclidean_dist)"
)
# A library that is not among these may do anything in an operator.
_KNOWN_LIBRARIES = re.compile(r"aten|prims?|_?c10d\w*|_dtensor|fsdp|profiler|inductor\w*|torchvision")


def is_heavy(library: str, name: str) -> bool:
    return name in _PRODUCTS or bool(_HEAVY.match(name)) or not _KNOWN_LIBRARIES.fullmatch(library)


def flops_of(name: str, args: Sequence[Any], result: Any) -> tuple[int, Tensor] | None:
    """Returns an aten operator's FLOPs, and the operand whose dtype it ran in.

    None where there is no formula.
    """
    if name in _PRODUCTS:
        left = args[_PRODUCTS[name]]
        return 2 * result.numel() * left.shape[-1], left
    if name in ("convolution", "_convolution"):
        source, weight = args[:2]
        is_transposed = args[6]
        return _convolution(source if is_transposed else result, weight), weight
    if name == "convolution_backward":
        result, source, weight = args[:3]
        is_transposed = args[7]
        gradients = sum(args[10][:2])  # Whether the source wants one, and whether the weight does.
        return gradients * _convolution(source if is_transposed else result, weight), weight
    if _ATTENTION.match(name):
        is_backward = name.endswith("_backward")
        query, key, value = args[1:4] if is_backward else args[:3]
        scores = math.prod(query.shape[:-1]) * key.shape[-2]
        return (4 if is_backward else 2) * scores * (query.shape[-1] + value.shape[-1]), query
    return None


def _convolution(positions: Tensor, weight: Tensor) -> int:
    """Returns a convolution's FLOPs. The weight's second dimension is that of one group."""
    return 2 * positions.numel() * math.prod(weight.shape[1:])
