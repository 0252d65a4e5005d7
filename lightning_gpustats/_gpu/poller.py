"""A daemon thread with one query in flight. It never touches the loop, a logger or CUDA."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from lightning_gpustats._base import clock
from lightning_gpustats._gpu.connection import Connection, Reading
from lightning_gpustats._gpu.passes import PassSchedule


@dataclass
class Query:
    step: int | None
    """None at a run's start and end."""
    due: clock.Deadline
    started_at: float = 0.0
    latency_s: float = 0.0
    result: Reading | Exception | None = None


class GpuPoller:
    def __init__(self, connection: Connection, on_result: Callable[[Query], object] | None = None) -> None:
        """`on_result` is called on the poller's thread, and must not raise."""
        self.schedule = PassSchedule()
        self.running: Query | None = None
        self._connection = connection
        self._on_result = on_result
        self._next: Query | None = None
        self._is_stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="gpustats-poller", daemon=True)
        try:
            self._thread.start()
        except BaseException:  # A signal, while we wait for the thread to begin. Nobody else can stop it.
            self._tell_to_stop()
            raise

    def ask(self, step: int | None = None, in_s: float = 0.0) -> Query:
        """Takes the place of a query that has not started. Does not block."""
        with self._changed:
            self._next = query = Query(step, clock.Deadline(in_s))
            self._changed.notify_all()
        return query

    def cancel(self, query: Query | None) -> bool:
        """Tells whether it had not started."""
        with self._changed:
            if is_waiting := query is not None and self._next is query:
                self._next = None
        return is_waiting

    def wait(self, query: Query, seconds: float) -> bool:
        """Tells whether it was answered, and `on_result` done, in that time."""
        with self._changed:
            return self._changed.wait_for(
                lambda: query.result is not None and self.running is not query, seconds
            )

    def stop(self, wait_s: float) -> None:
        """A thread that is stuck in the driver is abandoned. It cleans up if it ever returns."""
        self._tell_to_stop()
        self._connection.abort()
        self._thread.join(wait_s)

    def _tell_to_stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def _take_next(self) -> Query | None:
        with self._changed:
            self.running = None
            self._changed.notify_all()
            while not self._is_stopped and (self._next is None or self._next.due.left_s):
                self._changed.wait(self._next.due.left_s if self._next else None)
            if self._next and not self._is_stopped:
                self._next.started_at = clock.now()
                self.running, self._next = self._next, None
            return self.running

    def _serve(self) -> None:
        while query := self._take_next():
            brief = query.step is not None and self.schedule.is_brief(query.started_at)
            try:
                query.result = self._connection.read(brief=brief)
                self.schedule.note(brief=brief, asked_at=query.started_at, answered_at=clock.now())
            except Exception as error:  # noqa: BLE001
                query.result = error
            query.latency_s = clock.now() - query.started_at
            if self._on_result and not self._is_stopped:
                self._on_result(query)
        # On this thread, so that nvmlShutdown never meets a call in flight.
        self._connection.close()
