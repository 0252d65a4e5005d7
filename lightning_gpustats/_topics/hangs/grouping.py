"""From the ranks that stand still to a hang: who is stuck where, and who only waits."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from lightning_gpustats._records import stacks
from lightning_gpustats._records.hangs import GPU_STUCK as GPU_STUCK
from lightning_gpustats._records.hangs import Hang, StuckRanks
from lightning_gpustats._records.labels import BACKWARD_WAIT, phase_of
from lightning_gpustats._topics.hangs import pairing
from lightning_gpustats._topics.hangs.standstill import Standstill, Standstills
from lightning_gpustats._util.units import ranges

# What stuck ranks are doing.
SILENT = "has gone silent"
WORKER_DIED = "a DataLoader worker has died"
WORKER_SPINS = "waiting for a DataLoader worker that keeps a core busy"
WORKER = "waiting for a DataLoader worker"
FULL_PIPE = "waiting for a child process that is blocked on a full pipe"
BUSY = ""
SYNC_DIST = "in self.log(sync_dist=True)"
COLLECTIVE = "in a collective"
WAITING = "waiting for other ranks"
OWN_FAULTS = (SILENT, WORKER_DIED, WORKER_SPINS, WORKER, FULL_PIPE)
"""These explain a hang, whatever the counts of collectives are."""
_LIKELIEST_CULPRIT_FIRST = (*OWN_FAULTS, GPU_STUCK, BUSY, SYNC_DIST, COLLECTIVE, WAITING)
_MEETING_LABELS = (BACKWARD_WAIT, "rank_wait")


class Situation(NamedTuple):
    phase: str | None
    doing: str
    line: tuple[str, int] | None
    collectives: int | None


def is_hung(ranks: Standstills, *, someone_moves: bool, in_lockstep: bool) -> bool:
    """Tells whether the job hangs.

    In lockstep, one rank's compiling or first checkpoint excuses all who wait for it.
    """
    if not someone_moves:
        return min(rank.still_s for rank in ranks.values()) >= _limit_of_job_s(ranks)
    overdue = [rank for rank in ranks.values() if rank.still_s >= rank.limit_s]
    return not in_lockstep and any(
        _doing(rank, is_ahead=False) not in (COLLECTIVE, WAITING) for rank in overdue
    )


def _limit_of_job_s(ranks: Standstills) -> float:
    """Returns how long the job may stand still.

    Those that only wait for others may do so for as long as the others may take.
    """
    busy = [rank for rank in ranks.values() if not _waits_for_others(rank)]
    if not busy and _are_in_different_collectives(ranks):
        return max(rank.usual_limit_s or rank.limit_s for rank in ranks.values())
    return max(rank.limit_s for rank in busy or ranks.values())


def _waits_for_others(rank: Standstill) -> bool:
    is_meeting = rank.as_its_gpu_stands().label in _MEETING_LABELS
    return is_meeting or rank.activity in (stacks.COLLECTIVE, stacks.SYNC_DIST)


def _are_in_different_collectives(ranks: Standstills) -> bool:
    names = {rank.collective for rank in ranks.values()} - {""}
    # A rank that has started more may only have finished the one that the others are still in.
    are_level = len({rank.collectives for rank in ranks.values()}) == 1
    return (len(names) > 1 and are_level) or bool(pairing.first_differing_operations(ranks))


def _doing(rank: Standstill, *, is_ahead: bool) -> str:
    if rank.worker_died:
        return WORKER_DIED
    if rank.child_is_blocked and not rank.is_working:
        return FULL_PIPE
    if rank.activity.startswith(stacks.LOADER) and (rank.place is None or rank.place.workers):
        return WORKER_SPINS if rank.worker_spins else WORKER
    if rank.activity == stacks.SYNC_DIST:
        return SYNC_DIST
    if rank.activity == stacks.COLLECTIVE and rank.place:
        return COLLECTIVE
    is_meeting = rank.label in _MEETING_LABELS or rank.activity == stacks.COLLECTIVE
    return WAITING if is_ahead or is_meeting else BUSY


def _with_stuck_gpus(ranks: Standstills) -> set[int]:
    """Returns the ranks whose GPUs are blocked by their own work, and not by waiting for another rank."""
    blocked = {number: rank.gpu for number, rank in ranks.items() if rank.gpu}
    furthest_behind = min((gpu.order for gpu in blocked.values()), default=None)
    suspects = {
        number
        for number, gpu in blocked.items()
        if gpu.order == furthest_behind and gpu.label not in _MEETING_LABELS
    }
    if len(ranks) == 1 or not suspects:
        return suspects
    counts = {number: rank.collectives for number, rank in ranks.items() if rank.collectives is not None}
    if len(counts) < len(ranks):
        return suspects if len(blocked) == len(ranks) else set()
    most_started = max(counts[number] for number in suspects)
    # A GPU that is not blocked has reached all the collectives that its host has started.
    if any(counts[number] < most_started for number in ranks if number not in blocked):
        return set()
    # A host that waits for its stuck GPU falls behind in the count, and that is no mismatch.
    others = [count for number, count in counts.items() if number not in suspects]
    has_fallen_behind = bool(others) and most_started < min(others) and len(blocked) == len(ranks)
    is_explained = has_fallen_behind and not pairing.differ_before_the_hang(ranks)
    return suspects if is_explained or not pairing.mismatch_among(ranks).mismatch else set()


def _as_shown(ranks: Standstills, *, is_any_silent: bool) -> dict[int, tuple[Standstill, str]]:
    """Returns each rank's standstill as it is to be shown, with what it is doing."""
    # Under NCCL a rank queues a collective, and then stands wherever it next waits for its GPU.
    ahead = pairing.waiting_for_a_late_rank(ranks)
    stuck = set() if is_any_silent else _with_stuck_gpus(ranks)
    shown = {}
    for number, rank in sorted(ranks.items()):
        if number in stuck:
            shown[number] = (rank.as_its_gpu_stands(), GPU_STUCK)
        elif stuck and rank.gpu:
            shown[number] = (rank.as_its_gpu_stands(), WAITING)
        else:
            is_gpu_waiting = rank.gpu is not None and (is_any_silent or rank.gpu.label in _MEETING_LABELS)
            shown[number] = (rank, _doing(rank, is_ahead=number in ahead or is_gpu_waiting))
    return shown


def by_situation(ranks: Standstills, *, is_any_silent: bool) -> dict[Situation, list[int]]:
    groups: defaultdict[Situation, list[int]] = defaultdict(list)
    for number, (rank, doing) in _as_shown(ranks, is_any_silent=is_any_silent).items():
        # A host that has run on has started collectives that are no part of this hang.
        collectives = rank.collectives if rank is ranks[number] else None
        groups[Situation(phase_of(rank.label), doing, rank.line, collectives)].append(number)
    return dict(groups)


def as_hang(ranks: Standstills, silent: Collection[int] = ()) -> Hang:
    """Groups the ranks by where they stand. `silent` are the ranks that no longer send a heartbeat."""
    groups: list[tuple[StuckRanks, list[int]]] = []
    if silent:
        groups.append((StuckRanks(ranges(silent, ", "), len(silent), None, SILENT), sorted(silent)))
    for (phase, doing, line, collectives), numbers in by_situation(ranks, is_any_silent=bool(silent)).items():
        first = ranks[numbers[0]]
        place = first.place if line else None
        stuck = StuckRanks(ranges(numbers, ", "), len(numbers), phase, doing, place, first.stack, collectives)
        groups.append((stuck, numbers))
    groups.sort(key=lambda entry: _suspicion(entry[0]))

    is_explained = groups[0][0].doing in (*OWN_FAULTS, GPU_STUCK)
    mismatch, culprits = pairing.FoundMismatch() if is_explained else pairing.mismatch_among(ranks)
    if culprits:
        groups.sort(key=lambda entry: not set(entry[1]) <= set(culprits))
    elif _stands_out([stuck for stuck, _ in groups], is_mismatched=mismatch is not None):
        culprits = groups[0][1]
    steps = [rank.as_its_gpu_stands().step for rank in ranks.values()]
    return Hang(
        still_s=min(rank.still_s for rank in ranks.values()),
        step=min((step for step in steps if step is not None), default=None),
        groups=tuple(stuck for stuck, _ in groups),
        odd_rank=culprits[0] if len(culprits) == 1 else None,
        batches=_uneven_batches(ranks),
        mismatch=mismatch,
        operations=pairing.first_differing_operations(ranks),
        is_working=any(rank.is_working for rank in ranks.values()),
    )


def as_hang_of_one(number: int, rank: Standstill, world_size: int) -> Hang:
    """Describes the hang of one rank.

    Where no other rank is heard from, a GPU that is stuck cannot be told from one that waits for them.
    """
    is_ambiguous = world_size > 1 and rank.gpu and rank.gpu.label not in _MEETING_LABELS
    return as_hang({number: replace(rank, gpu=None) if is_ambiguous else rank})


def _suspicion(group: StuckRanks) -> tuple[int, int]:
    """Returns a group's place among the likely culprits.

    Lower is likelier. Of groups that do the same, the smaller one is.
    """
    return _LIKELIEST_CULPRIT_FIRST.index(group.doing), group.count


def _stands_out(groups: list[StuckRanks], *, is_mismatched: bool) -> bool:
    """Tells whether the first is likelier than all others. Of ranks that only wait, none is."""
    first = groups[0]
    # Where collectives do not pair up, a rank at an ordinary line may well be waiting for its GPU.
    may_be_waiting = first.doing == WAITING or (is_mismatched and first.doing == BUSY)
    return len(groups) > 1 and not may_be_waiting and _suspicion(first) != _suspicion(groups[1])


def _uneven_batches(ranks: Standstills) -> dict[str, int]:
    """Returns the ranks' numbers of batches, where they differ.

    Without a declared length, a rank that is past another's whole epoch has at least one batch more.
    """
    known = [rank.batches for rank in ranks.values() if rank.batches]
    if not known:
        return {}
    by_length = defaultdict(list)
    for number, rank in ranks.items():
        by_length[rank.batches or max(min(known), rank.batches_so_far + 1)].append(number)
    if len(by_length) == 1:
        return {}
    return {ranges(numbers, ", "): length for length, numbers in sorted(by_length.items())}
