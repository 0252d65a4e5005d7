"""The finding that the job has stopped moving."""

from lightning_gpustats._account.claims import Claim, Inconclusive, Message
from lightning_gpustats._records.findings import Finding
from lightning_gpustats._records.hangs import Hang, Mismatch
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import blame
from lightning_gpustats._topics.hangs import grouping, pairing, table
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import duration

_CURES = {
    grouping.SILENT: "Read that rank's log, and dmesg for OOM kills and Xid errors: it is dead or frozen.",
    grouping.WORKER_DIED: "Check dmesg for OOM kills, and the size of /dev/shm. num_workers=0 shows a crash.",
    grouping.WORKER_SPINS: "Look for a loop at that line that never ends for some sample, and bound it.",
    grouping.WORKER: (
        "Look at what the worker waits for: a lock, a disk or a server. Give that call a timeout. "
        "A forked worker lacks its parent's threads, so open any client or pool in each worker."
    ),
    grouping.FULL_PIPE: (
        "The child writes to a pipe that this process does not read, most often its stderr. Read it while "
        "you wait, as communicate() does, or send it to a file or to subprocess.DEVNULL."
    ),
    grouping.BUSY: "Look at what that line waits for, or why its loop goes on. gpustats.json has the stack.",
}
_CURE_WHERE_ALL_WAIT = (
    "Check the network, with NCCL_DEBUG=INFO, and the collectives' order: every rank waits."
)
_MAKE_THE_SAME_CALLS = "Make that call on every rank, or on none."
_CURE_FOR_A_MISMATCH = (
    "Make the same collectives, in the same order, on every rank. Look for one under an `if` that depends on "
    "the rank or the data. TORCH_DISTRIBUTED_DEBUG=DETAIL raises at the first that differs."
)
_MOST_LISTED = 3


def hang(run: Summary, context: RuleContext) -> Claim | None:
    found = run.hang
    if not (found and found.groups):
        return None
    return Claim(
        _words(found),
        lost_s=found.still_s,
        rank=found.odd_rank,
        phase=found.groups[0].phase,
        step=found.step,
        where=found.places[: blame.MOST_PLACES],
    )


def _words(hang: Hang) -> Message:
    first, *others = hang.groups
    at_step = "" if hang.step is None else f" at step {hang.step}"
    evidence = f"No progress for {duration(hang.still_s)}{at_step}."
    if hang.is_working:
        evidence += " It still computes or does I/O, so it may only be slow."
    mismatch = hang.mismatch
    if mismatch and mismatch.kind == pairing.SKIPPED_BACKWARD:
        return Message(
            f"{evidence} Rank {mismatch.ranks} made {mismatch.backwards:,} backward passes in "
            f"{mismatch.batches:,} batches, and the others wait for those that it skipped.",
            "Skip a batch on all ranks or on none: agree on it with an all_reduce first, "
            "or run backward on a loss times 0.",
        )
    if first.doing == grouping.GPU_STUCK:
        return _about_stuck_gpu(evidence, hang)
    if hang.batches and first.doing not in (grouping.SILENT, grouping.WORKER_DIED, grouping.FULL_PIPE):
        lengths = [f"{batches:,} on rank {ranks}" for ranks, batches in hang.batches.items()]
        evidence += f" Ranks have different numbers of batches: {'; '.join(lengths[:_MOST_LISTED])}."
        return Message(evidence, "Give every rank the same number.")
    if others and first.doing in (grouping.SYNC_DIST, grouping.COLLECTIVE) and _is_suspect(hang):
        advice = _MAKE_THE_SAME_CALLS
        if first.doing == grouping.SYNC_DIST:
            advice += " For one rank's value, drop sync_dist."
        evidence += f" Rank {first.ranks} is in a collective that the others skipped."
        return Message(evidence + _about_collectives(hang), advice)
    if mismatch:
        return Message(evidence + _about_mismatch(mismatch) + _about_collectives(hang), _CURE_FOR_A_MISMATCH)
    if first.doing == grouping.SILENT:
        evidence += f" Rank {first.ranks} {first.doing}."
    elif first.doing in (grouping.WORKER_DIED, grouping.FULL_PIPE):
        evidence += f" Rank {first.ranks}: {first.doing}."
    elif first.doing not in grouping.OWN_FAULTS:
        evidence += _about_collectives(hang)
        if _about_collectives(hang) or len({group.place for group in hang.groups if group.place}) > 1:
            return Message(evidence, _CURE_FOR_A_MISMATCH)
    return Message(evidence, _CURES.get(first.doing, _CURE_WHERE_ALL_WAIT))


def _about_stuck_gpu(evidence: str, hang: Hang) -> Message:
    stuck = hang.groups[0]
    advice = (
        "Run with CUDA_LAUNCH_BLOCKING=1, so that the host stops at the line whose kernel does not end. "
        "Check dmesg for Xid errors."
    )
    if sum(group.count for group in hang.groups) == 1:
        queuer = stuck.phase or "that step"
        return Message(
            f"{evidence} The GPU is stuck in work that {queuer} queued, unless that work takes so long.",
            advice,
        )
    evidence += f" The GPU of rank {table.short(stuck.ranks)} is stuck in a kernel or a collective"
    return Message(
        f"{evidence} that {stuck.phase} queued.", f"{advice} NCCL_DEBUG=INFO tells of the network."
    )


def _is_suspect(hang: Hang) -> bool:
    """Tells whether the first group's collective is the odd one, as far as anything tells."""
    first, second, *_ = hang.groups
    if hang.mismatch and hang.mismatch.ranks:
        return hang.mismatch.kind == pairing.EXTRA_COLLECTIVE
    return (first.doing, first.count) != (second.doing, second.count)


def _about_mismatch(mismatch: Mismatch) -> str:
    if not mismatch.ranks:
        return " The ranks' collectives may not pair up, and nothing shows which rank is at fault."
    more_or_fewer = "more" if mismatch.kind == pairing.EXTRA_COLLECTIVE else "fewer"
    text = f" Rank {mismatch.ranks} started {more_or_fewer} collectives than the others"
    return (
        f"{text}." if mismatch.batch is None else f"{text}, and than usual, in its batch {mismatch.batch:,}."
    )


def _about_collectives(hang: Hang) -> str:
    """Words the counts and kinds of collectives, where the ranks differ.

    It begins with a space, or is empty.
    """
    text = ""
    counted = [group for group in hang.groups if group.collectives is not None]
    if len({group.collectives for group in counted}) > 1:
        counts = [f"{group.collectives:,} on rank {table.short(group.ranks)}" for group in counted]
        text += f" Collectives started: {'; '.join(counts[:_MOST_LISTED])}."
    if hang.operations:
        kinds = [f"{name} on rank {table.short(ranks)}" for ranks, name in hang.operations.items()]
        text += f" The first that does not match is {', but '.join(kinds[:_MOST_LISTED])}."
    return text


def past_hangs(run: Summary) -> list[Finding]:
    """Returns those after which progress resumed, as warnings."""
    return list(map(_as_warning, run.past_hangs))


def _as_warning(past: Hang) -> Finding:
    at_step = "" if past.step is None else f" at step {past.step}"
    evidence = f"It made no progress for {duration(past.still_s)}{at_step}, and then went on."
    return Finding("hang", evidence, "", step=past.step, where=past.places[:1])


def standing_still(run: Summary, context: RuleContext) -> Inconclusive | None:
    return Inconclusive(run.standstill.reason, where=run.standstill.places) if run.standstill else None
