"""Chooses the steps to record, and keeps them out of the figures on every rank."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.tape import WARMUP_STEPS
from lightning_gpustats._core.totals import Totals
from lightning_gpustats._records.host import as_settings
from lightning_gpustats._records.labels import MEASURING
from lightning_gpustats._records.trace import Trace, TraceOfRun
from lightning_gpustats._topics.profiling import explaining, profiler_conflicts
from lightning_gpustats._topics.profiling.asked import AskedTrace
from lightning_gpustats._topics.profiling.capture import Capture
from lightning_gpustats._util.background import BackgroundLoop
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.units import millis

FIRST_AFTER_STEPS = WARMUP_STEPS + 2
_MOST_TRIES = 3
_LASTING_COST = 1.1
_LEAST_STEPS_AFTER = 10
_WHAT = "the trace"


def collectors(context: Context) -> list[Collector]:
    planned: list[Collector] = [TraceCollector(context)] if context.options.trace_steps else []
    return [*planned, AskedTrace(context)] if context.options.report else planned


class TraceCollector(Collector):
    """Records `trace_steps`.

    Only rank zero records. The others wait for it meanwhile, so they leave out the same steps.
    """

    name = _WHAT

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tries_left = _MOST_TRIES
        self._steps_left: int | None = None
        """In the try under way, with the one in which the profiler warms up."""
        self._is_recovering = False
        self._capture: Capture | None = None
        self._folder: Path | None = None
        self._explainer: BackgroundLoop | None = None
        self._trace: Trace | None = None
        self._before = Totals()

    def start(self) -> None:
        self.context.tape.pause_listeners.append(self._on_pause)

    def _on_pause(self, label: str) -> None:
        """Breaks the recording off.

        A validation, a checkpoint or a new epoch may fork, and is no steady step.
        """
        with self.guard:
            self._end_try()

    def after_batch(self, size: BatchSize, step: int | None) -> bool | None:
        if step is None:
            return None
        tape = self.context.tape
        if self._is_recovering:  # The other ranks have waited for the export in this step.
            self._is_recovering = False
            tape.skip_step(is_measuring=True)
        elif self._steps_left is not None:
            tape.skip_step(is_measuring=True)
            self._steps_left -= 1
            if self._capture:
                self._capture.end_step(is_last=not self._steps_left)
            if not self._steps_left:
                self._end_try()
        elif not self._tries_left:
            return DONE
        elif tape.steps + 1 >= FIRST_AFTER_STEPS and self._has_room():
            self._begin_try()
        return None

    def _has_room(self) -> bool:
        """Tells whether the steps fit in this epoch.

        Where epochs are too short for all the steps, it begins early in one.
        """
        tape = self.context.tape
        length = self.context.job.loop.epoch_length()
        batches_in_step = tape.batches / (tape.steps + 1)
        needed = (self.context.options.trace_steps + 1) * batches_in_step
        if length is None or length - tape.batches_in_epoch >= needed:
            return True
        return tape.batches_in_epoch <= batches_in_step

    def _begin_try(self) -> None:
        context = self.context
        self._tries_left -= 1
        self._steps_left = context.options.trace_steps + 1
        if context.job.rank:
            return
        self._before = context.ledger.steady.copy()
        with context.tape.under(MEASURING):
            obstacle = profiler_conflicts.find(as_settings(context.job.loop.settings()))
            if obstacle or not context.options.report:
                self._tries_left = 0
                self._steps_left = None
                self._say_why_not(obstacle or "it goes into the report, and report=False")
                return
            self._folder = self._folder or Path(tempfile.mkdtemp(prefix="gpustats-"))
            self._capture = Capture(context.tape, self.guard, str(self._folder / "raw.json"), self._end_try)
            self._capture.begin(context.job.device)

    def _say_why_not(self, why: str) -> None:
        self.context.notices.warn_once(_WHAT, f"no trace was recorded: {why}.", not_measured=_WHAT)

    def _end_try(self, *, is_wanted: bool = True) -> None:
        if self._steps_left is None:
            return
        has_steps = self._steps_left < self.context.options.trace_steps
        if has_steps:
            self._tries_left = 0
        self._steps_left = None
        self._is_recovering = True
        capture = self._capture
        self._capture = None
        if capture is None:
            return
        with self.context.tape.under(MEASURING):
            has_trace = capture.end(is_wanted=is_wanted and has_steps)
        if has_trace:
            self._explainer = BackgroundLoop("trace", self._explain, guard=self.guard)
            self._explainer.start()

    def _explain(self) -> None:
        assert self._folder
        packed = self._folder / "packed.json.gz"
        try:
            trace = explaining.pack_and_explain(self._folder / "raw.json", packed)
        finally:
            saved_as = packed.exists() and self.context.shared.save_trace(packed.read_bytes())
        self._trace = replace(trace, ranks=tuple(replace(rank, file=saved_as or "") for rank in trace.ranks))
        self.context.shared.save_report_now()

    def finish_asked_work(self, error: BaseException | None) -> None:
        self._end_try(is_wanted=error is None)
        if self._explainer and error is None:
            with self.context.tape.under(MEASURING):
                self._explainer.join(explaining.LONGEST_S)
        elif error is None and self.context.job.rank == 0 and self.context.job.stage == "fit":
            self._say_why_not("the run had too few steps in a row, after warm-up and within one epoch")

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self._end_try(is_wanted=False)
        if self._explainer:
            self._explainer.join(deadline.left_s)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def evidence(self) -> Iterator[TraceOfRun]:
        if trace := self._trace:
            yield TraceOfRun(trace=replace(trace, not_measured=(*trace.not_measured, *self._lasting_cost())))

    def _lasting_cost(self) -> list[str]:
        """Warns of steps that stay slower after the trace.

        CUDA's tracing stays attached after the profiler stops.
        """
        before = self._before
        after = self.context.ledger.steady.copy().since(before)
        if not before.steps or after.steps < _LEAST_STEPS_AFTER or self.context.job.device.type != "cuda":
            return []
        before_ms, after_ms = (1000 * each.mean_step_s for each in (before, after))
        if after_ms < _LASTING_COST * before_ms:
            return []
        return [
            f"A step took {millis(before_ms)} before the trace and {millis(after_ms)} after it. "
            "The profiler can leave such a cost behind, so leave trace_steps off in long runs."
        ]
