"""Keeps each batch's backward passes and collectives, from which a hang shows who left the usual path."""

from collections import deque

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._private_api import distributed
from lightning_gpustats._topics.hangs.standstill import Past

_REMEMBERED_BATCHES = 32
_REMEMBERED_OPERATIONS = 16


class History(Collector):
    name = "which hung rank is at fault"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._batches = 0
        self._backwards = 0
        self._is_past_backward = False
        self._collectives_after: deque[int] = deque(maxlen=_REMEMBERED_BATCHES)

    def start(self) -> None:
        self.context.tape.listen(self._note_mark)

    def _note_mark(self, ended: str) -> None:
        tape = self.context.tape
        if tape.batches + tape.skipped_batches > self._batches:
            self._end_batch()
        if tape.label == "backward":
            self._is_past_backward = True

    def _end_batch(self) -> None:
        self._batches += 1
        self._backwards += self._is_past_backward
        self._is_past_backward = False
        if (collectives := distributed.collectives_so_far()) is not None:
            self._collectives_after.append(collectives)

    def past(self, *, with_operations: bool) -> Past:
        """Returns what the rank has done so far. On any thread, while the loop stands still."""
        operations = None
        if with_operations:
            latest = distributed.latest_collectives()[-_REMEMBERED_OPERATIONS:]
            operations = {str(number): name for number, name in latest}
        counts = tuple(self._collectives_after.copy())
        return Past(self._batches, self._backwards, self._is_past_backward, counts, operations)
