"""From the ranks that stand still to a hang: who is stuck where, and who only waits."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from lightning_gpustats._base.ranges import ranges
from lightning_gpustats._records import evidence
from lightning_gpustats._records.hang import Standstill
from lightning_gpustats._records.phases import BACKWARD_WAIT, line_of
from lightning_gpustats._records.summary import Hang, StuckRanks

# The likeliest culprit first.
SILENT, WORKER_DIED, WORKER, BUSY, SYNC_DIST, COLLECTIVE, WAITING = _SUSPECTS = (
    "has gone silent",
    "a DataLoader worker has died",
    "waiting for a DataLoader worker",
    "",
    "in self.log(sync_dist=True)",
    "in a collective",
    "waiting for other ranks",
)


def is_hung(ranks: Mapping[int, Standstill], *, someone_moves: bool, in_lockstep: bool) -> bool:
    """In lockstep, one rank's compiling or first checkpoint excuses all who wait for it."""
    if someone_moves:
        overdue = (rank for rank in ranks.values() if rank.still_s >= rank.limit_s)
        return not in_lockstep and any(_doing(rank, None) not in (COLLECTIVE, WAITING) for rank in overdue)
    return min(rank.still_s for rank in ranks.values()) >= max(rank.limit_s for rank in ranks.values())


def _doing(rank: Standstill, fewest_collectives: int | None) -> str:
    if rank.worker_died:
        return WORKER_DIED
    if rank.activity.startswith(evidence.LOADER) and (rank.place is None or rank.place.workers):
        return WORKER
    if rank.activity == evidence.SYNC_DIST:
        return SYNC_DIST
    if rank.activity == evidence.COLLECTIVE and rank.place:
        return COLLECTIVE
    # Under NCCL a rank queues a collective, and then stands wherever it next waits for its GPU.
    is_ahead = fewest_collectives is not None and (rank.collectives or 0) > fewest_collectives
    is_meeting = rank.label in (BACKWARD_WAIT, "rank_wait") or rank.activity == evidence.COLLECTIVE
    return WAITING if is_ahead or is_meeting else BUSY


def alike(ranks: Mapping[int, Standstill]) -> dict[tuple[str, str, object], list[int]]:
    """The ranks by their phase, what they do, and their line."""
    fewest = min((rank.collectives for rank in ranks.values() if rank.collectives is not None), default=None)
    groups: defaultdict[tuple[str, str, object], list[int]] = defaultdict(list)
    for number, rank in sorted(ranks.items()):
        line = rank.place and (rank.place.file, rank.place.line)
        groups[line_of(rank.label), _doing(rank, fewest), line].append(number)
    return dict(groups)


def group(ranks: Mapping[int, Standstill], silent: Collection[int] = ()) -> Hang:
    groups = [(list(silent), StuckRanks(ranges(silent, ", "), len(silent), None, SILENT))] if silent else []
    for (phase, doing, _), numbers in alike(ranks).items():
        first = ranks[numbers[0]]
        groups.append(
            (numbers, StuckRanks(ranges(numbers, ", "), len(numbers), phase, doing, first.place, first.stack))
        )
    suspicion = [(_SUSPECTS.index(stuck.doing), stuck.count) for _, stuck in groups]
    order = sorted(range(len(groups)), key=suspicion.__getitem__)
    is_odd = len(groups) > 1 and suspicion[order[0]][1] == 1 and suspicion[order[0]] != suspicion[order[1]]
    return Hang(
        still_s=min(rank.still_s for rank in ranks.values()),
        step=min((rank.step for rank in ranks.values() if rank.step is not None), default=None),
        groups=tuple(groups[place][1] for place in order),
        odd_rank=groups[order[0]][0][0] if is_odd else None,
        batches=_uneven_batches(ranks),
    )


def _uneven_batches(ranks: Mapping[int, Standstill]) -> dict[str, int]:
    """Without a declared length, a rank that is past another's whole epoch has at least one batch more."""
    known = [rank.batches for rank in ranks.values() if rank.batches]
    by_count = defaultdict(list)
    for number, rank in ranks.items() if known else ():
        by_count[rank.batches or max(min(known), rank.batches_so_far + 1)].append(number)
    return (
        {ranges(numbers, ", "): batches for batches, numbers in sorted(by_count.items())}
        if len(by_count) > 1
        else {}
    )
