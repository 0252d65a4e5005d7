"""The losses that one file can show by itself. Each rule has its thresholds and its words beside it."""

from lightning_gpustats._account.claims import Claim, Inconclusive, Message, Seconds, spread
from lightning_gpustats._records.trace import LAUNCH, LOADER, OTHER_HOST, PAGEABLE_COPY, SETUP, SYNC, UNKNOWN
from lightning_gpustats._traces import names
from lightning_gpustats._traces.evidence import Evidence
from lightning_gpustats._traces.gaps import COMPILING
from lightning_gpustats._util.units import count, millis

# The labels of a trace's account are these three, and the causes of its idle time.
COMPUTE = "compute"
COMMUNICATION = "communication"
COPIES = "copies"

LARGE = 0.2
"""Of the total time. Where noise could make a smaller figure, a rule asks for this much."""
PROFILERS_SHARE = 0.15
"""The profiler slows each launch, and may by itself idle the GPU for this share of the time."""
_HOSTS_CAUSES = (SYNC, SETUP, LAUNCH, OTHER_HOST, PAGEABLE_COPY)
_SLOW_START_SHARE = 0.25
_MOST_WORK_BEFORE_SETUP = 2 / 3
_FIRST_STEP_FACTOR = 3
_LONGEST_NAME = 70

_UNLESS = " Do not, if it is a stream that is not split among workers, or calls the model."
_SYNC_NAMES = {
    "aten::_local_scalar_dense": ".item(), or a test of a tensor's value",
    "aten::item": ".item(), or a test of a tensor's value",
    "aten::nonzero": "nonzero(), or indexing with a mask",
    "aten::copy_": "a blocking copy, such as .cpu() or .to(device)",
}


def seconds_of(file: Evidence) -> dict[str, float]:
    figures = file.figures
    busy_ms = {COMPUTE: figures.compute_ms, COMMUNICATION: figures.communication_ms, COPIES: figures.copy_ms}
    return {label: (ms or 0.0) / 1000 for label, ms in (busy_ms | figures.idle_by_cause_ms).items()}


def _left_of(left: Seconds, *labels: str) -> dict[str, float]:
    return {label: left[label] for label in labels if left.get(label, 0.0) > 0}


def part_of_total(file: Evidence, ms: float) -> str:
    """Words a share, as in "12.0 ms of 40.0 ms (30%)"."""
    return f"{millis(ms)} of {millis(file.figures.total_ms or 0.0)} ({file.share(ms):.0%})"


def slow_start(file: Evidence, left: Seconds) -> Claim | None:
    setup = file.idle_from(SETUP)
    start = file.start
    first_step_excess_ms = start.first_step_idle_ms - start.usual_step_idle_ms
    is_setup_early = start.work_before_setup_share <= _MOST_WORK_BEFORE_SETUP
    do_later_steps_idle_too = start.usual_step_idle_ms * _FIRST_STEP_FACTOR > start.first_step_idle_ms
    if do_later_steps_idle_too:
        return None
    if file.share(setup.ms) >= _SLOW_START_SHARE and is_setup_early:
        lost_ms = setup.ms
        evidence = (
            f"The GPU was idle for {part_of_total(file, lost_ms)} while the host allocated memory, loaded "
            f"kernels or compiled{_above_all(setup.culprit)}. That died down, so it is the run's warm-up."
        )
    elif file.share(first_step_excess_ms) >= _SLOW_START_SHARE:
        lost_ms = first_step_excess_ms
        evidence = (
            f"The GPU waited {millis(start.first_step_idle_ms)} for the host in the first step, and "
            f"{millis(start.usual_step_idle_ms)} in a later one. So the trace holds a warm-up."
        )
    else:
        return None
    advice = "Record later steps, with torch.profiler.schedule(wait=5, warmup=2, active=3)."
    seconds = spread(lost_ms / 1000, _left_of(left, SETUP))
    seconds |= spread(
        lost_ms / 1000 - sum(seconds.values()), _left_of(left, SYNC, LAUNCH, OTHER_HOST, LOADER)
    )
    return Claim(Message(evidence, advice), seconds, phase="warmup", where=setup.where)


def input_bound(file: Evidence, left: Seconds) -> Claim | None:
    seconds = _left_of(left, LOADER)
    if not seconds:
        return None
    lost_ms = 1000 * seconds[LOADER]
    evidence = f"The GPU was idle for {part_of_total(file, lost_ms)} while the host waited for batches."
    if _loads_without_workers(file):
        evidence += " The DataLoader has no workers."
    where = file.idle_from(LOADER).where
    return Claim(Message(evidence, _loader_cure(file)), seconds, phase="data", where=where)


def _loads_without_workers(file: Evidence) -> bool:
    return any(map(names.has_no_workers, file.host_names)) and not _loads_with_workers(file)


def _loads_with_workers(file: Evidence) -> bool:
    return any(map(names.has_workers, file.host_names))


def _loader_cure(file: Evidence) -> str:
    if _loads_without_workers(file):
        return "Set the DataLoader's num_workers (now 0) to the number of free cores." + _UNLESS
    if _loads_with_workers(file):
        return "Raise the DataLoader's num_workers, as far as there are free cores." + _UNLESS
    return "Load the batches ahead of the step, as a DataLoader with num_workers does." + _UNLESS


def transfer_bound(file: Evidence, left: Seconds) -> Claim | None:
    staging = file.idle_from(PAGEABLE_COPY)
    lost_ms = sum(file.transfers_ms.values()) + staging.ms
    if not file.transfers_ms:
        return None
    evidence = (
        f"Copies between the host and the GPU took {part_of_total(file, lost_ms)}, with no kernel running. "
        f"The costliest kind is {_shortened(_costliest_copy(file))}."
    )
    seconds = {COPIES: sum(file.transfers_ms.values()) / 1000, PAGEABLE_COPY: staging.ms / 1000}
    return Claim(Message(evidence, _transfer_cure(file)), seconds, phase="transfer", where=staging.where)


def _costliest_copy(file: Evidence) -> str:
    return max(file.transfers_ms, key=file.transfers_ms.__getitem__, default="")


def _transfer_cure(file: Evidence) -> str:
    copy = _costliest_copy(file)
    if names.is_to_host(copy):
        return "Keep results on the GPU, and copy back only what you need."
    if names.is_pageable(copy):
        return "Set pin_memory=True on the DataLoader, so that .to(device, non_blocking=True) need not wait."
    return "Send fewer bytes, such as uint8 images that are converted on the GPU."


def cost_of_profiling(file: Evidence, left: Seconds) -> Inconclusive:
    launching_ms = file.idle_from(LAUNCH).ms
    text = (
        f"the GPU waited for launches for {part_of_total(file, launching_ms)}, "
        "much of which may be the profiler's own cost"
    )
    return Inconclusive(text, {LAUNCH: PROFILERS_SHARE * (file.figures.total_ms or 0.0) / 1000})


def gpu_underused(file: Evidence, left: Seconds) -> Claim | None:
    seconds = _left_of(left, *_HOSTS_CAUSES)
    if not seconds:
        return None
    cause = max(seconds, key=seconds.__getitem__)
    reason, advice = explain_idle(file, cause)
    evidence = (
        f"The GPU waited for the host for {part_of_total(file, 1000 * sum(seconds.values()))}. "
        f"Of that, {millis(1000 * seconds[cause])} {reason}."
    )
    return Claim(Message(evidence, advice), seconds, where=file.idle_from(cause).where)


def idle_without_launches(file: Evidence, left: Seconds) -> Inconclusive:
    idle = part_of_total(file, file.idle_from(UNKNOWN).ms)
    return Inconclusive(
        f"the GPU was idle for {idle}, and the trace has no launch calls", _left_of(left, UNKNOWN)
    )


def unexplained_collectives(file: Evidence, left: Seconds) -> Inconclusive:
    text = (
        f"collectives took {part_of_total(file, file.figures.communication_ms or 0.0)}, "
        "but neither one late rank nor the transfers explain that"
    )
    return Inconclusive(text, _left_of(left, COMMUNICATION))


def explain_idle(file: Evidence, cause: str) -> tuple[str, str]:
    """Words that follow an amount of idle time with this cause, and its cure."""
    culprit = file.idle_from(cause).culprit
    if cause == LOADER:
        return "went to waiting for batches", _loader_cure(file)
    if cause == PAGEABLE_COPY:
        return "went to copying pageable memory", _transfer_cure(file)
    if cause == SYNC:
        return (
            f"followed a GPU sync{_above_all(_SYNC_NAMES.get(culprit, culprit))}",
            "Take the sync out of the step, so that the host can run ahead of the GPU.",
        )
    if cause == SETUP and culprit == COMPILING:
        return "went to compiling", "Stop the recompiling, whose reasons TORCH_LOGS=recompiles prints."
    if cause == SETUP and names.is_setup(culprit):
        return (
            f"went to allocating and freeing{_above_all(culprit)}",
            "Let torch reuse its memory: keep torch.cuda.empty_cache() and new shapes out of the step.",
        )
    if cause == SETUP:
        return (
            f"went to slow calls of the driver{_above_all(culprit)}",
            "Record later steps, since a kernel's first launch also loads it.",
        )
    if cause == OTHER_HOST:
        return (
            f"went to long stretches of work on the host{_above_all(culprit)}",
            "Move that work out of the step, such as into the DataLoader's workers.",
        )
    return _explain_launching(file)


def _explain_launching(file: Evidence) -> tuple[str, str]:
    mean_us = 1000 * (file.figures.compute_ms or 0.0) / file.kernel_count
    reason = (
        f"went to launching {count(file.kernel_count, 'kernel')} one by one, "
        f"which compute for {mean_us:,.0f} microseconds on average"
    )
    is_training = any(name.startswith(names.OPTIMIZER_STEP) for name in file.host_names)
    if is_training or file.collectives or file.uses_graphs:
        return reason, "Raise the batch size, so that each launch gives the GPU more work."
    return reason, 'Compile the model with torch.compile(mode="reduce-overhead"), to launch kernels in bulk.'


def _above_all(culprit: str) -> str:
    return f", above all in {_shortened(culprit)}" if culprit else ""


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."
