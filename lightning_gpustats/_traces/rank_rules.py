"""The findings that concern the whole job: a straggler, and communication."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from lightning_gpustats._account.claims import Claim, Message
from lightning_gpustats._records.findings import NOTABLE_SHARE
from lightning_gpustats._records.trace import QUEUED, UNKNOWN
from lightning_gpustats._traces import names, rules, waiting
from lightning_gpustats._traces.evidence import Evidence
from lightning_gpustats._traces.rules import COMMUNICATION, LARGE, part_of_total
from lightning_gpustats._traces.waiting import Waits
from lightning_gpustats._util.units import count, millis

STRAGGLER_SHARE = 0.1
"""From this share on it is a finding in any job. In one step it may be chance, so there it must be LARGE."""
_EXPLAINING_SHARE = 0.5
_NOT_GRADIENTS = ("SendRecv", "AllGather", "ReduceScatter", "Broadcast")


def straggler(files: Sequence[Evidence], waits: dict[int, Waits]) -> Claim | None:
    """Finds the rank that the others wait for.

    The rank that waits least holds up the others. Ranks that are late in turn all wait alike.
    """
    compared = [file for file in files if file.figures.rank in waits]
    if len(compared) < 2:
        return None
    late = min(compared, key=lambda file: waits[file.figures.rank].lasting)
    others = [file for file in compared if file is not late]
    rank = late.figures.rank
    lost_ms = statistics.median(waits[file.figures.rank].lasting for file in others) - waits[rank].lasting
    share = statistics.median(file.share(lost_ms) for file in others)
    if share < (NOTABLE_SHARE if (late.figures.steps or 0) > 1 else LARGE):
        return None

    evidence = (
        f"Rank {rank} comes late to the collectives. The others waited {millis(lost_ms)} longer in them, "
        "with no compute running."
    )
    excess = _excess_over(others, late)
    cause = max(excess, key=excess.__getitem__)
    where = late.idle_from(cause).where
    if excess[cause] < _EXPLAINING_SHARE * lost_ms:
        advice = f"Compare rank {rank}'s machine and data with the others', as the trace shows no one cause."
        where = ()
    elif cause == "compute" and late.kernel_count > statistics.median(file.kernel_count for file in others):
        evidence += f" It ran more kernels, and computed for {millis(excess[cause])} longer."
        advice = f"Spread rank {rank}'s extra work over all ranks."
    elif cause == "compute":
        evidence += f" Its kernels took {millis(excess[cause])} longer."
        advice = f"Check whether rank {rank} gets larger batches, or has a throttled GPU."
    elif cause == "copies":
        evidence += f" Its copies took {millis(excess[cause])} longer."
        advice = f"Check the link between rank {rank}'s GPU and its host."
    else:
        reason, advice = rules.explain_idle(late, cause)
        evidence += f" On it, an extra {millis(excess[cause])} {reason}."
    return Claim(
        Message(evidence, advice),
        {COMMUNICATION: lost_ms / 1000},
        rank=rank,
        phase="rank_wait",
        where=where,
        is_always_a_finding=share >= STRAGGLER_SHARE,
    )


def _excess_over(others: Sequence[Evidence], late: Evidence) -> dict[str, float]:
    """Returns how much more time the late rank spent on each thing than the median of the others."""
    usual = [_own_times(file) for file in others]
    return {
        name: ms - statistics.median(each.get(name, 0.0) for each in usual)
        for name, ms in _own_times(late).items()
    }


def _own_times(file: Evidence) -> dict[str, float]:
    times = {cause: blame.ms for cause, blame in file.idle.items() if cause not in (QUEUED, UNKNOWN)}
    return {"compute": file.figures.compute_ms or 0.0, "copies": file.figures.copy_ms or 0.0, **times}


def communication_bound(files: Sequence[Evidence], waits: dict[int, Waits]) -> Claim | None:
    """Finds collectives that hold every rank up.

    It must hold on every rank. Where it holds on only some, those are waiting for the others.
    """

    def transfer_ms(file: Evidence) -> float:
        if own := waits.get(file.figures.rank):
            waited_ms = sum(own.exposed)
        else:
            waited_ms = waiting.head_start([each.exposed_ms for each in file.collectives])
        return (file.figures.communication_ms or 0.0) - waited_ms

    file = min(files, key=lambda each: each.share(transfer_ms(each)))
    lost_ms = transfer_ms(file)
    if lost_ms <= 0 or not file.collectives:
        return None
    has_all_waits = bool(waits) and len(waits) >= (file.job.world_size or 0)
    if not has_all_waits and _is_held_up_by_its_host(file):
        return None  # The unseen ranks probably are too, and then its collectives are waiting for them.
    evidence = (
        f"{count(len(file.collectives), 'collective')} ran for {part_of_total(file, lost_ms)} with no "
        f"compute beside them. Compute hides {file.figures.hidden_communication_pct:.0f}% of their time."
    )
    if has_all_waits:
        evidence += " Waiting for late ranks is not counted in that."
    else:
        evidence += " That may include waiting for a late rank, which only a trace of every rank would show."
    return Claim(Message(evidence, _cure(file)), {COMMUNICATION: lost_ms / 1000})


def _is_held_up_by_its_host(file: Evidence) -> bool:
    return (
        file.share(sum(idle.ms for cause, idle in file.idle.items() if cause not in (QUEUED, UNKNOWN)))
        >= LARGE
    )


def _cure(file: Evidence) -> str:
    exposed_ms = defaultdict[str, float](float)
    for collective in file.collectives:
        exposed_ms[collective.name] += collective.exposed_ms
    costliest = max(exposed_ms, key=exposed_ms.__getitem__)
    is_ddp = any(name.startswith(names.DDP) for name in file.host_names)
    if is_ddp and not any(kind in costliest for kind in _NOT_GRADIENTS):
        return (
            "Accumulate gradients over several batches (accumulate_grad_batches, or DDP's no_sync), "
            "if a larger step suits training."
        )
    return "Put the ranks that exchange the most on the fastest links, such as within one machine."
