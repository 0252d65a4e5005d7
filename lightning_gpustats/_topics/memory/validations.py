"""What validations leave behind. The tape's marks show where each ends."""

import sys
from collections.abc import Callable

from lightning_gpustats._core.tape import Tape
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._records.labels import CHECKPOINT, VALIDATION
from lightning_gpustats._util.notices import Guard

Reading = dict[str, float]
"""MiB of "host", and of "gpu" where there is one."""


class Validations:
    def __init__(self, tape: Tape, read: Callable[[], Reading], guard: Guard) -> None:
        self.count = 0
        self.batches = 0
        """Those that the latest validation has finished."""
        self._tape = tape
        self._read = read
        self._guard = guard
        self._before: Reading | None = None
        """None outside a validation."""
        self._left_mib = new_sums()
        self._error_id: int | None = None
        self._outer_error_id: int | None = None
        """A run may lie inside an `except` block, as a retry does."""

    def on_pause(self, label: str) -> None:
        if label == VALIDATION and self._before is None:
            with self._guard:
                self._before = self._read()
                self._outer_error_id = id(sys.exc_info()[1])
                self.batches = 0
                self._tape.listen(self._follow)

    def _follow(self, ended: str) -> None:
        label = self._tape.label
        if not label.startswith((VALIDATION, CHECKPOINT)):
            self._end()
        elif label == ended:  # Only a batch's end places a mark without a change of label.
            self.batches += 1

    def _end(self) -> None:
        before = self._before or {}
        self._before = None
        self._tape.stop_listening(self._follow)
        error = sys.exc_info()[1]
        if id(error) == self._outer_error_id:
            error = None
        self._error_id = None if error is None else id(error)
        self.count += 1
        if self.count > 1 and error is None:  # The first also sets up what the others use.
            with self._guard:
                for place, mib in self._read().items():
                    self._left_mib[place] += mib - before.get(place, mib)

    def mean_left_mib(self, place: str) -> float:
        return self._left_mib.get(place, 0.0) / max(1, self.count - 1)

    def raised(self, error: BaseException) -> bool:
        """Tells whether this error came out of a validation."""
        return id(error) == self._error_id or self._before is not None
