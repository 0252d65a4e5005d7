"""Hints for a run whose limit is its compute. They quote what was measured, and promise no gain."""

from lightning_gpustats._account.claims import Message
from lightning_gpustats._records.cures import Cure, Remedy
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, phrases
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import memory, millis

OPTIMIZER_SHARE = 0.15
MEMORY_SHARE = 0.25
GOOD_MFU_PCT = 40.0
_EARLY_TENSOR_CORES = {"V100", "T4", "RTX"}
"""Before compute capability 8, only its name tells whether a card has tensor cores."""


def _is_gpu_the_limit(run: Summary) -> bool:
    return run.clock == "device" and accounting.is_compute_the_limit(run)


def fp32_on_tensor_cores(run: Summary, context: RuleContext) -> Message | None:
    own = run.rank_zero
    if own.throughput.dtype != "fp32" or not _is_gpu_the_limit(run):
        return None
    card = own.gpu_name or "the GPU"
    if int((own.capability or "0").partition(".")[0]) >= 8:
        cure = f'{context.framework.use_bf16}, or torch.set_float32_matmul_precision("high")'
    elif _EARLY_TENSOR_CORES.intersection(card.replace("-", " ").split()):
        cure = context.framework.use_fp16
    else:
        return None
    return Message(
        f"Matrix products run in fp32, which does not use the tensor cores of {card}.",
        f"Try {cure}, and check the loss.",
    )


def unfused_optimizer(run: Summary, context: RuleContext) -> Message | None:
    if run.settings.get("gradient_clip_val") and "mixed" in str(run.settings.get("precision")):
        return None  # Lightning would raise for a fused one.
    own = run.rank_zero
    name = own.throughput.unfused_optimizer
    ms = own.phases_ms.get("optimizer", 0.0)
    if (
        name is None
        or ms < max(OPTIMIZER_SHARE * own.step_ms, accounting.TOY_LOSS_MS)
        or not accounting.is_compute_the_limit(run)
    ):
        return None
    return Message(
        f"The optimizer takes {millis(ms)} of each {millis(own.step_ms)} step, and is not fused.",
        Cure("Try ", Remedy(f"a fused {name}", f"{name}(..., fused=True)"), "."),
    )


def memory_unused(run: Summary, context: RuleContext) -> Message | None:
    """Goes by the fullest card."""
    if (run.rank_zero.throughput.mfu_pct or 0.0) >= GOOD_MFU_PCT or not _is_gpu_the_limit(run):
        return None
    gpus = {gpu.uuid: gpu for gpu in run.gpus}
    cards = []
    for rank in run.ranks:
        gpu = gpus.get(rank.gpu or "")
        if rank.out_of_memory or not (gpu and gpu.mem_peak_mib and gpu.mem_usable_mib):
            return None
        usable_mib = gpu.mem_peak_mib + run.headroom_mib(gpu)
        cards.append((gpu.mem_peak_mib / usable_mib, gpu.mem_peak_mib, usable_mib))
    share, peak_mib, usable_mib = max(cards, default=(1.0, 0.0, 0.0))
    if share > MEMORY_SHARE:
        return None
    larger = "Try a larger batch, or less accumulation or activation checkpointing, and compare samples/s."
    return Message(
        f"GPU memory peaked at {memory(peak_mib)} of {memory(usable_mib)}.",
        Cure(Remedy("using spare memory", larger + phrases.larger_batch(run))),
    )
