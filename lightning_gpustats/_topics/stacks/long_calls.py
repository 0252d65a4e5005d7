"""Gives the time of a long C call that held the GIL to its own line.

Such a call can be seen only as it returns. Where a third thread, such as a progress bar's, gets the GIL
first, the watched one runs on, and the look that stands for the whole call finds it at a later line.
"""

from collections import Counter

from lightning_gpustats._core.sampling.activities import Sighting

LATE_SAMPLES = 4
"""A look that stands for this many samples was kept waiting for the GIL."""
_LEAST_SEEN_SHARE = 0.25
"""Of the late looks at a later line. Where several threads wait for the GIL, most miss the call itself."""
_MOST_LINES = 1000


class LongCalls:
    """For one line of the budget, and one thread."""

    def __init__(self) -> None:
        self._late = Counter[Sighting]()
        self._late_samples = Counter[Sighting]()
        self._prompt = Counter[Sighting]()

    def credit(self, seen: Sighting, samples: int) -> Sighting:
        """A late look at a line that gives up the GIL goes to the line that most often holds it."""
        is_late = samples >= LATE_SAMPLES
        looks = self._late if is_late else self._prompt
        if seen in looks or len(looks) < _MOST_LINES:
            looks[seen] += 1
            if is_late:
                self._late_samples[seen] += samples
        if not is_late or self._holds_gil(seen):
            return seen
        likeliest = max(filter(self._holds_gil, self._late), key=self._late.__getitem__, default=seen)
        return likeliest if self._late[likeliest] > _LEAST_SEEN_SHARE * self._late[seen] else seen

    def _holds_gil(self, seen: Sighting) -> bool:
        """A call of n samples is seen promptly only near its end: about LATE_SAMPLES times in n."""
        late = self._late[seen]
        if not late:
            return False
        most_prompt_share = min(0.5, LATE_SAMPLES * late / self._late_samples[seen])
        return self._prompt[seen] < most_prompt_share * (late + self._prompt[seen])
