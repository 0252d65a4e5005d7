"""Tells a rank's own stalls from its waits for another's. In a fit, one rank's stall holds up all."""

from lightning_gpustats._records import stacks
from lightning_gpustats._records.hangs import moment
from lightning_gpustats._records.labels import line_of
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.steps import Stall
from lightning_gpustats._topics import accounting


def is_own(run: Summary, rank: Rank, label: str) -> bool | None:
    """Tells whether this rank caused its stalls under this label. None where nothing tells."""
    if run.rank_count == 1 or run.stage != "fit":
        return label not in accounting.WAITING
    seen = _by_own_evidence(run, rank, label)
    if seen is not None:
        return seen
    others = [other for other in run.ranks if other is not rank]
    # Ranks list only their first stalls, so later ones cannot be compared.
    known_to = min((other.stalls[-1].step for other in others if other.stalls), default=-1)
    stalls = [stall for stall in _listed(rank, label) if stall.step <= known_to]
    did_all_others_wait = all(_waited(run, other, stall) for other in others for stall in stalls)
    return True if stalls and did_all_others_wait and len(run.ranks) == run.rank_count else None


def was_gpu_busy(rank: Rank, label: str) -> bool | None:
    """Tells whether the GPU was busy during the stalls under this label.

    None where they were too short to be looked at, or they differ.
    """
    answers = {rank.gpu_was_busy.get(moment(stall.step, label)) for stall in _listed(rank, label)} - {None}
    return answers.pop() if len(answers) == 1 else None


def _listed(rank: Rank, label: str) -> list[Stall]:
    return [stall for stall in rank.stalls if stall.label == label]


def _by_own_evidence(run: Summary, rank: Rank, label: str) -> bool | None:
    if label in accounting.WAITING:
        return False
    spots = [spot for spot in rank.stall_hotspots if spot.label == label]
    in_collectives = [spot for spot in spots if spot.activity in (stacks.COLLECTIVE, stacks.SYNC_DIST)]
    if accounting.total_s(in_collectives) > accounting.total_s(spots) / 2:
        return False
    hides_a_wait = label == "backward" and rank.backward_wait_ms is None
    if run.clock != "device":  # There the stacks show every wait, but for those inside autograd.
        return None if hides_a_wait else True
    # DDP sends its buffers as a forward begins, and those collectives are not counted.
    if not (hides_a_wait or label in rank.collectives or line_of(label) == "forward"):
        return True
    # A GPU that waits in a collective is busy, so one with nothing to do was waiting for its own host.
    return True if was_gpu_busy(rank, label) is False and not hides_a_wait else None


def _waited(run: Summary, rank: Rank, during: Stall) -> bool:
    """Tells whether a rank waited out that stall.

    A stall late in one step holds the other ranks up in the next.
    """
    theirs = [stall for stall in rank.stalls if stall.step in (during.step, during.step + 1)]
    return bool(theirs) and all(_by_own_evidence(run, rank, stall.label) is False for stall in theirs)
