"""Words about compiling, garbage, metrics and debugging."""

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.wording.common import Words, cost
from lightning_gpustats._base.units import count, duration
from lightning_gpustats._records.evidence import SYNC_DIST, Compiles
from lightning_gpustats._records.summary import Summary

_MODES = {
    "anomaly": (
        "Anomaly detection",
        "Remove detect_anomaly=True and torch.autograd.set_detect_anomaly(True)",
    ),
    "launch_blocking": ("CUDA_LAUNCH_BLOCKING=1", "Unset CUDA_LAUNCH_BLOCKING"),
    "profiler": ("torch's profiler", "Give the profiler a schedule of a few steps, or remove it"),
    "cprofile": ("cProfile", "Remove profiler='advanced'"),
}


def recompiling(run: Summary, found: Diagnosis, worst: Compiles) -> Words:
    evidence = f"torch.compile compiled {worst.function} again {count(worst.recompiles, 'time')}"
    evidence += ", then met its limit and runs it uncompiled." if worst.hit_limit else "."
    evidence += f" torch's reason: {worst.reason}." if worst.reason else ""
    if "size" in worst.reason or "stride" in worst.reason:
        return evidence, "Pad batches to a few shapes, or compile with dynamic=True."
    if worst.reason.endswith("changed"):
        return evidence, "Keep that value out of the compiled function, or pass a number as a tensor."
    return (
        evidence,
        "Keep what changes out of the compiled function. TORCH_LOGS=recompiles shows each reason.",
    )


def garbage_collection(run: Summary, found: Diagnosis, full: int, total_s: float, is_explicit: bool) -> Words:
    evidence = f"Python ran {count(full, 'full garbage collection')} in {duration(total_s)}: "
    evidence += f"{cost(run, found.lost_s)}."
    if is_explicit:
        return evidence, "Remove that call of gc.collect(), or make it once an epoch."
    return (
        evidence,
        "Call gc.freeze() after the first step, and raise gc.set_threshold(). Keep big lists in arrays.",
    )


def metrics_heavy(run: Summary, found: Diagnosis, call: str) -> Words:
    if call == SYNC_DIST:
        return (
            f"Reductions across ranks for self.log(sync_dist=True) took {cost(run, found.lost_s)}.",
            "Log those values with on_step=False, on_epoch=True, or without sync_dist.",
        )
    evidence = f"Metrics took {cost(run, found.lost_s)}, most of it in {call}."
    metric, _, method = call.rpartition(".")
    options = run.rank_zero.metric_options.get(metric, ())
    if method == "compute()":
        also = " thresholds=100 moves work to update(), and may cost less." * ("thresholds" in options)
        return evidence, f"Compute it less often, or on fewer samples.{also}"
    also = " validate_args=False spares its checks." * ("validate_args" in options)
    return evidence, f"Update it only every few steps, or only in validation.{also}"


def debug_mode(run: Summary, found: Diagnosis, modes: tuple[str, ...]) -> Words:
    known = [_MODES[mode] for mode in modes if mode in _MODES]
    evidence = f"On for the whole run, slowing every step: {', '.join(name for name, _ in known)}."
    return evidence, " ".join(f"{cure}." for _, cure in known)
