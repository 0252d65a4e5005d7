"""The words for hints. They quote what was measured, and promise no gain."""

from lightning_gpustats._analysis.wording.common import Words
from lightning_gpustats._base.units import memory, millis


def fp32_on_tensor_cores(card: str, has_bf16: bool, is_plain_loop: bool) -> Words:
    if has_bf16:
        mixed = 'torch.autocast("cuda", torch.bfloat16)' if is_plain_loop else 'precision="bf16-mixed"'
        cure = f'{mixed}, or torch.set_float32_matmul_precision("high")'
    else:
        cure = 'torch.autocast("cuda") with a GradScaler' if is_plain_loop else 'precision="16-mixed"'
    return (
        f"Matrix products run in fp32, which does not use the tensor cores of {card}.",
        f"Try {cure}, and check the loss.",
    )


def much_padding(pct: float) -> Words:
    return f"{pct:.0f}% of positions are padding.", "Group samples by length, or pack them."


def unfused_optimizer(name: str, ms: float, step_ms: float) -> Words:
    return (
        f"The optimizer takes {millis(ms)} of each {millis(step_ms)} step, and is not fused.",
        f"Try {name}(..., fused=True).",
    )


def memory_unused(peak_mib: float, usable_mib: float) -> Words:
    return (
        f"GPU memory peaked at {memory(peak_mib)} of {memory(usable_mib)}.",
        "Try a larger batch, or less accumulation or activation checkpointing, and compare samples/s.",
    )
