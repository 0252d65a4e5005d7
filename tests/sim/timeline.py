"""When one simulated device does the work that it is given. Times are seconds on the stand-in's clock."""

from collections import deque
from dataclasses import dataclass, field
from math import inf

QUEUE_SLOTS = 1024
"""About as many launches as CUDA takes before it makes the host wait."""


@dataclass
class Held:
    """A launch or a mark behind a collective whose end is not yet known."""

    queued_at: float
    seconds: float
    is_launch: bool
    done_at: float = inf


@dataclass
class Meeting:
    """A collective that some rank may not have reached. `arrival` tells when the last of them did."""

    arrival: object
    behind: list[Held] = field(default_factory=list)


class Timeline:
    """The device does one thing at a time, so it is mostly one number: the time until which it is busy.

    `activity` is told when the device is busy, so that the simulated driver can give its utilization.
    """

    def __init__(self, clock, activity, queue_slots=QUEUE_SLOTS):
        self.busy_until = 0.0
        """Leaves out the unfinished meetings, and whatever is behind them."""
        self.meetings = deque()
        self.activity = activity
        self._clock = clock
        self._queue_slots = queue_slots
        self._launches_end_at = deque()
        self._launches_held = 0

    def launch(self, seconds):
        """Queues work. Blocks only while the queue is full."""
        self._wait_for_a_slot()
        if self.meetings:
            self.meetings[-1].behind.append(Held(self._clock.now(), seconds, is_launch=True))
            self._launches_held += 1
        else:
            self._run(self._clock.now(), seconds)

    def hold_mark(self):
        """For an event that is recorded while there are unfinished meetings."""
        mark = Held(self._clock.now(), 0.0, is_launch=False)
        self.meetings[-1].behind.append(mark)
        return mark

    def wait(self):
        """Blocks until all that has been queued is done."""
        self.settle(block=True)
        self.sleep_until(self.busy_until)

    def sleep_until(self, time):
        seconds = time - self._clock.now()
        if seconds > 0:
            self._clock.sleep(seconds)

    def meet(self, announce, queued_at):
        """Queues a collective, which keeps the device busy until every rank's device has reached it.

        The collective before it may be unfinished. So this device's arrival is announced in two parts: a time
        that it cannot precede, and the work that it must do once that earlier collective has ended.
        """
        self.settle()
        earliest = self.busy_until
        work_s = 0.0
        if self.meetings:
            for held in self.meetings[-1].behind:
                earliest = max(earliest, held.queued_at) + held.seconds
                work_s += held.seconds
        earliest = max(earliest, queued_at)
        self.activity.busy(earliest, inf)
        self.meetings.append(Meeting(announce(earliest, work_s)))

    def settle(self, block=False):
        """Gives times to what stood behind the collectives that every rank has reached."""
        while self.meetings and (block or self.meetings[0].arrival.is_known()):
            meeting = self.meetings.popleft()
            self.busy_until = meeting.arrival.time()
            self.activity.idle_from(self.busy_until)
            for held in meeting.behind:
                if held.is_launch:
                    self._launches_held -= 1
                    self._run(held.queued_at, held.seconds)
                held.done_at = max(held.queued_at, self.busy_until)
            if self.meetings:
                self.activity.busy(self.busy_until, inf)

    def _run(self, queued_at, seconds):
        start = max(queued_at, self.busy_until)
        self.busy_until = start + seconds
        self._launches_end_at.append(self.busy_until)
        if seconds:
            self.activity.busy(start, self.busy_until)

    def _wait_for_a_slot(self):
        self.settle(block=self._launches_held >= self._queue_slots)
        while len(self._launches_end_at) + self._launches_held >= self._queue_slots:
            self.sleep_until(self._launches_end_at.popleft())
