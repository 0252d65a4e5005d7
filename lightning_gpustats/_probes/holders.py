"""Gives the time of a long C call that held the GIL to its own line.

Such a call can be seen only as it returns. Where a third thread, such as a progress bar's, gets the GIL
first, the watched one runs on, and the look that stands for the whole call finds it at a later line.
"""

from collections import Counter

from lightning_gpustats._base import frames

Spot = tuple[str, frames.Line | None]
"""The activity and the line."""
HELD_SAMPLES, _PROMPT_TO_HELD, _MAX_SPOTS = 4, 3, 1000


class GilHolders:
    """For one part of the run, and one thread."""

    def __init__(self) -> None:
        self._held, self._prompt = Counter[Spot](), Counter[Spot]()

    def credit(self, spot: Spot, samples: int) -> Spot:
        """A late look at a line that mostly gives up the GIL goes to the line that most often holds it."""
        looks = self._held if samples >= HELD_SAMPLES else self._prompt
        if spot in looks or len(looks) < _MAX_SPOTS:
            looks[spot] += 1
        if looks is self._prompt or self._holds(spot):
            return spot
        holder = max(filter(self._holds, self._held), key=self._held.__getitem__, default=spot)
        return holder if self._held[holder] > self._held[spot] else spot

    def _holds(self, spot: Spot) -> bool:
        return self._prompt[spot] < _PROMPT_TO_HELD * self._held[spot]
