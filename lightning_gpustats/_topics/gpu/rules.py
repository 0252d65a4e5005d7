"""What the GPU's readings leave inconclusive, and what they do not measure."""

from lightning_gpustats._account.claims import Inconclusive
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting
from lightning_gpustats._topics.rule import RuleContext


def low_utilization(run: Summary, context: RuleContext) -> Inconclusive | None:
    """Keeps a run from being called healthy where its utilization was low, though that proves nothing."""
    read = [gpu.any_util_pct for gpu, _ in accounting.cards_in_use(run) if gpu.any_util_pct is not None]
    if not read or max(read) > accounting.SURELY_IDLE_PCT or accounting.sure_util_pct(run) is not None:
        return None
    when = "too seldom, or just after an epoch's start or a pause"
    return Inconclusive(f"utilization was only {max(read):.0f}%, but was read {when}", needs_trace=True)


def steady_utilization(run: Summary, context: RuleContext) -> str | None:
    is_lacking = run.gpus and run.clock == "device" and not any(gpu.util_readings for gpu in run.gpus)
    return "utilization in steady steps" if is_lacking else None


def other_processes(run: Summary, context: RuleContext) -> str | None:
    is_lacking = run.gpus and run.settings.get("backend") == "nvidia-smi"
    return "other processes on the GPU (it takes NVML)" if is_lacking else None
