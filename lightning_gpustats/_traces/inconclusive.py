"""What a trace cannot tell, and what its figures leave out."""

from collections.abc import Iterator

from lightning_gpustats._traces.evidence import Evidence
from lightning_gpustats._traces.rules import LARGE, part_of_total
from lightning_gpustats._util.units import count, millis

_FEWEST_KERNELS = 20
_LEAST_BUSY_MS = 1.0
_MISSING_SHARE = 0.1
_LONGEST_NAME = 60


def against_any_verdict(file: Evidence) -> str | None:
    """Returns why no rule may be applied to this file."""
    if not file.kernel_count:
        if file.missing.has_launches:
            return "the trace has launches but no kernels, so the profiler failed to record the GPU"
        return "the trace has no GPU kernels"
    busy_ms = (file.figures.total_ms or 0.0) - (file.figures.idle_ms or 0.0)
    if not busy_ms or (file.kernel_count < _FEWEST_KERNELS and busy_ms < _LEAST_BUSY_MS):
        return f"the trace has only {count(file.kernel_count, 'kernel')}, and under 1 ms of GPU work"
    if file.absurd:
        length = millis((file.absurd.end - file.absurd.start) / 1000)
        return (
            f"one event ({file.absurd.name[:_LONGEST_NAME]}) claims to last {length}, far beyond the rest "
            "of the trace, so its times cannot be trusted"
        )
    if file.share(file.missing.long_queued_ms) >= _MISSING_SHARE:
        return (
            f"the GPU seems idle for {part_of_total(file, file.missing.long_queued_ms)} while launched work "
            "was waiting, so the trace is incomplete, or another process used the GPU"
        )
    if file.missing.launches_share >= _MISSING_SHARE:
        return f"the trace is incomplete, as {file.missing.launches_share:.0%} of its launches have no kernel"
    return None


def against_health(file: Evidence) -> str | None:
    """Returns why a file without findings may still not be called healthy."""
    wait_ms = file.start.only_loader_wait_ms
    if wait_ms >= LARGE * (wait_ms + (file.figures.total_ms or 0.0)):
        return (
            f"the only batch took {millis(wait_ms)} to load, before any GPU work, "
            "and only more steps would show whether each does"
        )
    return None


def not_measured(file: Evidence) -> Iterator[str]:
    """Yields sentences on what was left out. Few have figures, so that ranks can share them."""
    if file.earlier_count:
        yield "GPU work whose launch is not in the trace, such as that of an earlier step, is left out."
    if file.impossible_count:
        yield "Events with impossible times are left out."
    if file.share(file.start.lead_in_ms) >= LARGE:
        yield f"The total leaves out {millis(file.start.lead_in_ms)} of host work before the first launch."
    if file.device_count > 1:
        yield f"{file.device_count} GPUs share this trace. Time counts as busy while any of them works."
    if file.kernel_count and not file.figures.operators:
        yield "The trace ties no kernel to an operator."
    elif file.share(file.figures.without_operator_ms) >= LARGE:
        yield "Much of the work has no operator, as in a CUDA graph. It is listed only under its kernels."
