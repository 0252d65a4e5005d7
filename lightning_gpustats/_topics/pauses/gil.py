"""Follows the program's other threads: where they run, and how long training waits for the GIL.

A thread that waits for the GIL sleeps, for up to Python's switch interval at a time. So the wait is the
training thread's time off its core, as far as its own sleeps and another thread's turns can account for it.
"""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.sampling.call_tree import path_of
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._private_api import bytecode, stack_copy
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.pauses import GilHolder, PausesOfRank
from lightning_gpustats._topics.pauses.gil_sleeps import ThreadReading, TrainingSleeps
from lightning_gpustats._topics.pauses.gil_spells import WAITING_FOR_OTHER_THINGS, GilSpells
from lightning_gpustats._topics.pauses.gil_turns import ThreadTurns
from lightning_gpustats._util import clock, frames, host
from lightning_gpustats._util.frames import Frame

BUSY_CORES = 0.02
"""A thread that uses less can cost no notable share of the time."""
_LEAST_RUN_S = 0.002
"""A thread is not looked at again before it has run this long, since a look takes about as much."""
_PROBING_CPU_S = 0.05
_LASTING_CPU_SHARE = 0.0005
"""For reading the training thread's clocks in probe steps. A progress bar's thread may be busy throughout."""
_MOST_THREADS = 64
_MOST_LINES = 100
_NOT_THE_USERS = ("gpustats-", *stack_copy.NOT_PYTHONS_THREADS)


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
        self._turns: dict[str, ThreadTurns] = {}
        """By name, of those that were ever busy."""
        self._busy: list[ThreadTurns] = []
        self._steady_s = 0.0
        self._holding_lines: set[tuple[str, frames.Line]] = set()
        """These are named first, since a thread that polls is mostly seen at its sleep."""
        self._suspects_seen = 0
        self._turns_s = 0.0
        """One turn's length, for each time that one of them was seen to run plain Python."""
        self._running_s = defaultdict[tuple[str, frames.Line], float](float)
        self._spells = GilSpells(self._training_thread.native_id, self._switch_interval_s)
        # The training thread, by label, in the probe steps that came while one was busy.
        self._allowance = clock.CpuAllowance(_PROBING_CPU_S, _LASTING_CPU_SHARE)
        self._last_mark: ThreadReading | None = None
        self._sleeps = TrainingSleeps()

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
        busy = []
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
                turns = self._turns_of(thread)
                busy.append(turns)
                new_sleeps = max(1, sleeps - sleeps_before)
                most_wait_s = turns.add(span_s, ran_s, new_sleeps, self._switch_interval_s)
                self._note_suspect(turns, stack, min(ran_s, most_wait_s), turn_s=ran_s / new_sleeps)
        self._busy = busy
        self._spells.look(filter(None, self._last_read))

    def on_steps(self, block: StepBatch) -> None:
        self._spells.recent_steps.append(block.steps)

    def _other_threads(self) -> list[threading.Thread]:
        others = [each for each in threading.enumerate() if each is not self._training_thread]
        return [each for each in others if not each.name.startswith(_NOT_THE_USERS)][:_MOST_THREADS]

    def _turns_of(self, thread: threading.Thread) -> ThreadTurns:
        """Threads of one name share their sums. So do the later ones, where a program starts very many."""
        has_room = thread.name in self._turns or len(self._turns) < _MOST_THREADS
        key = thread.name if has_room else ""
        turns = self._turns.setdefault(key, ThreadTurns())
        turns.name = thread.name
        turns.native_id = thread.native_id
        return turns

    def _note_suspect(
        self, turns: ThreadTurns, stack: Sequence[Frame], running_s: float, turn_s: float
    ) -> None:
        """Notes where a thread that may hold the GIL was seen."""
        self._suspects_seen += 1
        holds_gil = stack[0].instruction and bytecode.is_interpreting(*stack[0].instruction)
        if holds_gil:
            turns.is_seen_interpreting = True
            self._turns_s += min(turn_s, self._switch_interval_s)
        key = (turns.name, frames.blame(stack) or stack[0].line)
        if key in self._running_s or len(self._running_s) < _MOST_LINES:
            self._running_s[key] += running_s
            if holds_gil:
                self._holding_lines.add(key)

    def probe(self, probe: Probe) -> None:
        if self._busy and self._allowance.is_left():
            self._last_mark = None
            self._sleeps.begin_step()
            probe.listen(self._on_mark)

    def _on_mark(self, ended: str) -> None:
        before = self._last_mark
        with self._allowance:
            for turns in self._busy:
                turns.look()
            now = ThreadReading(clock.now(), clock.thread_cpu_s() + host.starved_s(), host.sleeps())
        self._last_mark = now
        if before is None or ended.startswith(WAITING_FOR_OTHER_THINGS):
            return
        self._sleeps.add(ended, before, now)

    def _waits_s(self) -> dict[str, float]:
        """Returns the wait for the GIL by label."""
        others_can_cost_s = sum(turns.most_wait_s for turns in self._turns.copy().values())
        if not (self._steady_s and others_can_cost_s):
            return {}
        one_turn_s = self._turns_s / max(1, self._suspects_seen)
        shares = self._sleeps.shares_waiting(one_turn_s, self._switch_interval_s)
        steady = self.context.ledger.steady.copy()
        waits_s = {label: steady.seconds[label] * share for label, share in shares.items()}
        all_s = sum(waits_s.values())
        most_s = steady.total_s * others_can_cost_s / self._steady_s
        return {label: span * min(1.0, most_s / all_s) for label, span in waits_s.items() if span > 0}

    def evidence(self) -> Iterator[PausesOfRank]:
        in_spells_s = dict(self._spells.waits_s.copy())
        waits_s = max(self._waits_s(), in_spells_s, key=lambda waits: sum(waits.values()))
        running_s = self._running_s.copy()
        if not (waits_s and running_s):
            return
        holding_shares = {turns.name: turns.holding_share for turns in self._turns.copy().values()}
        by_thread = new_sums()
        for (name, _), span in running_s.items():
            by_thread[name] += span
        thread = max(by_thread, key=lambda name: by_thread[name] * holding_shares.get(name, 1.0))
        lines = [key for key in running_s if key[0] == thread]
        _, (file, number, function) = max(lines, key=lambda key: (key in self._holding_lines, running_s[key]))
        place = Place(frames.shown(file), number, function, rank=self.context.job.rank)
        holder = GilHolder(thread, round(min(1.0, by_thread[thread] / self._steady_s), 2), place)
        yield PausesOfRank(gil_holder=holder, gil_waits_s=waits_s)
