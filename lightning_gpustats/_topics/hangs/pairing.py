"""What the counts of collectives show of a hang.

A rank that is ahead in the count may wait for one that is late. It may as well have made a collective that
no other rank made. The counts alone cannot tell these apart, but each rank's usual count for a batch can.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import mode
from typing import NamedTuple

from lightning_gpustats._records import stacks
from lightning_gpustats._records.hangs import Mismatch
from lightning_gpustats._topics.hangs.standstill import Standstill, Standstills
from lightning_gpustats._util.units import ranges

SKIPPED_BACKWARD = "skipped backward"
EXTRA_COLLECTIVE = "extra collective"
SKIPPED_COLLECTIVE = "skipped collective"
UNKNOWN = "unknown"

_LEAST_BATCHES = 3
"""That show what is usual."""


class FoundMismatch(NamedTuple):
    mismatch: Mismatch | None = None
    culprits: Sequence[int] = ()


def waiting_for_a_late_rank(ranks: Standstills) -> set[int]:
    """Returns the ranks that have only started their usual collectives, which another has not yet come to."""
    counts = {number: rank.collectives for number, rank in ranks.items() if rank.collectives is not None}
    fewest = min(counts.values(), default=0)
    ahead = {number for number, count in counts.items() if count > fewest}
    if not ahead or mismatch_among(ranks).mismatch:
        return set()
    is_usual_known = all(_usual(ranks[number]) is not None for number in ahead)
    return ahead if is_usual_known else set()


def mismatch_among(ranks: Standstills) -> FoundMismatch:
    found = _skipped_backward(ranks)
    if found or len({rank.collectives for rank in ranks.values()} - {None}) < 2:
        return found or FoundMismatch()
    return _in_finished_batches(ranks) or _in_latest_batches(ranks) or _at_one_place(ranks) or FoundMismatch()


def differ_before_the_hang(ranks: Standstills) -> bool:
    """Tells whether more than the latest counts shows that the collectives do not pair up."""
    return bool(_skipped_backward(ranks) or _in_finished_batches(ranks) or first_differing_operations(ranks))


def _skipped_backward(ranks: Standstills) -> FoundMismatch | None:
    skipped = {number: rank.past.batches - rank.past.backwards for number, rank in ranks.items()}
    culprits = [number for number in ranks if skipped[number] > min(skipped.values())]
    if not culprits or not all(rank.past.backwards for rank in ranks.values()):
        return None
    begun = {number: rank.past.backwards + rank.past.is_past_backward for number, rank in ranks.items()}
    # Ranks that have made up for it, as with an extra batch, hang for another reason.
    if max(begun[number] for number in culprits) > min(begun[each] for each in ranks if each not in culprits):
        return None
    past = ranks[culprits[0]].past
    mismatch = Mismatch(SKIPPED_BACKWARD, ranges(culprits, ", "), None, past.backwards, past.batches)
    return FoundMismatch(mismatch, culprits)


def _by_batch(rank: Standstill) -> dict[int, int]:
    """Returns how many collectives each of its last batches started."""
    counts = [later - earlier for earlier, later in pairwise(rank.past.collectives_after)]
    return dict(enumerate(counts, rank.past.batches - len(counts)))


def _usual(rank: Standstill) -> int | None:
    counts = _by_batch(rank)
    return mode(counts.values()) if len(counts) >= _LEAST_BATCHES else None


def _in_finished_batches(ranks: Standstills) -> FoundMismatch | None:
    """Returns the first batch that all have finished, and in which they differ."""
    counts = {number: _by_batch(rank) for number, rank in ranks.items()}
    usual = {number: _usual(rank) for number, rank in ranks.items()}
    for batch in sorted(set.intersection(*map(set, counts.values()))):
        # Ranks may differ in every batch, as the stages of a pipeline do.
        changes = {number: counts[number][batch] - (usual[number] or 0) for number in ranks}
        if len(set(changes.values())) > 1 and None not in usual.values():
            return _those_that_changed(changes, batch)
    return None


def _those_that_changed(changes: Mapping[int, int], batch: int) -> FoundMismatch:
    culprits = [number for number, change in changes.items() if change]
    is_extra = all(changes[number] > 0 for number in culprits)
    # Where most ranks made more, the few others may have missed a rare collective.
    if 2 * len(culprits) > len(changes):
        return FoundMismatch(Mismatch(UNKNOWN))
    kind = EXTRA_COLLECTIVE if is_extra else SKIPPED_COLLECTIVE
    return FoundMismatch(Mismatch(kind, ranges(culprits, ", "), batch), culprits)


def _in_latest_batches(ranks: Standstills) -> FoundMismatch | None:
    """Finds a few ranks that have started more than usual, in a batch that another has not finished."""
    first_open = min(rank.past.batches for rank in ranks.values())
    unusual = {number: _first_unusual_batch(rank, first_open) for number, rank in ranks.items()}
    batches = {number: batch for number, batch in unusual.items() if batch is not None}
    if not batches or 2 * len(batches) > len(ranks):
        return None
    suspect = ranks[min(batches)]
    batch = batches[min(batches)]
    others = [rank for number, rank in ranks.items() if number not in batches]
    if all(_has_come_as_far(other, suspect) for other in others):
        return FoundMismatch(Mismatch(EXTRA_COLLECTIVE, ranges(batches, ", "), batch), list(batches))
    # It may be a rare collective that the others would make too, such as a validation's.
    if all(_is_short_of(other, suspect, batch) for other in others):
        return None
    return FoundMismatch(Mismatch(UNKNOWN))


def _is_short_of(rank: Standstill, suspect: Standstill, batch: int) -> bool:
    """Tells whether it stands by itself, since none of its collectives can have met the suspect's odd one."""
    if suspect.activity in (stacks.COLLECTIVE, stacks.SYNC_DIST):  # It is still inside that one.
        return (rank.collectives or 0) < (suspect.collectives or 0)
    before_the_batch = suspect.past.collectives_after[batch - suspect.past.batches - 1]
    return (rank.collectives or 0) <= before_the_batch


def _first_unusual_batch(rank: Standstill, first: int) -> int | None:
    usual = _usual(rank)
    if usual is None or rank.collectives is None:
        return None
    counts = _by_batch(rank) | {rank.past.batches: rank.collectives - rank.past.collectives_after[-1]}
    return next((batch for batch, count in counts.items() if batch >= first and count > usual), None)


def _has_come_as_far(rank: Standstill, other: Standstill) -> bool:
    own, others = ((each.past.batches, each.past.is_past_backward) for each in (rank, other))
    return own > others or (own == others and (rank.label, rank.line) == (other.label, other.line))


def _at_one_place(ranks: Standstills) -> FoundMismatch | None:
    """Finds the ranks whose count of collectives differs.

    Ranks at one line of one batch should have the same count. The few that differ are at fault.
    """
    places = {(rank.past.batches, rank.label, rank.line) for rank in ranks.values()}
    if len(places) > 1:
        return None
    counts = {number: rank.collectives or 0 for number, rank in ranks.items()}
    (commonest, times), *_ = Counter(counts.values()).most_common()
    culprits = [number for number, count in counts.items() if count != commonest]
    if 2 * times <= len(ranks):
        return FoundMismatch(Mismatch(UNKNOWN))
    kind = EXTRA_COLLECTIVE if counts[culprits[0]] > commonest else SKIPPED_COLLECTIVE
    return FoundMismatch(Mismatch(kind, ranges(culprits, ", ")), culprits)


def first_differing_operations(ranks: Standstills) -> dict[str, str]:
    """Returns by ranks the kind of the first collective in which they differ. Empty where none is known."""
    recorded = {number: rank.past.operations for number, rank in ranks.items() if rank.past.operations}
    if len(recorded) < 2:
        return {}
    for collective in sorted(set.intersection(*map(set, recorded.values())), key=int):
        by_kind = defaultdict(list)
        for number, operations in recorded.items():
            by_kind[operations[collective]].append(number)
        if len(by_kind) > 1:
            return {ranges(numbers, ", "): kind for kind, numbers in by_kind.items()}
    return {}
