"""Who waits for whom.

A collective ends at about the same time on all its ranks, so the rank on which it is shortest came last, and
what it takes longer on another is waiting. That needs no common clock.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_gpustats._traces.evidence import Collective, Evidence

_END_TOLERANCE_MS = 1.0
_END_TOLERANCE_SHARE = 0.25
"""Of the longest that the collective takes on any rank."""
_FEWEST_MATCHED_SHARE = 0.5

_Match = dict[int, Collective]
"""One collective, as each rank saw it."""


@dataclass
class Waits:
    """Those of one rank, in milliseconds."""

    for_rank: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    exposed: list[float] = field(default_factory=list)
    """For each collective, the part of the wait during which no compute ran."""

    @property
    def lasting(self) -> float:
        """The exposed waits that would recur. A single collective shows none."""
        if len(self.exposed) < 2:
            return 0.0
        return sum(self.exposed) - head_start(self.exposed)


def head_start(times_ms: Sequence[float]) -> float:
    """Returns how far the first of a rank's collectives exceeds all later ones.

    The profiler takes longer to start on some ranks than on others, and the first collective waits for that.
    """
    if len(times_ms) < 2:
        return 0.0
    return max(0.0, times_ms[0] - max(times_ms[1:]))


def are_ranks_of_one_job(files: Sequence[Evidence]) -> bool:
    ranks = {each.job.rank for each in files}
    sizes = {each.job.world_size for each in files}
    return None not in ranks and len(ranks) == len(files) and len(sizes) == 1


def compare(files: Sequence[Evidence]) -> dict[int, Waits]:
    """Returns the waits by rank. Empty unless the files hold the same collectives."""
    if len(files) < 2 or not are_ranks_of_one_job(files) or len({each.step_names for each in files}) > 1:
        return {}
    matches = [match for group in _by_group(files) for match in _match(group)]
    matched_count = sum(map(len, matches))
    if matched_count <= _FEWEST_MATCHED_SHARE * sum(len(each.collectives) for each in files):
        return {}

    seen = defaultdict[int, list[tuple[Collective, int, float]]](list)
    for match in matches:
        last = min(match, key=lambda rank: match[rank].duration_ms)
        for rank, collective in match.items():
            seen[rank].append((collective, last, collective.duration_ms - match[last].duration_ms))
    waits = defaultdict[int, Waits](Waits)
    for rank, entries in seen.items():
        for collective, last, wait_ms in sorted(entries, key=lambda entry: entry[0].end_ms):
            waits[rank].exposed.append(min(wait_ms, collective.exposed_ms))
            if wait_ms > 0:
                waits[rank].for_rank[last] += wait_ms
    return dict(waits)


def _by_group(files: Sequence[Evidence]) -> list[dict[int, list[Collective]]]:
    """Returns for each process group and kernel each rank's collectives, in their order."""
    groups = defaultdict[tuple[str, str], dict[int, list[Collective]]](dict)
    for file in files:
        for collective in file.collectives:
            by_rank = groups[collective.group, collective.name]
            by_rank.setdefault(file.figures.rank, []).append(collective)
    return list(groups.values())


def _match(by_rank: dict[int, list[Collective]]) -> list[_Match]:
    """Pairs the collectives by their order, and keeps those that do end together."""
    if len(by_rank) < 2 or len(set(map(len, by_rank.values()))) > 1:
        return []
    reference = next(iter(by_rank.values()))
    clock_offsets = {
        rank: statistics.median(own.end_ms - other.end_ms for own, other in zip(each, reference, strict=True))
        for rank, each in by_rank.items()
    }
    matches = []
    for index in range(len(reference)):
        match = {rank: each[index] for rank, each in by_rank.items()}
        ends = [collective.end_ms - clock_offsets[rank] for rank, collective in match.items()]
        longest = max(collective.duration_ms for collective in match.values())
        if max(ends) - min(ends) <= max(_END_TOLERANCE_MS, _END_TOLERANCE_SHARE * longest):
            matches.append(match)
    return matches
