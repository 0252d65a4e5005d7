"""How many batches a loader's workers load for each one that the loop is seen to train on."""

from typing import NamedTuple


class BatchCounts(NamedTuple):
    """Since the run began."""

    passes: int
    """Over any loader."""
    loaded: float
    trained: int


class BatchRatio:
    """Takes it from the longest stretch of steps in which no pass began.

    A pass may be a validation's, and one that resumes may begin by skipping batches.
    """

    def __init__(self) -> None:
        self.at_least = 1.0
        self._start: BatchCounts | None = None
        self._most_trained = 0

    def note(self, now: BatchCounts, *, most_loaded_ahead: int) -> None:
        start = self._start
        if start is None or start.passes != now.passes:
            self._start = now
            return
        trained = now.trained - start.trained
        if trained > self._most_trained:
            self._most_trained = trained
            self.at_least = max(1.0, (now.loaded - start.loaded - most_loaded_ahead) / trained)
