"""Decides when to look for who holds memory. A run whose memory does not climb is never searched."""

from lightning_gpustats._core.context import Context
from lightning_gpustats._records.labels import MEASURING
from lightning_gpustats._topics.memory.climbs import GROWTH_MIB, OWNER_SHARE
from lightning_gpustats._topics.memory.owners import Owners
from lightning_gpustats._topics.memory.validations import Reading
from lightning_gpustats._util.backoff import Milestones

# Shares of the growth that makes a finding.
_FIRST_STEP_SHARE = 1 / 8
_FAR_SHARE = 1 / 2

_GROWTH_BETWEEN_LOOKS = 1.5
_LOOKS_BEFORE_DOUBLING = 5
_GROWTH_BETWEEN_FAR_PAIRS = 8.0
"""Libraries' objects take long to search. It takes two looks to see growth, and then they are left alone."""


class Search:
    """Decides when to look for memory's holder. For the training thread."""

    def __init__(self, context: Context) -> None:
        self.owners = Owners(context)
        self._tape = context.tape
        self._lowest: Reading = {}
        self._new_heights = 0
        self._looks = Milestones(_GROWTH_BETWEEN_LOOKS, _FIRST_STEP_SHARE, least_gap=_FIRST_STEP_SHARE)
        self._far_pairs = Milestones(_GROWTH_BETWEEN_FAR_PAIRS, _FAR_SHARE)
        self._is_between_far_looks = False

    def follow(self, level: Reading) -> None:
        for place, mib in level.items():
            self._lowest[place] = min(mib, self._lowest.get(place, mib))
        if self.owners.looks >= _LOOKS_BEFORE_DOUBLING:
            self._looks.growth = 2
        if not self._looks.is_due(self._rise_share(level)):
            return
        self._new_heights += 1
        if self._new_heights > 1:  # One jump is no climb.
            with self._tape.under(MEASURING):
                self._look(level)

    def look_again(self, level: Reading) -> None:
        """Looks once more after an epoch, which may have emptied what was growing."""
        if self.owners.found:
            with self._tape.under(MEASURING):
                self.owners.look(level, self._rise(level), is_far=False)

    def finish(self, level: Reading, error: BaseException | None) -> None:
        if self.owners.looks:
            is_far = self._is_between_far_looks and error is None
            self.owners.look(level, self._rise(level), is_far=is_far, error=error)

    def _look(self, level: Reading) -> None:
        rise = self._rise_share(level)
        is_unexplained = self.owners.looks > 1 and not self._is_explained(level)
        is_far = self._is_between_far_looks or (is_unexplained and self._far_pairs.is_due(rise))
        self.owners.look(level, self._rise(level), is_far=is_far)
        if is_far:
            self._is_between_far_looks = not self._is_between_far_looks
            self._far_pairs.start_next(rise)

    def _rise(self, level: Reading) -> Reading:
        return {place: mib - self._lowest.get(place, mib) for place, mib in level.items()}

    def _rise_share(self, level: Reading) -> float:
        return max([mib / GROWTH_MIB[place] for place, mib in self._rise(level).items()])

    def _is_explained(self, level: Reading) -> bool:
        rise = self._rise(level)
        place = max(rise, key=lambda place: rise[place] / GROWTH_MIB[place])
        shares = [owner.gpu_share if place == "gpu" else owner.host_share for owner in self.owners.found]
        return bool(self.owners.graph_owner) or max(shares, default=0.0) >= OWNER_SHARE
