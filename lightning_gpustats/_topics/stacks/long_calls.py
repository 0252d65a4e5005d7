"""Gives the time of a long C call that held the GIL to its own line.

Such a call can be seen only as it returns. Where a third thread, such as a progress bar's, gets the GIL
first, the watched one runs on, and the look that stands for the whole call finds it at a later line.
"""

from collections import Counter, defaultdict

from lightning_gpustats._core.sampling.activities import Sighting

LATE_SAMPLES = 4
"""A look that stands for this many samples was kept waiting for the GIL."""
_LEAST_SEEN_SHARE = 0.25
"""Of the late looks at a later line. Where several threads wait for the GIL, most miss the call itself."""
_MOST_PROMPT_LOOKS = 0.5
"""For each late one. A call that holds the GIL is seen promptly only near its end."""
_MOST_LINES = 1000


class LongCalls:
    """For one line of the budget, and one thread."""

    def __init__(self) -> None:
        self._late = defaultdict[Sighting, Counter[int]](Counter)
        """How many late looks each line has had, by their length's power of two."""
        self._prompt = Counter[Sighting]()

    def credit(self, seen: Sighting, samples: int) -> Sighting:
        """A late look at a line that gives up the GIL goes to the line that most often holds it that long."""
        if samples < LATE_SAMPLES:
            if seen in self._prompt or len(self._prompt) < _MOST_LINES:
                self._prompt[seen] += 1
            return seen
        if seen not in self._late and len(self._late) >= _MOST_LINES:
            return seen
        length = samples.bit_length()
        self._late[seen][length] += 1
        if self._holds_gil(seen):
            return seen
        holders = [line for line in self._late if self._holds_gil(line) and not _comes_after(line, seen)]
        likeliest = max(holders, key=lambda line: self._late[line][length], default=seen)
        is_seen_enough = self._late[likeliest][length] > _LEAST_SEEN_SHARE * self._late[seen][length]
        return likeliest if is_seen_enough else seen

    def _holds_gil(self, seen: Sighting) -> bool:
        return self._prompt[seen] < _MOST_PROMPT_LOOKS * self._late[seen].total()


def _comes_after(later: Sighting, earlier: Sighting) -> bool:
    """Whether it lies further down in the same function. No look misses a call that is to come."""
    if not (later.line and earlier.line):
        return False
    (file, number, function), (earlier_file, earlier_number, earlier_function) = later.line, earlier.line
    return (file, function) == (earlier_file, earlier_function) and number > earlier_number
