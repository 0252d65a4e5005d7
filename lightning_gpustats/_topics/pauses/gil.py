"""Follows the program's other threads: where they run, and how long training waits for the GIL.

A thread that waits for the GIL sleeps, for up to Python's switch interval at a time. So the wait is the
training thread's time asleep, as far as the other threads' work can explain it, going by a few trials.
"""

import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.sampling.call_tree import path_of
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._private_api import bytecode, stack_copy
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.pauses import GilHolder, PausesOfRank
from lightning_gpustats._topics.pauses.brief_threads import BriefThreads
from lightning_gpustats._topics.pauses.gil_probes import Busy, GilProbes
from lightning_gpustats._topics.pauses.gil_spells import GilSpells
from lightning_gpustats._topics.pauses.gil_suspects import Suspect
from lightning_gpustats._util import background, frames, host
from lightning_gpustats._util.frames import Frame

BUSY_CORES = 0.02
"""A thread that uses less can cost no notable share of the time."""
_LEAST_RUN_S = 0.002
"""A thread is not looked at again before it has run this long, since a look takes about as much."""
_MOST_THREADS = 64
_MOST_LINES = 100


@dataclass
class _SeenLine:
    """The sums of one line, at which the threads of one name were seen."""

    thread: str
    line: frames.Line
    running_s: float = 0.0
    has_held_gil: bool = False
    """Whether it ran plain Python there. That ranks high, since one that polls is mostly seen asleep."""
    is_for_the_user: bool = False
    """Whether the user's code was on its stack. That ranks first, since a pool's thread is often at rest."""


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
        self._suspects: dict[str, Suspect] = {}
        """By name, of those that were ever busy."""
        self._seen_lines: dict[tuple[str, frames.Line], _SeenLine] = {}
        self._brief = BriefThreads()
        self._spells = GilSpells(self._training_thread.native_id, self._switch_interval_s)
        self._probes = GilProbes(context, self._switch_interval_s, self.guard)

    def tick(self) -> None:
        if not self.context.options.stacks:
            return
        self._brief.search_for_one()
        span_s = time.monotonic() - self._read_at
        self._read_at += span_s
        is_steady = self.context.tape.is_steady
        is_first_tick = self._last_read is None
        before = self._last_read or {}
        self._last_read = {}
        busy: dict[int | None, Suspect] = {}
        busy_ran_s = 0.0
        for thread in self._other_threads():
            running_s = host.cpu_s_of_thread(thread.native_id)
            running_before_s, sleeps_before = before.get(thread.native_id, (0.0, 0))
            if is_first_tick:
                running_before_s = running_s
            ran_s = running_s - running_before_s
            if ran_s < _LEAST_RUN_S and sleeps_before:
                self._last_read[thread.native_id] = (running_before_s, sleeps_before)
                continue
            is_new = is_steady and ran_s > 0 and thread.native_id not in before
            self._brief.has_seen_one |= is_new
            is_busy = is_new or ran_s > BUSY_CORES * span_s
            # Before any file is read, after which a thread that keeps the GIL may be gone.
            stack = stack_copy.of_thread(thread.ident or 0) if ran_s > 0 else ()
            sleeps = host.sleeps(thread.native_id)
            self._last_read[thread.native_id] = (running_s, sleeps)
            if stack:
                self.context.shared.other_threads.add(path_of(stack, thread.name), ran_s)
            if stack and is_busy and is_steady:
                suspect = busy[thread.native_id] = self._suspect_for(thread)
                suspect.span_s += span_s
                suspect.ran_s += ran_s
                busy_ran_s += ran_s
                # One that works without the GIL in long calls is never asked for it, and so seldom sleeps.
                in_turns_s = max(1, sleeps - sleeps_before) * self._switch_interval_s
                self._note_line(thread.name, stack, min(ran_s, in_turns_s))
        self._spells.look(filter(None, self._last_read))
        self._tell_probes(busy, busy_ran_s, span_s, is_steady=is_steady)

    def _tell_probes(
        self, busy: dict[int | None, Suspect], ran_s: float, span_s: float, *, is_steady: bool
    ) -> None:
        ran_s += self._brief.tick(is_steady=is_steady)
        suspects = Busy(busy, self._brief if self._brief.has_seen_one else None)
        is_any_busy = ran_s > BUSY_CORES * span_s
        self._probes.tick(span_s * is_steady, suspects if is_any_busy else None, ran_s)

    def on_steps(self, block: StepBatch) -> None:
        self._spells.recent_steps.append(block.steps)

    def _other_threads(self) -> list[threading.Thread]:
        others = [each for each in threading.enumerate() if each is not self._training_thread]
        return list(filter(_is_the_users, others))[:_MOST_THREADS]

    def _suspect_for(self, thread: threading.Thread) -> Suspect:
        """Threads of one name share their sums. So do the later ones, where a program starts very many."""
        has_room = thread.name in self._suspects or len(self._suspects) < _MOST_THREADS
        key = thread.name if has_room else ""
        suspect = self._suspects.setdefault(key, Suspect())
        suspect.name = thread.name
        return suspect

    def _note_line(self, thread: str, stack: Sequence[Frame], running_s: float) -> None:
        """Notes where a thread that may hold the GIL was seen."""
        key = (thread, frames.blame(stack) or stack[0].line)
        if key not in self._seen_lines and len(self._seen_lines) >= _MOST_LINES:
            return
        seen = self._seen_lines.setdefault(key, _SeenLine(*key))
        seen.running_s += running_s
        if stack[0].instruction and bytecode.is_interpreting(*stack[0].instruction):
            seen.has_held_gil = True
        if any(frames.author_of(frame.file, frame.module) == frames.USER for frame in stack):
            seen.is_for_the_user = True

    def probe(self, probe: Probe) -> None:
        self._probes.begin(probe)

    def evidence(self) -> Iterator[PausesOfRank]:
        in_spells_s = self._spells.waits_s(self._probes.trials.hindrance())
        waits_s = max(self._probes.waits_s(), in_spells_s, key=lambda waits: sum(waits.values()))
        seen_lines = list(self._seen_lines.copy().values())
        steady_s = self._probes.steady_s
        if not (waits_s and seen_lines and steady_s):
            return
        yield PausesOfRank(gil_holder=self._holder(seen_lines, steady_s), gil_waits_s=waits_s)

    def _holder(self, seen_lines: Sequence[_SeenLine], steady_s: float) -> GilHolder:
        """Picks the kind of thread that may have held the GIL for longest, and its most telling line."""
        holding_shares = {
            suspect.name: suspect.share_needing_gil for suspect in self._suspects.copy().values()
        }
        holding_shares |= {each.thread: 1.0 for each in seen_lines if each.has_held_gil}
        holding_s = new_sums()
        for each in seen_lines:
            holding_s[_kind_of(each.thread)] += each.running_s * holding_shares.get(each.thread, 1.0)
        kind = max(holding_s, key=holding_s.__getitem__)
        of_kind = [each for each in seen_lines if _kind_of(each.thread) == kind]
        best = max(of_kind, key=lambda each: (each.is_for_the_user, each.has_held_gil, each.running_s))
        file, number, function = best.line
        place = Place(frames.shown(file), number, function, rank=self.context.job.rank)
        cores = sum(each.running_s for each in of_kind) / steady_s
        return GilHolder(best.thread, round(min(1.0, cores), 2), place)


def _is_the_users(thread: threading.Thread) -> bool:
    return not (background.is_ours(thread) or thread.name.startswith(stack_copy.NOT_PYTHONS_THREADS))


def _kind_of(thread: str) -> str:
    """Returns a name without its numbers, which is the same for all the threads of a pool."""
    return re.sub(r"\d+", "", thread)
