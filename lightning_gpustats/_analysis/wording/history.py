"""Words about the run over time."""

from lightning_gpustats._analysis import hangs
from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.wording.common import Words, cost
from lightning_gpustats._base.units import count as counted
from lightning_gpustats._base.units import duration, memory, millis
from lightning_gpustats._records.summary import Hang, Summary

_HANG_CURES = {
    hangs.SILENT: "That process is dead or frozen: read its log, and dmesg for OOM kills and Xid errors.",
    hangs.WORKER_DIED: "Check dmesg for OOM kills, and the size of /dev/shm. num_workers=0 shows a crash.",
    hangs.WORKER: "Look at what the worker waits for: a lock, a disk or a server. Give that call a timeout.",
    hangs.BUSY: "Look at what that line waits for. gpustats.json has the whole stack.",
}
_CHANGES = {
    "sm_clock_mhz": "the GPU's clock fell from {} to {} MHz",
    "gpu_processes": "the processes on the card went from {} to {}",
    "mem_used_mib": "GPU memory rose from {} to {}",
    "host_mib": "host memory rose from {} to {}",
}


def hang(run: Summary, found: Diagnosis, hang: Hang, was_skipped: bool) -> Words:
    first = hang.groups[0]
    evidence = (
        f"No progress for {duration(hang.still_s)}{'' if hang.step is None else f' at step {hang.step}'}."
    )
    if hang.batches:
        counts = "; ".join(
            f"{batches:,} on rank {ranks}" for ranks, batches in list(hang.batches.items())[:3]
        )
        return (
            f"{evidence} Ranks have different numbers of batches: {counts}.",
            "Give every rank the same number.",
        )
    if was_skipped:
        advice = "Make that call on every rank, or on none."
        advice += " For one rank's value, drop sync_dist." if first.doing == hangs.SYNC_DIST else ""
        return f"{evidence} Rank {first.ranks} is in a collective that the others skipped.", advice
    if first.doing in (hangs.SILENT, hangs.WORKER_DIED):
        evidence += f" Rank {first.ranks}{' ' if first.doing == hangs.SILENT else ': '}{first.doing}."
    everyone = "Every rank waits: check the network, with NCCL_DEBUG=INFO, and the collectives' order."
    return evidence, _HANG_CURES.get(first.doing, everyone)


def stalls(
    run: Summary,
    found: Diagnosis,
    count: int,
    steps: list[int],
    every_steps: float | None = None,
    every_s: float | None = None,
    hook: str = "",
    is_collecting: bool = False,
) -> Words:
    when = f", at step {', '.join(map(str, steps[:4]))}{' ...' if count > 4 else ''}" if steps else ""
    period = f" They come every {every_steps:.0f} steps." if every_steps else ""
    period = period or (f" They come every {duration(every_s)}." if every_s else "")
    usual = f" The usual step takes {millis(ms)}." if (ms := run.rank_zero.step_median_ms) else ""
    evidence = f"{counted(count, 'stall')} in {hook or found.phase} took {cost(run, found.lost_s)}"
    evidence += f"{when}.{period}{usual}"
    if is_collecting:
        return (
            f"{evidence} The time went in Python's full garbage collection.",
            "If it recurs in a longer run, call gc.freeze() after the first step.",
        )
    if found.phase == "data":
        return (
            evidence,
            "Find what those batches wait for, such as a new shard or a cold disk, and fetch it ahead.",
        )
    if found.where or hook:
        return evidence, "Make that work cheaper or rarer, or move it off the training thread."
    return evidence, "Look at what happens in those steps, and at what else runs on the machine then."


def slowdown(
    run: Summary,
    found: Diagnosis,
    before_ms: float,
    after_ms: float,
    is_gradual: bool,
    starved_ms: float | None,
    growth_ms: float,
    changes: dict[str, tuple[float, float]],
) -> Words:
    how = f"{'little by little from' if is_gradual else 'at'} step {found.step}"
    evidence = f"The step went from {millis(before_ms)} to {millis(after_ms)}, {how}: "
    evidence += f"{found.phase} grew by {millis(growth_ms)}."
    notes = [
        _CHANGES[name].format(*(memory(value) if name.endswith("_mib") else round(value) for value in both))
        for name, both in changes.items()
    ]
    evidence += f" With it, {', and '.join(notes)}." if notes else ""
    if starved_ms:
        evidence += f" Each step now waits {millis(starved_ms)} longer for a free core."
        return (
            evidence,
            "See in top what else runs here, or what a VM's host takes (st). Give the run its own cores.",
        )
    if "gpu_processes" in changes:
        return evidence, "See with nvidia-smi who joined the card, and give this run one of its own."
    if "sm_clock_mhz" in changes:
        return evidence, "Check the card's cooling and power limit."
    if owner := run.rank_zero.memory.graph_owner:
        return (
            f"{evidence} The autograd graph behind {owner} grows with each step.",
            f"detach() {owner} after each step.",
        )
    if found.phase == "backward" and is_gradual:
        return (
            evidence,
            "A graph that goes on from step to step does this: detach() the state that you carry over.",
        )
    if is_gradual:
        return (
            evidence,
            f"Look in {found.phase} for work on something that grows with each step, such as a list.",
        )
    return (
        evidence,
        f"Look at what changed in {found.phase} at that step: a schedule, the data or the machine's load.",
    )
