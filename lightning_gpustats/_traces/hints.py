"""What is worth trying where compute fills much of the GPU's time."""

from math import inf

from lightning_gpustats._records.findings import Hint
from lightning_gpustats._traces.evidence import Evidence

_FEWEST_COMPUTE_SHARE = 0.4
"""Of the total. Below it, faster kernels would change little."""
_FP32_SHARE = 0.2
_ATTENTION_SHARE = 0.1
_ELEMENTWISE_SHARE = 0.2
"""These three are shares of the compute."""
_CARDS_WITHOUT_TENSOR_CORES = ("GTX", "AMD", "Radeon", "Instinct")


def hints_of(file: Evidence) -> tuple[Hint, ...]:
    if file.share(file.figures.compute_ms) < _FEWEST_COMPUTE_SHARE:
        return ()
    hints = (_unfused_attention(file), _fp32_on_tensor_cores(file), _unfused_elementwise(file))
    return tuple(hint for hint in hints if hint)


def _share_of_compute(file: Evidence, ms: float) -> float:
    """Returns its share of the compute, at most 1.

    Kernels on several streams overlap, so their sum may exceed the compute.
    """
    return min(1.0, ms / (file.figures.compute_ms or inf))


def _fp32_on_tensor_cores(file: Evidence) -> Hint | None:
    share = _share_of_compute(file, file.savings.fp32_products_ms)
    card = file.device
    lacks_them = card.compute_major < 7 or any(name in card.name for name in _CARDS_WITHOUT_TENSOR_CORES)
    if share < _FP32_SHARE or lacks_them:
        return None
    precision = "bf16-mixed" if card.compute_major >= 8 else "16-mixed"
    return Hint(
        "fp32_on_tensor_cores",
        f"Matrix products and convolutions in fp32 take {share:.0%} of the compute, "
        "and do not use this GPU's tensor cores.",
        f'Use mixed precision (precision="{precision}", or torch.autocast), and check the loss.',
    )


def _unfused_attention(file: Evidence) -> Hint | None:
    share = _share_of_compute(file, file.savings.unfused_attention_ms)
    if share < _ATTENTION_SHARE:
        return None
    advice = "Use torch.nn.functional.scaled_dot_product_attention, which fuses them."
    if "aten::_scaled_dot_product_attention_math" in file.host_names:
        advice = (
            "Ask scaled_dot_product_attention for a fused kernel with torch.nn.attention.sdpa_kernel, "
            "which says why it chose none."
        )
    evidence = f"Attention runs as separate products and a softmax, which take {share:.0%} of the compute."
    return Hint("unfused_attention", evidence, advice)


def _unfused_elementwise(file: Evidence) -> Hint | None:
    share = _share_of_compute(file, file.savings.fusable_elementwise_ms)
    if share < _ELEMENTWISE_SHARE or file.savings.is_compiled:
        return None
    return Hint(
        "unfused_elementwise",
        f"Elementwise kernels that run one after another take {share:.0%} of the compute.",
        "Compile the model with torch.compile, which fuses them.",
    )
