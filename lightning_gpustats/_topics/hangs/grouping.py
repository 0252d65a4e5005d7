"""From the ranks that stand still to a hang: who is stuck where, and who only waits."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lightning_gpustats._records import stacks
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.hangs import Hang, StuckRanks
from lightning_gpustats._records.labels import BACKWARD_WAIT, line_of
from lightning_gpustats._util.units import ranges

# What stuck ranks are doing.
SILENT = "has gone silent"
WORKER_DIED = "a DataLoader worker has died"
WORKER = "waiting for a DataLoader worker"
BUSY = ""
SYNC_DIST = "in self.log(sync_dist=True)"
COLLECTIVE = "in a collective"
WAITING = "waiting for other ranks"
_LIKELIEST_CULPRIT_FIRST = (SILENT, WORKER_DIED, WORKER, BUSY, SYNC_DIST, COLLECTIVE, WAITING)


@dataclass(frozen=True)
class Standstill:
    """What a rank tells rank zero while it does not move."""

    still_s: float
    limit_s: float
    """After which it counts as a hang."""
    label: str
    activity: str = ""
    step: int | None = None
    place: Place | None = None
    stack: tuple[Place, ...] = ()
    worker_died: bool = False
    collectives: int | None = None
    """How many it has started."""
    batches: int | None = None
    """In an epoch, as declared or as last seen."""
    batches_so_far: int = 0


Standstills = Mapping[int, Standstill]
"""By rank."""


class Situation(NamedTuple):
    phase: str
    doing: str
    line: tuple[str, int] | None


def is_hung(ranks: Standstills, *, someone_moves: bool, in_lockstep: bool) -> bool:
    """In lockstep, one rank's compiling or first checkpoint excuses all who wait for it."""
    if not someone_moves:
        return min(rank.still_s for rank in ranks.values()) >= max(rank.limit_s for rank in ranks.values())
    overdue = [rank for rank in ranks.values() if rank.still_s >= rank.limit_s]
    return not in_lockstep and any(_doing(rank, None) not in (COLLECTIVE, WAITING) for rank in overdue)


def _doing(rank: Standstill, fewest_collectives: int | None) -> str:
    if rank.worker_died:
        return WORKER_DIED
    if rank.activity.startswith(stacks.LOADER) and (rank.place is None or rank.place.workers):
        return WORKER
    if rank.activity == stacks.SYNC_DIST:
        return SYNC_DIST
    if rank.activity == stacks.COLLECTIVE and rank.place:
        return COLLECTIVE
    # Under NCCL a rank queues a collective, and then stands wherever it next waits for its GPU.
    is_ahead = fewest_collectives is not None and (rank.collectives or 0) > fewest_collectives
    is_meeting = rank.label in (BACKWARD_WAIT, "rank_wait") or rank.activity == stacks.COLLECTIVE
    return WAITING if is_ahead or is_meeting else BUSY


def by_situation(ranks: Standstills) -> dict[Situation, list[int]]:
    fewest = min((rank.collectives for rank in ranks.values() if rank.collectives is not None), default=None)
    groups: defaultdict[Situation, list[int]] = defaultdict(list)
    for number, rank in sorted(ranks.items()):
        line = (rank.place.file, rank.place.line) if rank.place else None
        groups[Situation(line_of(rank.label), _doing(rank, fewest), line)].append(number)
    return dict(groups)


def as_hang(ranks: Standstills, silent: Collection[int] = ()) -> Hang:
    """`silent` are the ranks that no longer send a heartbeat."""
    groups: list[tuple[StuckRanks, int]] = []
    if silent:
        groups.append((StuckRanks(ranges(silent, ", "), len(silent), None, SILENT), min(silent)))
    for (phase, doing, _), numbers in by_situation(ranks).items():
        first = ranks[numbers[0]]
        stuck = StuckRanks(ranges(numbers, ", "), len(numbers), phase, doing, first.place, first.stack)
        groups.append((stuck, numbers[0]))
    groups.sort(key=lambda entry: _suspicion(entry[0]))

    likeliest, its_first_rank = groups[0]
    stands_out = len(groups) > 1 and _suspicion(likeliest) != _suspicion(groups[1][0])
    return Hang(
        still_s=min(rank.still_s for rank in ranks.values()),
        step=min((rank.step for rank in ranks.values() if rank.step is not None), default=None),
        groups=tuple(stuck for stuck, _ in groups),
        odd_rank=its_first_rank if stands_out and likeliest.count == 1 else None,
        batches=_uneven_batches(ranks),
    )


def _suspicion(group: StuckRanks) -> tuple[int, int]:
    """Lower is likelier. Of groups that do the same, the smaller one is."""
    return _LIKELIEST_CULPRIT_FIRST.index(group.doing), group.count


def _uneven_batches(ranks: Standstills) -> dict[str, int]:
    """Without a declared length, a rank that is past another's whole epoch has at least one batch more."""
    known = [rank.batches for rank in ranks.values() if rank.batches]
    if not known:
        return {}
    by_length = defaultdict(list)
    for number, rank in ranks.items():
        by_length[rank.batches or max(min(known), rank.batches_so_far + 1)].append(number)
    if len(by_length) == 1:
        return {}
    return {ranges(numbers, ", "): length for length, numbers in sorted(by_length.items())}
