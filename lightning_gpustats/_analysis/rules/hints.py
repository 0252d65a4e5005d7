"""Rules for what is worth trying in a run whose limit is the GPU."""

from lightning_gpustats._analysis import account
from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.rules import pace
from lightning_gpustats._records.phases import COMPUTE
from lightning_gpustats._records.summary import Gpu, Rank, Summary

MAX_HINTS = 3
COMPUTE_SHARE, BUSY_PCT = 0.8, 70.0
PADDING_PCT, OPTIMIZER_SHARE = 20.0, 0.15
MEMORY_SHARE, GOOD_MFU_PCT = 0.25, 40.0
# Before compute capability 8, a capability does not tell whether a card has tensor cores.
_EARLY_TENSOR_CORES = ("V100", "T4", "RTX")


def worth_trying(run: Summary) -> list[Diagnosis]:
    own = run.rank_zero
    gpu = next((gpu for gpu in run.gpus if gpu.uuid == own.gpu), None)
    if gpu is None or not _is_the_limit(run, gpu):
        return []
    found = (_fp32(run), _padding(own), _optimizer(run), _memory(run))
    return [hint for hint in found if hint][:MAX_HINTS]


def _is_the_limit(run: Summary, gpu: Gpu) -> bool:
    own = run.rank_zero
    compute_ms = sum(own.phases_ms.get(phase, 0.0) for phase in COMPUTE) - (own.backward_wait_ms or 0.0)
    return (
        not pace.doubt(run)
        and account.share(run, compute_ms * own.steady_steps / 1000) >= COMPUTE_SHARE
        and (gpu.util_pct or 0.0) >= BUSY_PCT
        and all(finding.code != "gpu_shared" for finding in run.findings)  # The load may be another's.
    )


def _fp32(run: Summary) -> Diagnosis | None:
    own = run.rank_zero
    major, name = int((own.capability or "0").partition(".")[0]), own.gpu_name or "the GPU"
    has_tensor_cores = major >= 8 or any(
        word in _EARLY_TENSOR_CORES for word in name.replace("-", " ").split()
    )
    if own.throughput.dtype != "fp32" or not has_tensor_cores:
        return None
    facts = {"card": name, "has_bf16": major >= 8, "is_plain_loop": run.front_end == "loop"}
    return Diagnosis("fp32_on_tensor_cores", facts)


def _padding(own: Rank) -> Diagnosis | None:
    pct = own.throughput.padding_pct or 0.0
    return Diagnosis("much_padding", {"pct": pct}) if pct >= PADDING_PCT else None


def _optimizer(run: Summary) -> Diagnosis | None:
    if run.settings.get("gradient_clip_val") and "mixed" in str(run.settings.get("precision")):
        return None  # Lightning would raise for a fused one.
    own = run.rank_zero
    name, ms = own.throughput.unfused_optimizer, own.phases_ms.get("optimizer", 0.0)
    if name is None or ms < OPTIMIZER_SHARE * own.step_ms:
        return None
    return Diagnosis("unfused_optimizer", {"name": name, "ms": ms, "step_ms": own.step_ms})


def _memory(run: Summary) -> Diagnosis | None:
    """Of the fullest card. The driver is read now and then, so torch may know of a higher peak."""
    gpus, filled = {gpu.uuid: gpu for gpu in run.gpus}, []
    for rank in run.ranks:
        gpu = gpus.get(rank.gpu or "")
        if rank.out_of_memory or not (gpu and gpu.mem_peak_mib and gpu.mem_usable_mib):
            return None
        filled.append(
            (max(gpu.mem_peak_mib, rank.allocator_mib.get("torch_peak_mib", 0)), gpu.mem_usable_mib)
        )
    peak, usable = max(filled, key=lambda entry: entry[0] / entry[1])
    if peak > MEMORY_SHARE * usable or (run.rank_zero.throughput.mfu_pct or 0.0) >= GOOD_MFU_PCT:
        return None
    return Diagnosis("memory_unused", {"peak_mib": peak, "usable_mib": usable})
