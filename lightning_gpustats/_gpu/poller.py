"""A daemon thread with one query in flight. It never touches the Trainer, a logger or CUDA."""

import queue
import threading
from dataclasses import dataclass

from lightning_gpustats._base import clock
from lightning_gpustats._gpu.connection import Connection, Reading
from lightning_gpustats._gpu.passes import PassSchedule


@dataclass(frozen=True)
class QueryResult:
    result: Reading | Exception
    at: float
    latency_s: float


class GpuPoller:
    """All methods are for the one thread that owns the sampler."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.schedule = PassSchedule()
        self._questions: queue.SimpleQueue[tuple[float, bool] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[QueryResult] = queue.SimpleQueue()
        self.asked_at: float | None = None
        """When the query that is still out was asked for."""
        self._thread = threading.Thread(target=self._serve, name="gpustats-sampler", daemon=True)
        self._thread.start()

    def ask(self, *, in_full: bool = False) -> bool:
        """Start a query, unless one is out. Does not block."""
        if self.asked_at is not None:
            return False
        self.asked_at = clock.now()
        self._questions.put((self.asked_at, not in_full and self.schedule.is_brief(self.asked_at)))
        return True

    def take(self, wait_s: float = 0.0) -> QueryResult | None:
        if self.asked_at is None or (not wait_s and self._answers.empty()):
            return None
        try:
            answer = self._answers.get(timeout=wait_s)
        except queue.Empty:
            return None
        self.asked_at = None
        return answer

    def stop(self, wait_s: float) -> None:
        """A thread that is stuck in the driver is abandoned. It cleans up if it ever returns."""
        self._questions.put(None)
        self._connection.abort()
        self._thread.join(wait_s)

    def _serve(self) -> None:
        for asked_at, brief in iter(self._questions.get, None):
            result: Reading | Exception
            try:
                result = self._connection.read(brief=brief)
            except Exception as error:  # noqa: BLE001
                result = error
            at = clock.now()
            if isinstance(result, Reading):
                self.schedule.note(brief=brief, asked_at=asked_at, answered_at=at)
            self._answers.put(QueryResult(result, at, at - asked_at))
        # On this thread, so that nvmlShutdown never meets a call in flight.
        self._connection.close()
