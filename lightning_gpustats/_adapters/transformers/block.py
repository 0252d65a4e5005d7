"""`with watch(trainer):`. Each call of train, evaluate or predict inside it is a run."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_gpustats._adapters.block import Arguments, WatchSession
from lightning_gpustats._adapters.transformers.job import STAGES
from lightning_gpustats._adapters.transformers.marks import Marks
from lightning_gpustats._adapters.transformers.methods import WrappedMethods
from lightning_gpustats._adapters.transformers.session import TransformersSession
from lightning_gpustats._core.collector import Refusal
from lightning_gpustats._outputs.saver import ShortReports
from lightning_gpustats._records.options import Options
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.notices import Notices

_MARKS_OF_EVENTS: dict[str, Callable[[Marks], None]] = {
    "on_epoch_begin": Marks.begin_epoch,
    "on_pre_optimizer_step": Marks.begin_optimizer,
    "on_optimizer_step": Marks.end_optimizer,
    "on_substep_end": Marks.end_batch,
    "on_step_end": Marks.end_step,
    "on_epoch_end": Marks.end_epoch,
    "on_prediction_step": Marks.end_eval_batch,
}
_SHORT_REPORTS: ShortReports = {}
"""A script may call predict in a loop, and `run` gives each call a block of its own."""


class WatchCallback:
    """A TrainerCallback that answers every event, also those of later releases. A copy does nothing."""

    def __init__(self, hear: Callable[[str], None] | None = None) -> None:
        self._hear = hear

    def __getattr__(self, event: str) -> Callable[..., None]:
        if not event.startswith("on_"):
            raise AttributeError(event)
        hear = self._hear
        hook = vars(self)[event] = lambda *args, **kwargs: hear(event) if hear else None
        return hook

    def __reduce__(self) -> tuple[Any, ...]:
        return WatchCallback, ()


class TrainerWatchSession(WatchSession):
    def __init__(self, given: Arguments, options: Options) -> None:
        self._trainer = given.fabric
        self._given = given
        self._options = options
        self._methods = WrappedMethods()
        self._is_in_call = False
        self._has_been_called = False
        self._session: TransformersSession | None = None
        self._final: Summary | None = None

    def start(self) -> None:
        for method in STAGES:
            self._methods.wrap(self._trainer, method, partial(self.call, method))

    def summary(self) -> Summary | None:
        session = self._session
        return session.run.summary() if session else self._final

    def end(self, error: BaseException | None) -> None:
        self._methods.remove()
        if error is None and not self._has_been_called:
            text = "watch saw no batch. Call trainer.train() inside the block, on the same thread."
            Notices(self._trainer.args.process_index).warn_once("no batch", text, every_rank=False)

    def call(self, method: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs one of the Trainer's methods under the monitor.

        One that comes from inside another, as an evaluation during training does, is part of its run.
        """
        if self._is_in_call:
            return original(*args, **kwargs)
        self._has_been_called = True
        ours = WatchCallback(self._hear)
        try:
            self._is_in_call = True
            self._open(method)
            self._trainer.add_callback(ours)
            result = original(*args, **kwargs)
        except BaseException as error:
            self._end_call(ours, error)
            raise
        self._end_call(ours, None)
        return result

    def _end_call(self, ours: WatchCallback, error: BaseException | None) -> None:
        self._is_in_call = False
        callbacks = self._trainer.callback_handler.callbacks
        callbacks[:] = [callback for callback in callbacks if callback is not ours]
        self._close(error)

    def _open(self, method: str) -> None:
        refusal = None
        with Notices().guard("starting the monitor"):
            try:
                self._session = TransformersSession(
                    self._trainer, method, self._given, self._options, _SHORT_REPORTS
                )
            except Refusal as error:
                refusal = str(error)
        if refusal:
            raise RuntimeError(refusal)

    def _close(self, error: BaseException | None) -> None:
        session = self._session
        if session is None:
            return
        try:
            with session.run.notices.guard("ending the monitor"):
                self._keep(session.close(error))
        finally:
            self._session = None  # Only now, since a signal handler may read the summary while the run ends.

    def _keep(self, summary: Summary | None) -> None:
        """Keeps a report. The report of training outranks that of an evaluation after it."""
        has_fit = self._final is not None and self._final.stage == "fit"
        if summary and (summary.stage == "fit" or not has_fit):
            self._final = summary

    def _hear(self, event: str) -> None:
        session = self._session
        if session is None:
            return
        try:  # The guard is written out, since this runs in every step.
            if event == "on_train_begin":
                self._begin_training(session)
            elif event == "on_save":
                session.end_checkpoint()
            elif mark := _MARKS_OF_EVENTS.get(event):
                mark(session.marks)
        except Exception as error:  # noqa: BLE001
            session.run.notices.failed("the monitor", error)

    def _begin_training(self, session: TransformersSession) -> None:
        if session.run.tape.steps:  # auto_find_batch_size has given up an attempt, and starts again.
            self._close(SystemExit())
            self._open("train")
        if self._session:
            self._session.begin_training()
