"""Memory over a run of any length, in a few evenly spaced points, and whether it ran out."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import psutil

from lightning_gpustats._base.clock import Deadline
from lightning_gpustats._base.notices import Guard
from lightning_gpustats._base.signals import ignoring
from lightning_gpustats._probes import cuda, exhaustion, host
from lightning_gpustats._probes.owners import Owners
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._probes.worker_memory import WorkerMemory
from lightning_gpustats._records.job import Work
from lightning_gpustats._records.keys import MIB
from lightning_gpustats._records.memory import Failure, MemoryEvidence, Pool
from lightning_gpustats._records.phases import CHECKPOINT, VALIDATION
from lightning_gpustats._records.summary import Trend
from lightning_gpustats._timing.timer import WARMUP_STEPS, PhaseTimer

Reading = dict[str, float]
"""MiB of "host", and of "gpu" where there is one."""

_MAX_POINTS, _MAX_EPOCH_ENDS = 48, 24
_LOOK_AFTER_MIB = 32.0
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Spaced:
    """When it is full it drops every other reading, and from then on wants one half as often."""

    def __init__(self, most: int, due_at: int) -> None:
        self.readings: list[Reading] = []
        self.every, self.due_at, self._most = 1, due_at, most

    def add(self, reading: Reading) -> None:
        self.readings.append(reading)
        if len(self.readings) > self._most:
            self.readings, self.every = self.readings[::2], 2 * self.every
        self.due_at += self.every

    def mib(self, place: str) -> tuple[float, ...]:
        return tuple(round(reading[place], 1) for reading in self.readings[:] if place in reading)


class _Validations:
    """What validations leave behind. The timer's marks show where each ends."""

    def __init__(self, timer: PhaseTimer, read: Callable[[], Reading], guard: Guard) -> None:
        self.count = 0
        self.batches = 0
        """Those that the latest has finished."""
        self._timer, self._read, self._guard = timer, read, guard
        self._before: Reading | None = None
        self._left_mib = {"gpu": 0.0, "host": 0.0}
        self._error_id: int | None = None

    def begin(self) -> None:
        if self._before is None:
            with self._guard:
                self._before, self.batches = self._read(), 0
                self._timer.on_mark = self._follow

    def _follow(self, ended: str) -> None:
        timer = self._timer
        if timer.label.startswith((VALIDATION, CHECKPOINT)):
            self.batches += ended == timer.label  # Only a batch's end marks without a change.
            return
        before, self._before, timer.on_mark = self._before or {}, None, None
        self._error_id = id(error) if (error := sys.exc_info()[1]) else None
        self.count += 1
        if self.count > 1 and error is None:  # The first also sets up what the others use.
            with self._guard:
                for place, mib in self._read().items():
                    self._left_mib[place] += mib - before.get(place, mib)

    def mean_left_mib(self, place: str) -> float:
        return self._left_mib[place] / max(1, self.count - 1)

    def raised(self, error: BaseException) -> bool:
        """Whether this error came out of one."""
        return id(error) == self._error_id or self._before is not None


def _host_room_mib(used_mib: float) -> float:
    room = psutil.virtual_memory().available / MIB
    for path in _CONTAINER_LIMITS:
        with ignoring(OSError, ValueError):  # No such cgroup version, or a limit of "max".
            room = min(room, int(Path(path).read_text()) / MIB - used_mib)
    return max(0.0, room)


class MemoryProbe(Probe):
    name = "the growth of memory"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._is_on = context.options.report
        self._seeks_cause = self._is_on and context.job.stage == "fit"
        self._points, self._ends = Spaced(_MAX_POINTS, WARMUP_STEPS), Spaced(_MAX_EPOCH_ENDS, 1)
        self._owners, self._workers = Owners(context), WorkerMemory()
        guard = context.notices.guard(self.name, self.name)
        self._validations = _Validations(context.timer, self._read, guard)
        self._first_step: int | None = None
        self._has_workers = self._had_part_epoch = False
        self._epochs = self._steps_in_epochs = 0
        self._first_epoch: dict[str, tuple[float, ...]] = {}
        self._look_at_step, self._look_at_mib = WARMUP_STEPS, 0.0
        self._gpu_spare_mib: float | None = None
        self._failure: Failure | None = None
        self._at_end: dict[str, object] = {}

    def begin_loop(self) -> None:
        if self._is_on:
            self.context.timer.on_validation = self._validations.begin

    def _read(self) -> Reading:
        resident, mapped = host.resident_mib()  # A memory-mapped data set grows the latter, and is no leak.
        if not (torch := cuda.allocator_mib(self.context)):
            return {"host": resident - mapped}
        self._gpu_spare_mib = max(0.0, torch["torch_reserved_mib"] - torch["torch_peak_mib"])
        return {"host": resident - mapped, "gpu": torch["torch_allocated_mib"]}

    def end_batch(self, work: Work, step: int | None) -> None:
        if (steps := self.context.timer.steps) < self._points.due_at or step is None or not self._is_on:
            return
        self._points.add(reading := self._read())
        if self._first_step is None:
            self._first_step = step
        if not self._seeks_cause:
            return
        self._has_workers = any(each.settings["num_workers"] for each in self.context.job.loop.loaders())
        is_due, mib = steps >= self._look_at_step, sum(reading.values())
        if is_due or mib >= self._look_at_mib:
            gained = mib - sum(self._points.readings[0].values())
            self._look_at_mib = mib + max(_LOOK_AFTER_MIB, gained / 2)
            self._look_at_step = 2 * steps if is_due else self._look_at_step
            self._owners.look(at_graphs=is_due)

    def end_epoch(self) -> None:
        batches = self.context.timer.batches_in_epoch
        if not self._seeks_cause:
            return
        if not (self._epochs or self._had_part_epoch) and batches < (self.context.job.loop.batches() or 0):
            self._had_part_epoch = True  # Resumed in mid-epoch: it has gathered less than the next will.
            return
        self._epochs += 1
        self._steps_in_epochs = self.context.timer.steps
        if self._epochs < self._ends.due_at:
            return
        reading = self._read()
        if self._epochs == 1:
            self._first_epoch = {place: (*self._points.mib(place), mib) for place, mib in reading.items()}
        self._ends.add(reading)
        if self._epochs <= 3:
            self._owners.look()

    def tick(self) -> None:
        timer = self.context.timer
        # Only in steady steps, so that neither their start nor a validation's workers count.
        if self._has_workers and timer.steady_since is not None:
            self._workers.read_if_due(timer.step or 0)

    def _pool(self, place: str, room_mib: float | None) -> Pool:
        first = self._first_epoch.get(place, (0.0,))
        left = self._validations.mean_left_mib(place)
        low, high, left = (round(mib, 1) for mib in (min(first), max(first), left))
        return Pool(self._ends.mib(place), low, high, left, room_mib and round(room_mib))

    def report(self) -> Mapping[str, object]:
        gpu, own = (Trend(self._points.every, self._points.mib(place)) for place in ("gpu", "host"))
        used_mib = sum(own.mib[-1:]) + (self._workers.mib or 0.0)
        timer, batches = self.context.timer, self.context.job.loop.batches() if own.mib else None
        to_come = batches and max(0, batches - timer.batches_in_epoch)
        evidence = MemoryEvidence(
            workers_mib=self._workers.mib,
            workers=self._workers.climb,
            gpu=self._pool("gpu", self._gpu_spare_mib),
            host=self._pool("host", _host_room_mib(used_mib) if own.mib else None),
            first_step=self._first_step,
            steps_between_ends=self._ends.every * self._steps_in_epochs / max(1, self._epochs),
            steps_left_in_epoch=to_come and round(to_come * timer.steps / timer.batches),
            validations=self._validations.count,
            owners=self._owners.found,
            graph_owner=self._owners.graph_owner,
            failure=self._failure,
        )
        return {"gpu_memory": gpu, "host_memory": own, "memory": evidence, **self._at_end}

    def close(self, deadline: Deadline, error: BaseException | None) -> None:
        place, timer = exhaustion.whose_memory(error), self.context.timer
        self._at_end = {"out_of_memory": place, "allocator_mib": cuda.allocator_mib(self.context)}
        if error and place:
            in_validation = self._validations.raised(error)
            batch = self._validations.batches if in_validation else timer.batches_in_epoch
            failure = exhaustion.locate(error, self.context.job.entry, in_validation, batch)
            self._failure = replace(
                failure, step=None if timer.step is None else timer.step + (not in_validation)
            )
        if self._seeks_cause and self._points.readings:
            self._owners.look()
        timer.on_mark = None
