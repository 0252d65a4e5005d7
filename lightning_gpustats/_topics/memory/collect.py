"""Reads memory at a few evenly spaced steps and epochs, over a run of any length."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_gpustats._core import cuda
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._core.tape import WARMUP_STEPS
from lightning_gpustats._records.memory import (
    Failure,
    MemoryEvidence,
    MemoryOfRank,
    Pool,
    Trend,
    WorkersClimb,
)
from lightning_gpustats._topics.memory import exhaustion, owners
from lightning_gpustats._topics.memory.search import Search
from lightning_gpustats._topics.memory.uses import UseCollector
from lightning_gpustats._topics.memory.validations import Reading, Validations
from lightning_gpustats._util import host, limits
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.series import BoundedSeries
from lightning_gpustats._util.signals import ignoring

MOST_POINTS = 48
MOST_EPOCH_ENDS = 24
_EPOCHS_WITH_A_LOOK = 3
_LEAST_READINGS_OF_WORKERS = 5
_RISE_BETWEEN_LOOKS = 0.25
"""Of a surge so far."""


def collectors(context: Context) -> list[Collector]:
    has_uses = context.options.report and context.job.stage == "fit"
    return [MemoryCollector(context), UseCollector(context)] if has_uses else [MemoryCollector(context)]


class MemoryCollector(Collector):
    name = "the growth of memory"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seeks_cause = context.options.report and context.job.stage == "fit"
        self._points = BoundedSeries[Reading](MOST_POINTS)
        self._epoch_ends = BoundedSeries[Reading](MOST_EPOCH_ENDS)
        self._search = Search(context)
        self._look_in_surge_at_mib = 0.0
        self._validations = Validations(context.tape, self._read, self.guard)
        self._first_step: int | None = None
        self._first_reserved_mib: float | None = None
        self._workers = 0
        self._most_reserved_mib = 0.0
        self._had_part_of_an_epoch = False
        self._epochs = 0
        self._epoch_end_due = 1
        self._steps_in_epochs = 0
        self._first_epoch: list[Reading] = []
        self._gpu_spare_mib: float | None = None
        self._gpu_limit_mib = 0.0
        self._failure: Failure | None = None
        self._at_end = MemoryOfRank()

    def start(self) -> None:
        if self.context.options.report:
            self.context.tape.pause_listeners.append(self._validations.on_pause)
            self.at_step(WARMUP_STEPS, self._take_point)

    def _read(self) -> Reading:
        resident = host.resident()
        self._most_reserved_mib = max(self._most_reserved_mib, resident.reserved_mib or 0.0)
        reading = {"host": resident.own_mib}
        self.context.resources.host_memory_mib.note(resident.own_mib)
        if allocator := self._read_allocator():
            reading["gpu"] = allocator["torch_allocated_mib"]
            self._gpu_spare_mib = max(0.0, allocator["torch_reserved_mib"] - allocator["torch_peak_mib"])
        return reading

    def _read_allocator(self) -> dict[str, float]:
        allocator = cuda.allocator_mib(self.context.job.device, self.context.notices)
        if not allocator:
            return {}
        track = self.context.resources.gpu_memory_mib
        # Its peak covers all the time since the last reading, so a validation's too.
        track.note(allocator["torch_allocated_mib"], peak=allocator["torch_peak_mib"])
        self._gpu_limit_mib = self._gpu_limit_mib or cuda.usable_mib(self.context.job.device)
        track.note_limit(self._gpu_limit_mib, max(track.peak, allocator["torch_reserved_mib"]))
        return allocator

    def _take_point(self, step: int) -> None:
        steps_done = self.context.tape.steps
        try:
            reading = self._read()
            self._points.add(reading)
        finally:
            self.at_step(steps_done + self._points.stride, self._take_point)
        if self._first_step is None:
            self._first_step = step
            self._first_reserved_mib = host.resident().reserved_mib
        if self._seeks_cause:
            self._search.follow(reading)

    def probe(self, probe: Probe) -> None:
        if not probe.steps_before:
            self._read_allocator()
        elif self._seeks_cause and probe.is_steady and probe.is_thorough:
            counts = [loader.settings["num_workers"] for loader in self.context.job.loop.loaders()]
            self._workers = sum(workers for workers in counts if type(workers) is int)

    def end_epoch(self) -> None:
        if not self._seeks_cause:
            return
        tape = self.context.tape
        is_first = not (self._epochs or self._had_part_of_an_epoch)
        if is_first and tape.batches_in_epoch < (self.context.job.loop.epoch_length() or 0):
            # It was resumed in mid-epoch, and has gathered less than the next epoch will.
            self._had_part_of_an_epoch = True
            return
        self._epochs += 1
        self._steps_in_epochs = tape.steps
        if self._epochs < self._epoch_end_due:
            return
        reading = self._read()
        if self._epochs == 1:
            self._first_epoch = [*self._points.items(), reading]
        self._epoch_ends.add(reading)
        self._epoch_end_due += self._epoch_ends.stride
        if self._points:
            self._search.follow(reading)
        if self._epochs <= _EPOCHS_WITH_A_LOOK:
            self._search.look_again(reading)

    def on_steps(self, block: StepBatch) -> None:
        surge = self.context.resources.host_memory_mib.surge
        if self._seeks_cause and self._points and surge and surge.mib[-1] >= self._look_in_surge_at_mib:
            self._look_in_surge_at_mib = surge.mib[-1] + _RISE_BETWEEN_LOOKS * (surge.mib[-1] - surge.mib[0])
            self.at_step(0, self._look_in_surge)

    def _look_in_surge(self, step: int) -> None:
        self._search.follow(self._read())
        self.context.shared.save_report_now()

    def evidence(self) -> Iterator[MemoryOfRank]:
        points = self._points.items()
        on_host = _levels(points, "host")
        resources = self.context.resources
        host_room_mib = None
        with ignoring(OSError):  # The process has no file left to open.
            host_room_mib = limits.of_memory().room_mib if on_host else None
        evidence = MemoryEvidence(
            workers_mib=resources.workers_memory_mib.last,
            workers=self._workers_climb(),
            gpu=self._pool("gpu", self._gpu_spare_mib),
            host=self._pool("host", host_room_mib),
            first_step=self._first_step,
            steps_between_ends=self._epoch_ends.stride * self._steps_in_epochs / max(1, self._epochs),
            steps_left_in_epoch=self._steps_left_in_epoch() if points else None,
            validations=self._validations.count,
            owners=self._search.owners.found,
            graph_owner=self._search.owners.graph_owner,
            newly_reserved_mib=self._newly_reserved_mib(),
            surge=resources.host_memory_mib.surge if points else None,
            failure=self._failure,
        )
        yield replace(
            self._at_end,
            gpu_memory=Trend(self._points.stride, _levels(points, "gpu")),
            host_memory=Trend(self._points.stride, on_host),
            memory=evidence,
        )

    def _workers_climb(self) -> WorkersClimb | None:
        climb = self.context.resources.workers_memory_mib.climb()
        if not self._workers or climb is None or len(climb.levels) < _LEAST_READINGS_OF_WORKERS:
            return None
        first_step, *_, last_step = climb.steps
        return WorkersClimb(
            self._workers, climb.levels, first_step, last_step - first_step, climb.has_levelled_off
        )

    def _newly_reserved_mib(self) -> float | None:
        if self._first_reserved_mib is None:
            return None
        with ignoring(OSError):
            self._most_reserved_mib = max(self._most_reserved_mib, host.resident().reserved_mib or 0.0)
        return round(self._most_reserved_mib - self._first_reserved_mib, 1)

    def _pool(self, place: str, room_mib: float | None) -> Pool:
        first_epoch = _levels(self._first_epoch, place)
        return Pool(
            epoch_ends_mib=_levels(self._epoch_ends.items(), place),
            first_low_mib=min(first_epoch, default=0.0),
            first_high_mib=max(first_epoch, default=0.0),
            validation_mib=round(self._validations.mean_left_mib(place), 1),
            room_mib=None if room_mib is None else round(room_mib, 0),
        )

    def _steps_left_in_epoch(self) -> int | None:
        tape = self.context.tape
        length = self.context.job.loop.epoch_length()
        if length is None:
            return None
        return round(max(0, length - tape.batches_in_epoch) * tape.steps / tape.batches)

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        place = exhaustion.whose_memory(error)
        self._at_end = MemoryOfRank(out_of_memory=place, allocator_mib=self._read_allocator())
        if error and place:
            self._failure = self._locate(error, is_on_gpu=place == "gpu")
        if self._seeks_cause and self._points:
            with ignoring(OSError):
                self._search.finish(self._read(), error)

    def _locate(self, error: BaseException, *, is_on_gpu: bool) -> Failure:
        tape = self.context.tape
        in_validation = self._validations.raised(error)
        # Where no batch of a validation has been seen to end, it may take its batches unseen.
        batch = (self._validations.batches or None) if in_validation else tape.batches_in_epoch
        failure = exhaustion.locate(error, self.context.job.entry, in_validation=in_validation, batch=batch)
        failure = replace(failure, holder=owners.largest_at_error(error, is_on_gpu=is_on_gpu))
        if tape.step is None:
            return failure
        return replace(failure, step=tape.step if in_validation else tape.step + 1)


def _levels(readings: list[Reading], place: str) -> tuple[float, ...]:
    return tuple(round(reading[place], 1) for reading in readings if place in reading)
