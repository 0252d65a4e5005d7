"""Follows the program's other threads: where they run, and how long training waits for the GIL.

A thread that waits for the GIL sleeps, for up to Python's switch interval at a time. So the wait is the
training thread's time off its core, as far as its own sleeps and another thread's turns can account for it.
"""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.sampling.call_tree import path_of
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._private_api import bytecode, stack_copy
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.pauses import GilHolder, PausesOfRank
from lightning_gpustats._topics.pauses.gil_spells import WAITING_FOR_OTHER_THINGS, GilSpells
from lightning_gpustats._util import clock, frames, host
from lightning_gpustats._util.frames import Frame

BUSY_CORES = 0.02
"""A thread that uses less can cost no notable share of the time."""
_LEAST_RUN_S = 0.002
"""A thread is not looked at again before it has run this long, since a look takes about as much."""
_WAIT_FOR_EACH_SECOND_RUN = 3.0
"""To hand the GIL over and back takes time too, which matters where a thread runs in short turns."""
_FEWEST_SLEEPS = 8
"""Fewer may be stray ones, and count only in part."""
_PROBING_CPU_S = 0.05
_LASTING_CPU_SHARE = 0.0005
"""For reading the training thread's clocks in probe steps. A progress bar's thread may be busy throughout."""
_MOST_THREADS = 64
_MOST_LINES = 100
_NOT_THE_USERS = ("gpustats-", *stack_copy.NOT_PYTHONS_THREADS)


class _ThreadReading(NamedTuple):
    """One reading of the training thread."""

    at: float
    runnable_s: float
    sleeps: int


class _Stretches(NamedTuple):
    """The sums of the training thread's time under one label."""

    number: int = 0
    wall_s: float = 0.0
    asleep_s: float = 0.0
    sleeps: int = 0

    def plus(self, began: _ThreadReading, ended: _ThreadReading) -> "_Stretches":
        wall_s = ended.at - began.at
        asleep_s = max(0.0, wall_s - (ended.runnable_s - began.runnable_s))
        sleeps = ended.sleeps - began.sleeps
        return _Stretches(
            self.number + 1, self.wall_s + wall_s, self.asleep_s + asleep_s, self.sleeps + sleeps
        )

    @property
    def awake_s(self) -> float:
        return self.wall_s - self.asleep_s

    def waiting_s_by_length(self, wait_s: float) -> float:
        """Sleeps that are far longer than a wait for the GIL show that each stretch has one of its own."""
        if self.asleep_s > 2 * wait_s * self.sleeps:
            return wait_s * max(0, self.sleeps - self.number)
        return min(self.asleep_s, wait_s * self.sleeps)

    def waiting_s_like(self, optimizer: "_Stretches", switch_interval_s: float) -> float:
        """Returns its wait if it lost as much as the optimizer did, for each second that it was awake.

        A brief optimizer meets the other thread too seldom to show how long one wait is.
        """
        has_own_sleeps = optimizer.asleep_s > switch_interval_s * optimizer.sleeps
        if has_own_sleeps or optimizer.awake_s <= 0:
            return 0.0
        trust = min(1.0, optimizer.sleeps / _FEWEST_SLEEPS)
        expected_s = trust * self.awake_s * optimizer.asleep_s / optimizer.awake_s
        return min(expected_s, self.asleep_s, switch_interval_s * max(0, self.sleeps - self.number))


class GilCollector(Collector):
    name = "other threads"
    ticks_first = True  # While a thread keeps the GIL, each file that another collector reads takes long.

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._training_thread = threading.current_thread()
        self._switch_interval_s = sys.getswitchinterval()
        # The other threads, as the ticks find them.
        self._read_at = time.monotonic()
        self._last_read: dict[int | None, tuple[float, int]] | None = None
        """By native id: its time on a core, and its sleeps."""
        self._is_any_busy = False
        self._steady_s = 0.0
        self._most_wait_s = 0.0
        """What they can have cost in that time."""
        self._holding_lines: set[tuple[str, frames.Line]] = set()
        """These are named first, since a thread that polls is mostly seen at its sleep."""
        self._suspects_seen = 0
        self._turns_s = 0.0
        """One turn's length, for each time that one of them was seen to run plain Python."""
        self._running_s = defaultdict[tuple[str, frames.Line], float](float)
        self._spells = GilSpells(self._training_thread.native_id, self._switch_interval_s)
        # The training thread, by label, in the probe steps that came while one was busy.
        self._allowance = clock.CpuAllowance(_PROBING_CPU_S, _LASTING_CPU_SHARE)
        self._last_mark: _ThreadReading | None = None
        self._by_label: dict[str, _Stretches] = {}

    def tick(self) -> None:
        if not self.context.options.stacks:
            return
        span_s = time.monotonic() - self._read_at
        self._read_at += span_s
        is_steady = self.context.tape.is_steady
        self._steady_s += span_s * is_steady
        is_first_tick = self._last_read is None
        before = self._last_read or {}
        self._last_read = {}
        is_any_busy = False
        for thread in self._other_threads():
            running_s = host.cpu_s_of_thread(thread.native_id)
            running_before_s, sleeps_before = before.get(thread.native_id, (0.0, 0))
            if is_first_tick:
                running_before_s = running_s
            ran_s = running_s - running_before_s
            if ran_s < _LEAST_RUN_S and sleeps_before:
                self._last_read[thread.native_id] = (running_before_s, sleeps_before)
                continue
            is_busy = ran_s > BUSY_CORES * span_s
            # Before any file is read, after which a thread that keeps the GIL may be gone.
            stack = stack_copy.of_thread(thread.ident or 0) if ran_s > 0 else ()
            sleeps = host.sleeps(thread.native_id)
            self._last_read[thread.native_id] = (running_s, sleeps)
            if stack:
                self.context.shared.other_threads.add(path_of(stack, thread.name), ran_s)
            if stack and is_busy and is_steady:
                is_any_busy = True
                self._note_suspect(thread.name, stack, ran_s, max(1, sleeps - sleeps_before))
        self._is_any_busy = is_any_busy
        self._spells.look(filter(None, self._last_read))

    def on_steps(self, block: StepBatch) -> None:
        self._spells.recent_steps.append(block.steps)

    def _other_threads(self) -> list[threading.Thread]:
        others = [each for each in threading.enumerate() if each is not self._training_thread]
        return [each for each in others if not each.name.startswith(_NOT_THE_USERS)][:_MOST_THREADS]

    def _note_suspect(self, name: str, stack: Sequence[Frame], ran_s: float, sleeps: int) -> None:
        """Notes a thread that may hold the GIL.

        A thread that works without the GIL is never asked for it, and so seldom sleeps.
        """
        most_wait_s = min(_WAIT_FOR_EACH_SECOND_RUN * ran_s, sleeps * self._switch_interval_s)
        self._most_wait_s += most_wait_s
        self._suspects_seen += 1
        holds_gil = stack[0].instruction and bytecode.is_interpreting(*stack[0].instruction)
        if holds_gil:
            self._turns_s += min(ran_s / max(1, sleeps), self._switch_interval_s)
        line = frames.blame(stack) or stack[0].line
        if (name, line) in self._running_s or len(self._running_s) < _MOST_LINES:
            self._running_s[name, line] += min(ran_s, most_wait_s)
            if holds_gil:
                self._holding_lines.add((name, line))

    def probe(self, probe: Probe) -> None:
        if self._is_any_busy and self._allowance.is_left():
            self._last_mark = None
            probe.listen(self._on_mark)

    def _on_mark(self, ended: str) -> None:
        before = self._last_mark
        with self._allowance:
            now = _ThreadReading(clock.now(), clock.thread_cpu_s() + host.starved_s(), host.sleeps())
        self._last_mark = now
        if before is None or ended.startswith(WAITING_FOR_OTHER_THINGS):
            return
        self._by_label[ended] = self._by_label.get(ended, _Stretches()).plus(before, now)

    def _usual_wait_s(self, by_label: dict[str, _Stretches]) -> float:
        """Returns how long one wait for the GIL is, by the larger of two figures that both err low."""
        # An optimizer has nothing else to wait for. A few stray sleeps must not pass for its usual ones.
        plain = by_label.get("optimizer") or by_label.get("forward") or _Stretches()
        as_measured_s = plain.asleep_s / max(1, plain.sleeps, 2 * plain.number)
        by_their_turns_s = self._turns_s / max(1, self._suspects_seen)
        return min(max(as_measured_s, by_their_turns_s), self._switch_interval_s)

    def _waits_s(self) -> dict[str, float]:
        """Returns the wait for the GIL by label."""
        if not self._steady_s:
            return {}
        by_label = self._by_label.copy()
        wait_s = self._usual_wait_s(by_label)
        steady = self.context.ledger.steady.copy()
        optimizer = by_label.get("optimizer", _Stretches())
        waits_s = {}
        for label, each in by_label.items():
            by_length_s = each.waiting_s_by_length(wait_s)
            like_optimizer_s = each.waiting_s_like(optimizer, self._switch_interval_s)
            if each.wall_s > 0:
                waits_s[label] = steady.seconds[label] * max(by_length_s, like_optimizer_s) / each.wall_s
        all_s = sum(waits_s.values())
        most_s = steady.total_s * self._most_wait_s / self._steady_s
        return {label: span * min(1.0, most_s / all_s) for label, span in waits_s.items() if span > 0}

    def evidence(self) -> Iterator[PausesOfRank]:
        in_spells_s = dict(self._spells.waits_s.copy())
        waits_s = max(self._waits_s(), in_spells_s, key=lambda waits: sum(waits.values()))  # Both err low.
        running_s = self._running_s.copy()
        if not (waits_s and running_s):
            return
        by_thread = new_sums()
        for (name, _), span in running_s.items():
            by_thread[name] += span
        thread = max(by_thread, key=by_thread.__getitem__)
        lines = [key for key in running_s if key[0] == thread]
        _, (file, number, function) = max(lines, key=lambda key: (key in self._holding_lines, running_s[key]))
        place = Place(frames.shown(file), number, function, rank=self.context.job.rank)
        holder = GilHolder(thread, round(min(1.0, by_thread[thread] / self._steady_s), 2), place)
        yield PausesOfRank(gil_holder=holder, gil_waits_s=waits_s)
