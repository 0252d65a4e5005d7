"""A background loop with one query in flight. It never touches the user's loop, a logger or CUDA."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from lightning_gpustats._topics.gpu.driver.connection import Connection, Reading
from lightning_gpustats._topics.gpu.driver.passes import PassSchedule
from lightning_gpustats._util import clock
from lightning_gpustats._util.background import UNTIL_WOKEN, BackgroundLoop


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
        """Starts at once. `on_result` is called on the poller's thread, and must not raise."""
        self.schedule = PassSchedule()
        self.running: Query | None = None
        self._connection = connection
        self._on_result = on_result
        self._next: Query | None = None
        self._changed = threading.Condition()
        # The connection is closed on the loop's thread, so that nvmlShutdown never meets a call in flight.
        self._loop = BackgroundLoop("poller", self._take_turn, at_end=connection.close)
        self._loop.start()

    def ask(self, step: int | None = None, in_s: float = 0.0) -> Query:
        """Takes the place of a query that has not started. Does not block."""
        query = Query(step, clock.Deadline(in_s))
        with self._changed:
            self._next = query
        self._loop.wake()
        return query

    def cancel(self, query: Query | None) -> bool:
        """Tells whether it had not started."""
        with self._changed:
            is_waiting = query is not None and self._next is query
            if is_waiting:
                self._next = None
        return is_waiting

    def wait(self, query: Query, seconds: float) -> bool:
        """Tells whether it was answered, and `on_result` done, in that time."""
        with self._changed:
            return self._changed.wait_for(
                lambda: query.result is not None and self.running is not query, seconds
            )

    def stop(self, wait_s: float) -> None:
        """Stops the poller.

        A thread that is stuck in the driver is abandoned. It cleans up if it ever returns.
        """
        self._loop.ask_to_stop()
        self._connection.abort()
        self._loop.join(wait_s)

    def _take_turn(self) -> float:
        with self._changed:
            query = self._next
            if query is None:
                return UNTIL_WOKEN
            if due_in_s := query.due.left_s:
                return due_in_s
            query.started_at = clock.now()
            self.running = query
            self._next = None
        self._answer(query)
        with self._changed:
            self.running = None
            self._changed.notify_all()
        return 0.0

    def _answer(self, query: Query) -> None:
        is_brief = query.step is not None and self.schedule.is_brief(query.started_at)
        try:
            query.result = self._connection.read(brief=is_brief)
            self.schedule.note(brief=is_brief, asked_at=query.started_at, answered_at=clock.now())
        except Exception as error:  # noqa: BLE001
            query.result = error
        query.latency_s = clock.now() - query.started_at
        if self._on_result and not self._loop.is_stopping:
            self._on_result(query)
