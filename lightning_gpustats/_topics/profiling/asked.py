"""Records the steps that `lightning-gpustats ask --trace` has asked for. All ranks record the same."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._records import asking
from lightning_gpustats._records.asking import Question, TraceState
from lightning_gpustats._records.host import as_settings
from lightning_gpustats._records.labels import MEASURING
from lightning_gpustats._topics.profiling import explaining, profiler_conflicts
from lightning_gpustats._topics.profiling.capture import Capture
from lightning_gpustats._util.background import BackgroundLoop
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.filesystems import locate

Tell = Callable[[TraceState], object]

_MOST_TRIES = 3


class AskedTrace(Collector):
    """Records a trace for `ask`. Until it is asked, it costs a step nothing."""

    name = "the trace that was asked for"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._question = Question("")
        self._tell: Tell = lambda state: None
        self._capture: Capture | None = None
        self._folder: Path | None = None
        self._steps_left = 0
        """In the try under way, with the one in which the profiler warms up."""
        self._tries_left = 0
        self._saver: BackgroundLoop | None = None

    def start(self) -> None:
        self.context.shared.record_trace = self._take_order

    def _take_order(self, question: Question, tell: Tell) -> None:
        """Takes a question on another thread."""
        tell(TraceState(asking.WAITING))
        self.context.schedule.post(question.after_steps, self.guard, partial(self._begin, question, tell))

    def _begin(self, question: Question, tell: Tell, step: int) -> None:
        context = self.context
        if question not in context.channel.questions:  # Nobody waits for it any longer.
            return
        if context.job.world_size > 1 and context.tape.steps > question.after_steps:
            tell(TraceState(asking.REFUSED, "it heard of the request too late, so ask again"))
            return
        if self._on_pause not in context.tape.pause_listeners:
            context.tape.pause_listeners.append(self._on_pause)
        self._question = question
        self._tell = tell
        # One rank's pause may be its own, and its next try would then be of other steps than the others'.
        self._tries_left = _MOST_TRIES if context.job.world_size == 1 else 1
        self._begin_try(step)

    def _begin_try(self, step: int) -> None:
        context = self.context
        self._tries_left -= 1
        with self._giving_up_on_error(), context.tape.under(MEASURING):
            if obstacle := profiler_conflicts.find(as_settings(context.job.loop.settings())):
                self._tell(TraceState(asking.REFUSED, obstacle))
                return
            self._folder = Path(tempfile.mkdtemp(prefix="gpustats-"))
            self._capture = Capture(context.tape, self.guard, str(self._folder / "raw.json"), self._end_try)
            self._capture.begin(context.job.device)
        self._steps_left = self._question.trace_steps + 1
        self._tell(TraceState(asking.RECORDING))
        self._after_next_step(partial(self._end_step, self._capture))

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._tell(TraceState(asking.REFUSED, "torch's profiler failed, as the job's log says"))
            capture = self._capture
            self._capture = None
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)
            if capture:
                capture.end(is_wanted=False)
            raise

    def _after_next_step(self, call: Callable[[int], object]) -> None:
        self.at_step(self.context.tape.steps + 1, call)

    def _end_step(self, capture: Capture, step: int) -> None:
        self.context.tape.skip_step(is_measuring=True)
        if capture is not self._capture:  # A pause has ended it.
            return
        self._steps_left -= 1
        with self._giving_up_on_error():
            capture.end_step(is_last=not self._steps_left)
        if self._steps_left:
            self._after_next_step(partial(self._end_step, capture))
        else:
            self._end_try()
            # The ranks wait in the next step for the one whose export took longest.
            self._after_next_step(lambda step: self.context.tape.skip_step(is_measuring=True))

    def _on_pause(self, label: str) -> None:
        """Breaks the recording off.

        A validation, a checkpoint or a new epoch may fork, and is no steady step.
        """
        with self.guard:
            self._end_try()

    def _end_try(self, *, is_wanted: bool = True) -> None:
        capture = self._capture
        self._capture = None
        if capture is None:
            return
        with self._giving_up_on_error(), self.context.tape.under(MEASURING):
            has_trace = capture.end(is_wanted=is_wanted and self._steps_left < self._question.trace_steps)
        assert self._folder
        if has_trace:
            self._tell(TraceState(asking.SAVING))
            save = partial(self._save, self._folder, self._question, self._tell)
            self._saver = BackgroundLoop("trace", save, guard=self.guard)
            self._saver.start()
            return
        shutil.rmtree(self._folder, ignore_errors=True)
        if is_wanted and self._tries_left:
            self._after_next_step(self._begin_try)
        else:
            self._tell(TraceState(asking.REFUSED, "it has too few steps in a row, with no pause between"))

    def _save(self, folder: Path, question: Question, tell: Tell) -> None:
        state = TraceState(asking.REFUSED, "its trace could not be saved in the run's folder")
        try:
            explaining.pack(folder / "raw.json", folder / "packed.json.gz")
            name = asking.trace_name(question.id, self.context.job.rank)
            fs, runs_folder = locate(question.folder)
            fs.pipe_file(f"{runs_folder}/{name}", (folder / "packed.json.gz").read_bytes())
            state = TraceState(asking.SAVED)
        finally:
            tell(state)
            shutil.rmtree(folder, ignore_errors=True)

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self._end_try(is_wanted=False)
        if self._saver:
            self._saver.join(deadline.left_s)
