"""One run from its start to its end."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_gpustats._core import light_steps
from lightning_gpustats._core.batch_size import BatchMeter, BatchSize
from lightning_gpustats._core.clocks import CudaClock, clock_for
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context, SharedFacts
from lightning_gpustats._core.dispatcher import Dispatcher
from lightning_gpustats._core.job import Loop
from lightning_gpustats._core.light_steps import GpuEstimator
from lightning_gpustats._core.log_points import LogPoints
from lightning_gpustats._core.marks import FinishedMarks
from lightning_gpustats._core.output import SHORT_RUN_S, Judged, Output, is_short
from lightning_gpustats._core.probes import Scheduler
from lightning_gpustats._core.ranks.channel import RankSummary
from lightning_gpustats._core.reporter import Judge, Reporter, status_after
from lightning_gpustats._core.sections import SectionRecorder
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._core.totals import INTRA_STEP
from lightning_gpustats._records.lineage import Unsaved, to_state
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._util import clock
from lightning_gpustats._util.background import BackgroundLoop

# Deadlines, in seconds from the start of `end`. The rest of the promised 2 s is for the process to exit.
DEVICE_END_S = 0.3
COLLECTORS_END_S = 0.5
RANKS_END_S = 1.4
OUTPUTS_END_S = 1.8

_FIRST_TICKS_S = 0.25
_TICK_S = 0.5
_SAMPLES = "samples per second"


class Run:
    """Drives one run's tape, collectors and outputs.

    For the training thread, but for `summary`. Only `start` and `end` block.

    An adapter marks phases on `tape`, and guards its calls with `notices.guard`.
    """

    def __init__(
        self, context: Context, collectors: Sequence[Collector], outputs: Sequence[Output], judge: Judge
    ) -> None:
        self.context = context
        self.tape = context.tape
        self.notices = context.notices
        self.points = LogPoints(context, collectors, outputs)
        self._collectors = collectors
        self.outputs = outputs
        self._reporter = Reporter(context, [*collectors, *outputs], judge)
        self._pid = os.getpid()
        self._thread = threading.get_ident()
        self._meter = BatchMeter()
        self._sections = SectionRecorder(self.notices, self.tape)
        self._before_batch = self._dispatcher_of("before_batch")
        self._after_batch = self._dispatcher_of("after_batch")
        self._on_probe = self._dispatcher_of("probe")
        self._probes = Scheduler(self.tape)
        self._estimator = GpuEstimator()
        self._lateness_to_read_s = math.inf
        self._light_from_step: float = 0
        self._check_before_point = -math.inf
        """The step after the one that ends this many before a log point is fully marked."""
        self._on_steps = self._dispatcher_of("on_steps")
        urgent_first = sorted(self._collectors, key=lambda collector: not collector.ticks_first)
        self._tick = Dispatcher(urgent_first, "tick", self.notices)
        self._ticker = BackgroundLoop(
            "ticks", self._take_tick, first_rest_s=_FIRST_TICKS_S, at_start=context.ledger.suspensions.beat
        )
        self.tape.on_read = self._fold
        self.on_end: Callable[[], object] = lambda: None

    def _dispatcher_of(self, method: str) -> Dispatcher:
        return Dispatcher(self._collectors, method, self.notices)

    def start(self) -> None:
        self.context.shared.summary = self.summary
        self.context.shared.unsaved = self._unsaved
        self._dispatcher_of("start").call()
        self.context.channel.start(self._rank_summary)
        Dispatcher(self.outputs, "start", self.notices).call(self._judge_so_far)
        self._ticker.start()

    def _take_tick(self) -> float:
        self.context.ledger.suspensions.beat()
        self._tick.call()
        if self._wall_s < SHORT_RUN_S:
            return _FIRST_TICKS_S
        self.notices.release()
        return _TICK_S

    # What an adapter tells of the loop.

    def begin_loop(self, first_step: int = 0) -> None:
        self._choose_light_steps()
        self._on_probe.call(self._probes.begin(0))
        self._sections.start()
        self.context.ledger.begin_loop()
        self.tape.start()
        self.points.look_ahead(first_step - 1)
        if self.context.job.stage == "fit":
            self.context.shared.save_report_now()

    def use_device(self, device: Any) -> None:
        """Sets the device, for a run that began without one."""
        self.context.job = replace(self.context.job, device=device)
        self.tape.change_clock(clock_for(device, self.tape.device_clock.cuda_objects))
        self._choose_light_steps()
        self._dispatcher_of("meet_device").call()

    def show_batch(self, batch: object) -> bool:
        """Shows the collectors a batch that is still on the host. Tells whether any wants to see the next."""
        if self._before_batch.calls and self.tape.is_in_step:
            self._before_batch.call(batch)
        return bool(self._before_batch.calls)

    def begin_batch(self) -> None:
        """Starts the time for `intra_step_time`. Only that option needs it."""
        if self.tape.is_in_step:
            self.tape.bracket(INTRA_STEP, opens=True)

    def measure(self, batch: object, loader: int | None = 0) -> BatchSize:
        """Returns the batch's size.

        `loader` is an index into `Loop.loaders`. None: the batch holds a part from each.
        """
        try:  # The guard is written out, since this runs in every step.
            if self.tape.steady_since is None:
                self._meter.follow(self.context.job.loop)
            return self._meter.measure(batch, loader)
        except Exception as error:  # noqa: BLE001
            self.notices.failed(_SAMPLES, error, not_measured=_SAMPLES)
            return BatchSize()

    def show_loss(self, loss: object) -> None:
        """Shows the collectors a loss that is about to go to backward."""
        if read_loss := self.context.shared.read_loss:
            read_loss(loss)

    def end_batch(self, size: BatchSize, step: int | None, *, stopping: bool = False) -> None:
        """Ends a training batch.

        `step` is None while gradients accumulate. A log point stays open until `points.publish`.
        """
        tape = self.tape
        points = self.points
        if points.open_step is not None or self.context.channel.points:
            points.publish()
        tape.batches += 1
        if self._sections.host_s:
            self._sections.move_to_tape()
        self._after_batch.call(size, step)
        if step is None:
            tape.end_batch(None, size)
            return

        probes = self._probes
        has_close_look = probes.under_way or tape.steps + 1 >= probes.due_at_steps
        if has_close_look or tape.steps >= self.context.schedule.next_due:
            tape.do_own_work(partial(self._look_closely, step))
        tape.end_batch(step, size)
        if tape.is_light:
            expected_s = (tape.steps - tape.steps_at_read) * self._estimator.step_s
            # Steps that have turned slower or quicker must not be estimated for long.
            if abs(tape.stepped_at - tape.read_at - expected_s) > self._lateness_to_read_s:
                self._estimator.note_change_of_pace(tape.steps)
                self._choose_light_steps()
                tape.read_after_batch()
        is_next_checked = probes.under_way or step + self._check_before_point == points.next_step
        is_next_light = not is_next_checked and tape.steps >= self._light_from_step
        if is_next_light != tape.is_light:
            tape.set_light(is_next_light)
        if stopping or step >= points.due_step:
            points.after_step(step, stopping=stopping)

    def _look_closely(self, step: int) -> None:
        """Does what waits for the end of this step, and begins the next if that is a probe."""
        steps_before = self.tape.steps
        self._probes.end(step)
        self.context.schedule.run_due(steps_before, step)
        if steps_before + 1 >= self._probes.due_at_steps:
            self._on_probe.call(self._probes.begin(steps_before + 1))

    def _choose_light_steps(self) -> None:
        """Sets the step from which all but the probes are light. On the host's clock they lose nothing."""
        device_clock = self.tape.device_clock
        if not isinstance(device_clock, CudaClock):
            return
        estimator = self._estimator
        # A rank's GPU may wait for another's in any phase, and only marks on the GPUs tell who is at fault.
        is_simple = self.context.job.world_size == 1 and not device_clock.has_met_several_streams
        estimator.steps_in_interval = self.points.every
        estimator.is_allowed = is_simple and self.points.every >= light_steps.LEAST_STEPS_IN_INTERVAL
        self._check_before_point = int(light_steps.UNCHECKED_SHARE * self.points.every) + 1
        self._lateness_to_read_s = estimator.lateness_to_read_s
        self._light_from_step = estimator.light_from_step if estimator.is_worthwhile else math.inf

    def end_other_batch(self) -> None:
        """Ends a batch that no step trains on, such as a validation's in the middle of a fit."""
        self.points.publish()
        self.tape.end_batch()

    def skip_batch(self) -> None:
        """Ends a batch of the training loader's that the loop has left out."""
        self.tape.skipped_batches += 1
        self.end_other_batch()

    def end_epoch(self) -> None:
        self._dispatcher_of("end_epoch").call()
        self.tape.batches_before_epoch = self.tape.batches

    def _fold(self, marks: FinishedMarks) -> None:
        gpu_began_at = None
        if isinstance(self.tape.device_clock, CudaClock):
            gpu_began_at = self._estimator.complete(marks, self.tape.steps)
            self._choose_light_steps()
        else:
            light_steps.fill_host_spans(marks)
        steps = self.context.ledger.fold(marks)
        self._on_steps.call(StepBatch(steps, marks.labels, marks.times, marks.spans, gpu_began_at))

    # Checkpoints.

    def resume(self, state: object) -> None:
        """Takes what `state` gave to an earlier run's checkpoint."""
        self._reporter.progress.resume(state)

    def state(self) -> dict[str, object]:
        """Returns the totals that go into a checkpoint."""
        by_board = self.context.channel.energy_j.copy()
        energy_j = sum(by_board.values()) if by_board else None
        lineage = self._reporter.progress.lineage(self._steps, self._wall_s, energy_j)
        return to_state(lineage, self._reporter.run_id)

    def saved(self) -> None:
        """Notes that a checkpoint has been written."""
        self._reporter.progress.checkpoints += 1
        self.may_have_saved()

    def may_have_saved(self) -> None:
        """Notes that the weights alone were saved, so that the work so far is not called unsaved."""
        steps = self._steps
        self._reporter.progress.saved(steps, self._wall_s, self._last_step(steps))

    def _last_step(self, steps: int) -> int | None:
        """Returns the last step's number on the loggers' axis, once this many are done."""
        tape = self.tape
        return None if tape.step is None else tape.step + steps - tape.steps

    @property
    def _wall_s(self) -> float:
        return clock.now() - self.tape.started_at

    @property
    def _steps(self) -> int:
        return self.tape.steps + self.context.job.loop.steps_ahead()

    # The report.

    def summary(self) -> Summary:
        """Returns the report so far. Safe on any thread."""
        return self._judge_so_far().summary

    def _unsaved(self) -> Unsaved | None:
        return self._reporter.unsaved(self.tape.steps, self._wall_s)

    def _judge_so_far(self) -> Judged:
        return self._reporter.whole_job(self._own_summary("running"))

    def _rank_summary(self) -> RankSummary:
        own = self._own_summary("running")
        return RankSummary(own.rank_zero, own.gpus)

    def _own_summary(self, status: str, error: BaseException | None = None) -> Summary:
        if (os.getpid(), threading.get_ident()) != (self._pid, self._thread):
            return self._reporter.own_summary(self.tape.steps, status, error)
        self.tape.read()
        return self._reporter.own_summary(self._steps, status, error)

    # The end.

    def pause(self) -> None:
        """Notes that the loop has ended, and `end` may never come."""
        self._ticker.ask_to_stop()

    def note_unsure_ending(self, not_measured: str) -> None:
        """Notes that the run may have failed, though no error shows, and what was `not_measured`."""
        self._reporter.is_status_sure = False
        self.notices.leave_out(not_measured)

    def end(
        self, error: BaseException | None, undo: Callable[[], object] = lambda: None, *, discard: bool = False
    ) -> Summary | None:
        """Ends the run, and returns its report.

        `undo` takes the adapter's own patches off, and may be called twice.

        With `discard`, there is no report. Nor is there in a forked child, whose copy has no threads.
        """
        try:
            undo()
            return self._close(error, discard=discard)
        except BaseException as signalled:  # Ctrl-C or an alarm, which must not leave our threads running.
            undo()
            self._close(error or signalled, discard=discard)
            raise
        finally:
            self._release()

    def _close(self, error: BaseException | None, *, discard: bool) -> Summary | None:
        if os.getpid() != self._pid:
            return None
        self._dispatcher_of("finish_asked_work").call(error)
        for_collectors = clock.Deadline(COLLECTORS_END_S)
        for_ranks = clock.Deadline(RANKS_END_S)
        for_outputs = clock.Deadline(OUTPUTS_END_S)
        guard = self.notices.guard("ending the monitor")
        self._ticker.ask_to_stop()
        try:
            with guard:
                self.context.ledger.close(clock.Deadline(DEVICE_END_S))
        finally:  # A Ctrl-C during that wait must not leave our threads running.
            self._sections.stop()
            self._probes.end(None)
            self._ticker.join(for_collectors.left_s)
            Dispatcher(self._collectors[::-1], "stop", self.notices).call(for_collectors, error)
            summary = self._final_summary(error, for_ranks, discard=discard)
            if summary and not is_short(summary):
                self.notices.release()
            Dispatcher(self.outputs, "finish", self.notices).call(summary, for_outputs)
        return summary

    def _final_summary(
        self, error: BaseException | None, deadline: clock.Deadline, *, discard: bool
    ) -> Summary | None:
        """Builds the last report.

        Each part has a guard of its own, so that the other ranks hear from us whatever fails.
        """
        guard = self.notices.guard("ending the monitor")
        own = None
        last_word = RankSummary(Rank(self.context.job.rank), final=True)
        with guard:
            own = self._own_summary(status_after(error), error)
            last_word = RankSummary(own.rank_zero, own.gpus, final=True)
        with guard:
            self.context.channel.close(last_word, deadline)
        with guard:
            self.points.close()
        with guard:
            if own and not discard:
                return self._reporter.whole_job(own).summary
        return None

    def _release(self) -> None:
        """Lets go of CUDA's events, and of the user's loop, loggers and store.

        The run's parts refer to each other, so they last until a collection, or while a stuck thread lives.
        """
        self.context.job = replace(self.context.job, loop=Loop(), store=None)
        self.context.shared = SharedFacts()
        self.outputs = ()
        self.on_end()
        self._reporter.losses.end_run()
        self._reporter.parts = self._collectors
        self.points.forget_outputs()
        if os.getpid() == self._pid:
            self.tape.device_clock.close()
