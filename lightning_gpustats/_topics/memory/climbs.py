"""Tells a leak from memory that jumps once, varies with the batch, or is freed at each epoch's end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from lightning_gpustats._records.memory import MemoryEvidence, Owner, Pool
from lightning_gpustats._records.report import Rank, Summary

GROWTH_MIB = {"gpu": 64.0, "host": 256.0}
MIN_TREND_STEPS = 48
RISE_PER_QUARTER = 0.15
"""In a steady climb, each quarter's low lies above the last one's by this share of the whole rise."""
ENOUGH_EPOCHS = 8
"""With this many, their ends decide alone. The points between them fall anywhere in an epoch's own rise."""
OWNER_SHARE = 0.3
PRESSING_S = 120.0
_LEAST_LATE_PACE = 0.2
"""A climb has levelled off where its last readings rise at less than this share of its mean pace."""


class MemoryClimb(NamedTuple):
    mib: tuple[float, ...]
    every_n_steps: float
    after_steps: float
    """How long after the first reading of the run it began."""
    seconds: float | None = None
    """Only of a fast climb."""

    @property
    def rise_mib(self) -> float:
        return self.mib[-1] - self.mib[0]

    @property
    def steps(self) -> int:
        return max(1, round((len(self.mib) - 1) * self.every_n_steps))


@dataclass(frozen=True)
class Memory:
    """One rank's memory in one place."""

    run: Summary
    rank: Rank
    place: str
    """Either "gpu" or "host"."""

    @property
    def evidence(self) -> MemoryEvidence:
        return self.rank.memory

    @property
    def pool(self) -> Pool:
        return self.evidence.gpu if self.place == "gpu" else self.evidence.host

    @property
    def is_first_epoch(self) -> bool:
        """Whether training has yet to go on past the first epoch, which shows what its end frees."""
        ends = self.evidence.host.epoch_ends_mib
        ended_with_it = self.run.status != "running" and self.run.steps <= self.evidence.steps_between_ends
        return not ends or (len(ends) == 1 and ended_with_it)

    @property
    def room_mib(self) -> float | None:
        if self.place == "host":
            return self.pool.room_mib
        gpu = self.run.gpu_of(self.rank)
        if gpu is None or gpu.mem_usable_mib is None or gpu.mem_last_mib is None:
            return None
        unreserved_mib = gpu.mem_usable_mib - gpu.mem_last_mib
        if cap_mib := self.rank.gpu_cap_mib:
            unreserved_mib = min(unreserved_mib, cap_mib - (self.rank.reserved_peak_mib or 0.0))
        return max(0.0, unreserved_mib) + (self.pool.room_mib or 0.0)

    def climb(self) -> MemoryClimb | None:
        climb = self._climb_over_the_run() or self._surge()
        if climb is None or climb.rise_mib <= 0:  # Its lows may rise, though it ends below its start.
            return None
        owner = self.owner_of(climb)
        is_bounded = self._levels_off_in_time(owner) if owner else self._fills_what_was_allocated(climb)
        return None if is_bounded else climb

    def _fills_what_was_allocated(self, climb: MemoryClimb) -> bool:
        """Tells whether the climb only fills memory that was allocated before.

        An array of fixed size, such as a replay buffer, becomes resident only as it is written.
        """
        new_mib = self.evidence.newly_reserved_mib
        if self.place != "host" or new_mib is None or self.rank.out_of_memory:
            return False
        has_room = self.room_mib is None or self.room_mib > climb.rise_mib
        return has_room and new_mib < OWNER_SHARE * climb.rise_mib

    def _levels_off_in_time(self, owner: Owner) -> bool:
        """Tells whether it has a bound, and will fit once it is full."""
        if owner.most_items is None or self.rank.out_of_memory:
            return False
        to_come_mib = self.held_by(owner) * (owner.most_items - owner.items) / max(1, owner.items)
        return self.room_mib is None or to_come_mib < self.room_mib

    def _surge(self) -> MemoryClimb | None:
        """Returns a fast climb that counts.

        Without steps in it, it is a hook's, which will probably free it all again.
        """
        surge = self.evidence.surge
        if surge is None or surge.is_in_validation or self.place != "host":
            return None
        after_steps = surge.first_step - (self.evidence.first_step or 0)
        climb = MemoryClimb(surge.mib, surge.steps / (len(surge.mib) - 1), after_steps, surge.seconds)
        room_mib = math.inf if self.room_mib is None else self.room_mib
        is_pressing = room_mib < climb.rise_mib * PRESSING_S / surge.seconds
        is_cleared = self.owner_of(climb, emptied=True) and not self.owner_of(climb)
        return climb if is_pressing or (surge.steps >= len(surge.mib) and not is_cleared) else None

    def held_by(self, owner: Owner) -> float:
        return owner.gpu_mib if self.place == "gpu" else owner.host_mib

    def _climb_over_the_run(self) -> MemoryClimb | None:
        least_mib = GROWTH_MIB[self.place]
        ends = self.pool.epoch_ends_mib
        apart = self.evidence.steps_between_ends
        if len(ends) >= ENOUGH_EPOCHS:
            start = _start_of_climb(ends, least_mib)
            return None if start is None else MemoryClimb(ends[start:], apart, start * apart)
        if is_gradual(ends, 0.75 * least_mib):  # Too few to rule out chance, unless the cause is known.
            climb = MemoryClimb(ends, apart, 0.0)
            if self.owner_of(climb) or self.is_in_validation(climb):
                return climb
        return self._climb_between_steps()

    def _climb_between_steps(self) -> MemoryClimb | None:
        trend = self.rank.gpu_memory if self.place == "gpu" else self.rank.host_memory
        if len(trend.mib) * trend.every_n_steps < MIN_TREND_STEPS:
            return None
        start = _start_of_climb(trend.mib, GROWTH_MIB[self.place], None if self.is_first_epoch else self.pool)
        if start is None:
            return None
        climb = MemoryClimb(trend.mib[start:], trend.every_n_steps, start * trend.every_n_steps)
        is_cleared = self.owner_of(climb, emptied=True) and not self.owner_of(climb)
        return None if is_cleared or self._has_levelled_off(climb) else climb

    def _has_levelled_off(self, climb: MemoryClimb) -> bool:
        """Tells whether the climb has ended.

        What grows only between epochs, or in validations, is flat between those.
        """
        late = climb.mib[-max(4, len(climb.mib) // 6) :]
        late_steps = (len(late) - 1) * climb.every_n_steps
        longest_flat_steps = self.run.steps / self.evidence.validations if self.evidence.validations else 0.0
        if late_steps <= max(
            longest_flat_steps, self.evidence.steps_between_ends * (not self.is_first_epoch)
        ):
            return False
        at_mean_pace_mib = climb.rise_mib * late_steps / climb.steps
        return max(late) - min(late) < _LEAST_LATE_PACE * at_mean_pace_mib

    def owner_of(self, climb: MemoryClimb, *, emptied: bool = False) -> Owner | None:
        """Returns the container whose growth explains the climb, or else one that holds an autograd graph."""
        owners = [owner for owner in self.evidence.owners if owner.was_emptied == emptied]
        for owner in owners:
            share = owner.gpu_share if self.place == "gpu" else owner.host_share
            is_large = self.held_by(owner) >= OWNER_SHARE * min(climb.rise_mib, GROWTH_MIB[self.place])
            if is_large and max(share, self.held_by(owner) / max(1.0, climb.rise_mib)) >= OWNER_SHARE:
                return owner
        if self.evidence.graph_owner and not emptied:
            return Owner(self.evidence.graph_owner, "graph")
        # A graph costs more than it weighs: its small blocks keep the allocator from reusing large ones.
        return next((owner for owner in owners if owner.holds_graph and owner.kind != "tensor"), None)

    def is_in_validation(self, climb: MemoryClimb) -> bool:
        """Tells whether what validations leave behind comes to about the whole climb."""
        left_mib = self.pool.validation_mib * self.evidence.validations * climb.steps / max(1, self.run.steps)
        return 0 < 0.6 * climb.rise_mib <= left_mib <= 2 * climb.rise_mib


def is_gradual(mib: Sequence[float], least_mib: float) -> bool:
    """Tells whether a few readings rise by this much, and not in one jump."""
    if len(mib) < 3:
        return False
    rise = mib[-1] - mib[0]
    has_no_jump = all(later - earlier <= 0.7 * rise for earlier, later in pairwise(mib))
    return rise >= least_mib and has_no_jump and _never_falls(mib, rise)


def _never_falls(mib: Sequence[float], rise: float) -> bool:
    return all(earlier - later <= 0.1 * rise for earlier, later in pairwise(mib))


def _start_of_climb(mib: Sequence[float], least_mib: float, first_epoch: Pool | None = None) -> int | None:
    """Returns where a steady climb to a new height starts.

    It tries the whole run. For a leak that began late, it then tries the last half and the last third.
    """
    for parts in (1, 2, 3):
        quarter = len(mib) // parts // 4
        if quarter < 2:
            break
        start = len(mib) - 4 * quarter
        # Lows are compared, so that neither batches of varying size nor one jump look like a leak.
        lows = [min(mib[at : at + quarter]) for at in range(start, len(mib), quarter)]
        rise = lows[-1] - lows[0]
        old_height = lows[0] if parts == 1 else max(mib[: start + 1])
        if first_epoch:  # Every epoch may gather as much as the first did.
            gathered = 0.0 if parts == 1 else first_epoch.first_high_mib - first_epoch.first_low_mib
            old_height = max(old_height + gathered, first_epoch.first_high_mib)
        is_steady = all(later - earlier >= RISE_PER_QUARTER * rise for earlier, later in pairwise(lows))
        is_new_height = lows[-1] - old_height >= max(0.25 * least_mib, 0.2 * rise)
        is_beyond_chance = quarter >= 4 or _never_falls(mib[start:], rise)
        if rise >= 0.75 * least_mib and is_steady and is_new_height and is_beyond_chance:
            return _foot_of(mib, start, quarter, rise)
    return None


def _foot_of(mib: Sequence[float], start: int, quarter: int, rise: float) -> int:
    """Moves the start back while the readings still rise there, or on while they do not yet."""
    while start and mib[start] - mib[start - 1] >= RISE_PER_QUARTER * rise / quarter:
        start -= 1
    while start < len(mib) - 2 * quarter and mib[start + 1] <= mib[start]:
        start += 1
    return start
