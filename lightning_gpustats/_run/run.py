"""Owns one run's resources from its start to its end, and moves readings and times to the loggers."""

import math
import os
import threading
from contextlib import ExitStack
from dataclasses import replace

from lightning_gpustats._base import clock as _time
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._base.patch import After
from lightning_gpustats._lightning import failures
from lightning_gpustats._lightning import trainer as lightning
from lightning_gpustats._options import Options
from lightning_gpustats._probes import cuda
from lightning_gpustats._ranks.exchange import Exchange, Share
from lightning_gpustats._ranks.roster import CardValues, Roster, Seat
from lightning_gpustats._records.summary import Summary
from lightning_gpustats._run import progress, settings, start
from lightning_gpustats._run.charts import Charts
from lightning_gpustats._run.figures import Figures
from lightning_gpustats._run.gpus import Gpus
from lightning_gpustats._run.host import Host
from lightning_gpustats._run.reporter import Reporter, complete, folder_of
from lightning_gpustats._run.steps import WARMUP_STEPS, Steps, clock_kind
from lightning_gpustats._timing.ledger import WARMUP
from lightning_gpustats._timing.sections import SectionRecorder
from lightning_gpustats._views import text

# By how long into the end each wait must be over. The rest of the promised 2 s is for the process to exit.
DEVICE_END_S, DRIVER_END_S, RANKS_END_S, FILE_END_S = 0.3, 0.5, 1.4, 1.8
MAX_REFRESH_GAP_S = 30.0


class Run:
    """For the training thread, but for `summary`. Only `open` and `close` block."""

    def __init__(
        self, trainer: lightning.Trainer, stage: str, options: Options, every: int, end: After
    ) -> None:
        """`end` asks the owner to close the run."""
        self.trainer = trainer
        self.stage = stage
        self.notices = Notices(trainer.global_rank)
        self.pid = os.getpid()
        self.error: BaseException | None = None
        self._end = end
        self._thread = threading.get_ident()
        self._options = options
        self._every = every
        self._is_rank_zero = trainer.is_global_zero
        self._device = trainer.strategy.root_device
        self._resources = ExitStack()
        self._steps: Steps | None = None
        self._x = self._charted_x = -1
        self._ended_step = False
        self._trend_at = WARMUP_STEPS + 1 if options.report else math.inf
        self._windows_open = 0
        self._refresh_gap_s = 0.5
        self._refresh_at = 0.0

    def open(self) -> None:
        """Raises Misconfiguration. Whatever it raises, it leaves nothing behind."""
        trainer, options, notices = self.trainer, self._options, self.notices
        device = cuda.cuda_device(self._device)
        self._figures = Figures(trainer, self.stage, clock_kind(options, self._device), device, notices)
        with ExitStack() as resources:
            self._host = Host()
            resources.callback(self._host.close)
            survey = self._is_rank_zero and options.report and self._device.type == "cpu"
            self._gpus = Gpus(options, device, notices, local_rank=trainer.local_rank, survey=survey)
            resources.callback(self._gpus.close, 0.0)
            start.check(trainer, options, self._gpus, notices)
            self._is_on_gpu = device is not None
            self._has_cards = self._is_on_gpu or options.devices is not None
            self._exchange = self._join_ranks()
            resources.callback(self._exchange.close, 0.0)
            self._sections = SectionRecorder(notices, speaks_for_workers=self._is_rank_zero)
            resources.callback(self._sections.stop)
            self._charts = Charts(list(trainer.loggers) if self._is_rank_zero else [], self.stage, notices)
            spreads = not options.charts_each_of(max(trainer.world_size, len(self._gpus.numbers)))
            self._charts.add_layout(options, self._gpus.keys, spreads=spreads)
            self._reporter = None
            if self._is_rank_zero and options.report:
                self._reporter = Reporter(folder_of(trainer, self._figures.run_id), self._exchange, notices)
                self._reporter.warn(self._own_summary())
            if lightning.returns_to_parent(trainer):  # Only there: it adds a frame to the user's traceback.
                resources.callback(failures.when_the_loop_ends(trainer, notices, self._end_if_failed).remove)
            self._resources = resources.pop_all()

    def _join_ranks(self) -> Exchange:
        trainer = self.trainer
        roster = Roster(self._options, trainer.world_size, trainer.num_nodes)
        self._seat = Seat(trainer.global_rank, trainer.node_rank, trainer.local_rank, self._gpus.numbers)
        exchange = Exchange(roster)
        if trainer.world_size > 1 and (store := lightning.process_group_store()) is not None:
            from lightning_gpustats._ranks.store import connect  # Some builds of torch have no stores.

            exchange = connect(roster, store, self._seat, self.notices, trainer.world_size)
        elif trainer.world_size > 1:
            message = "this strategy has no torch.distributed store, so only rank zero is shown."
            self.notices.warn_once("no store", message, gap="the other ranks", every_rank=False)
        exchange.sit(self._seat)
        return exchange

    def begin_loop(self) -> None:
        if self._steps:
            return
        figures = self._figures
        figures.settings = settings.settings(self.trainer)
        figures.ledger.book_outside(WARMUP, figures.wall_s)
        self._steps = Steps(
            self.trainer,
            self._options,
            figures.ledger,
            self._sections,
            self.notices,
            on_saved=lambda: figures.progress.saved(self._steps_done, figures.wall_s),
            on_hooks_done=self._chart_if_stopping,
        )
        self._resources.callback(self._steps.remove_from_trainer)
        self._steps.start()
        self._refresh()

    def end_batch(self, batch: object, loader_index: int = 0) -> None:
        steps, trainer = self._steps, self.trainer
        if steps is None:
            return
        is_fit = self.stage == "fit"
        x = lightning.x_if_step_ends(trainer) if is_fit else steps.count
        self._ended_step = x is not None
        steps.end_batch(batch, loader_index, self._ended_step)
        if self._windows_open:
            self.deliver()
        if x is None:
            return
        self._x = x
        if (x + 1) % self._every == 0 or (is_fit and trainer.should_stop):
            self._open_window(steps)
        if steps.count >= self._trend_at:
            gpu_mib = self._allocator_mib().get("torch_allocated_mib")
            self._trend_at += self._figures.trend.add(gpu_mib, self._host.private_mib())
        if _time.now() >= self._refresh_at:
            self._refresh()

    def end_epoch(self) -> None:
        """What follows may be the run's end, which belongs to no step."""
        if self._steps:
            self._steps.mark_last_step()

    def _chart_if_stopping(self) -> None:
        """Lightning logs the loss of the step that stops a run, and a callback after ours may be the one."""
        if self.trainer.should_stop and self._ended_step and self._x != self._charted_x and self._steps:
            self._open_window(self._steps)

    def _allocator_mib(self) -> dict[str, float]:
        return cuda.allocator_mib(self._device) if self._is_on_gpu else {}

    def _open_window(self, steps: Steps) -> None:
        self._charted_x = x = self._x
        parts = 2 if self._has_cards else 1
        has_host = self._is_rank_zero and "host" in self._options.groups
        self._charts.open(x, self._host.values() if has_host else {}, parts)
        self._windows_open += parts
        steps.cut(x)
        if self._has_cards:
            if self._gpus.is_busy:  # An answer that no window awaits would hold up the next query.
                self._send(self._gpus.poll())
            allocator_mib = self._allocator_mib() if "allocator" in self._options.groups else {}
            self._gpus.open_window(x, allocator_mib, steady=steps.steady, calm=steps.calm)
        self._chart_arrivals()

    def deliver(self) -> None:
        """Pass on whatever has come in."""
        self._send(self._gpus.poll())
        self._chart_arrivals()

    def _send(self, windows: list[tuple[int, CardValues]]) -> None:
        if windows and (numbers := self._gpus.numbers) != self._seat.cards:
            self._seat = replace(self._seat, cards=numbers)
            self._exchange.sit(self._seat)
        for x, cards in windows:
            self._exchange.send(x, cards, self._gpus.energy_j)
            if not self._is_rank_zero:
                self._windows_open -= 1

    def _chart_arrivals(self) -> None:
        while self._steps and self._steps.clock.intervals:
            self._windows_open -= 1
            self._charts.add(*self._steps.take_point())
        while self._exchange.charts:
            self._windows_open -= 1
            self._charts.add(*self._exchange.charts.popleft())

    def _refresh(self) -> None:
        """Often at first, so that even a job that is killed early leaves a file."""
        self._refresh_gap_s = min(2 * self._refresh_gap_s, MAX_REFRESH_GAP_S)
        self._refresh_at = _time.now() + self._refresh_gap_s
        own = self._own_summary()
        self._exchange.share(Share(own.rank_zero, own.gpus))
        if self._reporter:
            self._reporter.refresh(own)

    @property
    def _steps_done(self) -> int:
        """A callback ahead of ours may save, or stop the run, after a step that we have not counted yet."""
        if self._steps is None:
            return 0
        in_last_hooks = self.stage == "fit" and lightning.is_after_training_step(self.trainer)
        return self._steps.count + (
            in_last_hooks and lightning.x_if_step_ends(self.trainer) not in (None, self._x)
        )

    @property
    def _energy_j(self) -> float | None:
        by_board = {**self._exchange.energy_j, **self._gpus.energy_j}
        return sum(by_board.values()) if by_board else None

    def _own_summary(self) -> Summary:
        if self._steps and threading.get_ident() == self._thread:
            self._steps.clock.read_marks()
        return self._figures.summary(self._gpus, self._steps_done, self._energy_j, ended=False)

    def summary(self) -> Summary:
        return complete(self._own_summary(), self._exchange)

    def resume(self, state: object) -> None:
        if self.stage == "fit":  # Testing a checkpoint does not continue its training.
            self._figures.progress.resume(state)

    def state(self) -> dict[str, object]:
        figures = self._figures
        return progress.to_state(
            figures.progress.lineage(self._steps_done, figures.wall_s, self._energy_j), figures.run_id
        )

    def _end_if_failed(self, error: BaseException | None) -> None:
        if error is not None:
            self._end(error)

    def fail(self, error: BaseException) -> None:
        self.error = error
        shadow = failures.when_callbacks_have_heard(self.trainer, self.notices, lambda: self._end(error))
        self._resources.callback(shadow.remove)

    def close(self, error: BaseException | None) -> Summary | None:
        """None where the loop never started and nothing went wrong, as under the Tuner."""
        self.error = None  # Its traceback holds the user's tensors.
        end = _time.Deadline(FILE_END_S)

        def wait_s(until_s: float) -> float:
            return max(0.0, end.left_s - (FILE_END_S - until_s))

        with self._resources:
            all_marks_read = self._steps is None or self._steps.close(wait_s(DEVICE_END_S))
            self._figures.ledger.settle(self._figures.wall_s, all_marks_read=all_marks_read)
            with self.notices.guard("reading torch's allocator"):
                self._figures.allocator_mib = self._allocator_mib()
            self._send(self._gpus.close(wait_s(DRIVER_END_S)))
            self._sections.stop()
            own = self._figures.summary(self._gpus, self._steps_done, None, ended=True, error=error)
            self._exchange.share(Share(own.rank_zero, own.gpus, final=True))
            # Once another rank has died, Lightning's handler of SIGTERM may raise in the middle of this wait.
            with self.notices.guard("waiting for the other ranks"):
                self._exchange.close(wait_s(RANKS_END_S))
        self._chart_arrivals()
        self._charts.flush()
        if self._steps is None and error is None:
            return None
        summary = complete(own, self._exchange)
        summary = replace(
            summary, lineage=self._figures.progress.lineage(own.steps, own.wall_s, summary.energy_j)
        )
        if self._reporter:
            path = self._reporter.save(summary, max(0.1, wait_s(FILE_END_S)))
            self._show(summary, path)
        return summary

    def _show(self, summary: Summary, path: str | None) -> None:
        self._charts.add_text(text.render(summary), max(self._x, 0))
        with self.notices.guard("printing the report"):
            here = os.getcwd() + os.sep
            shown = path and path.removeprefix(here)
            print(text.render(summary, saved_as=shown, max_lines=text.END_OF_RUN_LINES), flush=True)
