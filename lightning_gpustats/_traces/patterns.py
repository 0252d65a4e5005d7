"""Measures compute that could be done in a cheaper way."""

import re
from itertools import groupby
from typing import NamedTuple

from lightning_gpustats._traces.costs import Operator, as_ms
from lightning_gpustats._traces.marks import TraceMarks
from lightning_gpustats._traces.recording import Activity, ActivityKind
from lightning_gpustats._traces.work import Work

# Only names that are known to mean fp32 count, so that an unknown kernel never leads to a hint.
_FP32_PRODUCT = re.compile(r"sgemm|scudnn|grad\w*_engine\w*<float|winograd\w*<float|f32f32_f32f32_f32")
_ON_TENSOR_CORES_OR_NARROW = re.compile(r"tensorop|tf32|[sh](?:884|1688|16816)|wmma|half|bf16|fp16|bfloat")
_BATCHED_PRODUCTS = ("aten::bmm", "aten::baddbmm")
_SOFTMAX = ("aten::_softmax", "aten::softmax", "aten::_safe_softmax")
_MOST_OPERATORS_IN_ATTENTION = 14
"""Two products and a softmax, with scaling, masking, casts, dropout and copies between them."""


class Savings(NamedTuple):
    fp32_products_ms: float
    unfused_attention_ms: float
    fusable_elementwise_ms: float
    is_compiled: bool


class _Launched(NamedTuple):
    operator: str
    activities: list[Activity]


def measure(work: Work, marks: TraceMarks, launchers: list[Operator | None]) -> Savings:
    attention = _unfused_attention(work, launchers)
    return Savings(
        fp32_products_ms=as_ms(_fp32_products(work)),
        unfused_attention_ms=as_ms(sum(kernel.duration for kernel in attention)),
        fusable_elementwise_ms=as_ms(_fusable_elementwise(work, marks, attention)),
        is_compiled=any(kernel.name.startswith("triton_") for kernel in work.kernels),
    )


def _fp32_products(work: Work) -> float:
    """Returns the time of matrix products and convolutions that run in fp32, without tensor cores."""
    plain = {
        name
        for name in {kernel.name for kernel in work.kernels}
        if _FP32_PRODUCT.search(name[:1000]) and not _ON_TENSOR_CORES_OR_NARROW.search(name)
    }
    return sum(kernel.duration for kernel in work.kernels if kernel.name in plain)


def _unfused_attention(work: Work, launchers: list[Operator | None]) -> list[Activity]:
    """Returns the kernels from a batched product, over a softmax, to the next batched product."""
    if not any(operator and operator.name in _SOFTMAX for operator in launchers):
        return []
    pairs = (
        pair for pair in zip(launchers, work.activities, strict=True) if pair[1].kind is ActivityKind.KERNEL
    )
    found: list[Activity] = []
    since_product: list[_Launched] = []
    for operator, group in groupby(pairs, key=lambda pair: pair[0]):
        launched = _Launched(operator.name if operator else "", [activity for _, activity in group])
        if launched.operator not in _BATCHED_PRODUCTS:
            if 0 < len(since_product) < _MOST_OPERATORS_IN_ATTENTION:
                since_product.append(launched)
            else:
                since_product = []
        elif any(each.operator in _SOFTMAX for each in since_product):
            for each in (*since_product, launched):
                found += each.activities
            since_product = []
        else:
            since_product = [launched]
    return found


def _fusable_elementwise(work: Work, marks: TraceMarks, attention: list[Activity]) -> float:
    """Returns the time of elementwise kernels that directly follow or precede another.

    Those of the optimizer are left out, since compiling the model does not reach them.
    """
    in_attention = set(map(id, attention))

    def is_fusable(kernel: Activity) -> bool:
        if "elementwise_kernel" not in kernel.name or id(kernel) in in_attention:
            return False
        return not (kernel.launch and marks.is_in_optimizer(kernel.launch.middle))

    total = 0.0
    for fusable, group in groupby(
        (each for each in work.kernels if each.kind is ActivityKind.KERNEL), is_fusable
    ):
        durations = [kernel.duration for kernel in group]
        if fusable and len(durations) > 1:
            total += sum(durations)
    return total
