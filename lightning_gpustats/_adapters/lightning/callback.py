"""The callback: it starts a session for each call of the Trainer, and forwards Lightning's hooks."""

import atexit
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from torch.compiler import is_dynamo_compiling

from lightning_gpustats._adapters.lightning.mailbox import Mailbox
from lightning_gpustats._adapters.lightning.namespaces import (
    Callback,
    adopt_imported_namespaces,
    namespace_of,
)
from lightning_gpustats._adapters.lightning.session import Session
from lightning_gpustats._adapters.monitor import Monitor
from lightning_gpustats._core.collector import Refusal
from lightning_gpustats._outputs.saver import ShortReports
from lightning_gpustats._private_api.lightning import returns_to_parent
from lightning_gpustats._records import launch, lineage, options
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.notices import Notices

P = ParamSpec("P")

_STATE_KEY = "GPUStatsMonitor"
_AUTOMATIC_SHORT_REPORTS: ShortReports = {}
"""A library may make a Trainer for each prediction, and each gets an automatic monitor of its own."""


def _taking_arguments_of(
    kind: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Gives an `__init__` the signature of a class, for help(), editors and LightningCLI."""
    initializer = vars(kind)["__init__"]
    return functools.wraps(initializer, assigned=("__annotations__",), updated=())


class GPUStatsMonitor(Monitor, Callback):
    __doc__ = (
        "Charts GPU readings and step times beside the loss, and says at the end why a run was slow.\n\n"
        + options.as_docstring()
    )
    __module__ = "lightning_gpustats"

    _LIVE = ("_session", "_ending", "_last_fit_state", "_mailbox", "_is_automatic", "_short_reports")
    state_key = _STATE_KEY
    _has_pointed_to_watch = False

    @_taking_arguments_of(options.Options)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options.refuse_unknown_names(kwargs)
        self._options = options.Options(*args, **kwargs)
        self._restore({})

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the two methods that Lightning lends each callback, which hold the model."""
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("log", "log_dict")}

    def _stored(self) -> dict[str, Any]:
        return {
            "last_fit_state": self._last_fit_state,
            "mailbox": self._mailbox.address(),
            "is_automatic": self._is_automatic,
        }

    def _restore(self, stored: dict[str, Any]) -> None:
        adopt_imported_namespaces()
        self._session: Session | None = None
        self._ending: Session | None = None
        self._last_fit_state: dict[str, object] | None = stored.get("last_fit_state")
        self._mailbox = Mailbox(stored.get("mailbox"))
        self._is_automatic: bool = stored.get("is_automatic", False)
        self._short_reports: ShortReports = {}

    @property
    def summary(self) -> Summary | None:
        """The report of the current run, or else of the last. None before the first."""
        if session := self._session or self._ending:
            return session.run.summary()
        self._collect_from_workers()
        return self._last

    def _collect_from_workers(self) -> None:
        with Notices().guard("fetching the workers' report"):
            self._remember(self._mailbox.receive())

    def _remember(self, summary: Summary | None) -> None:
        if summary is None:
            return
        self._last = summary
        if summary.stage == "fit":
            self._last_fit_state = lineage.to_state(summary.lineage, summary.run_id)

    # The start.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        refusal = None
        with Notices(trainer.global_rank).guard("starting the monitor"):
            try:
                self._start(trainer, getattr(stage, "value", stage))
            except Refusal as error:
                refusal = str(error)
        if refusal:
            raise namespace_of(trainer).utilities.exceptions.MisconfigurationException(refusal)

    def _start(self, trainer: Any, stage: str) -> None:
        if self._is_automatic:  # It needed a key of its own only while the Trainer was made.
            vars(self).pop("state_key", None)
        if self._session and self._session.is_running_this_setup():
            self._session.enter_inner(trainer)
            return
        self._abandon()
        self._collect_from_workers()
        every = self._options.log_every_n_steps
        if every is None:
            every = trainer.log_every_n_steps
        if not every or trainer.fast_dev_run or trainer.barebones or not self._is_the_one_to_run(trainer):
            return
        short_reports = _AUTOMATIC_SHORT_REPORTS if self._is_automatic else self._short_reports
        self._session = Session(
            trainer, stage, self._options, int(min(every, sys.maxsize)), short_reports, self._close
        )
        atexit.register(self._abandon)

    def _is_the_one_to_run(self, trainer: Any) -> bool:
        """Tells whether this is the last monitor that the user added.

        YAML and the command line may each give one.
        """
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, GPUStatsMonitor)]
        users = [monitor for monitor in monitors if not monitor._is_automatic]
        if (users or monitors or [self])[-1] is self:
            return True
        if self._is_automatic:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        else:
            text = "the Trainer has more than one GPUStatsMonitor, and only the last one runs."
            Notices(trainer.global_rank).warn_once("several", text, every_rank=False)
        return False

    # The loop.

    def _forward(self, trainer: Any, method: Callable[..., object], *arguments: object) -> None:
        if session := self._session:
            with session.guard:
                if session.is_about(trainer):
                    method(session, *arguments)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._forward(trainer, Session.begin_loop)

    on_test_start = on_predict_start = on_train_start

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            self._forward(trainer, Session.begin_loop)
        else:
            self._forward(trainer, Session.begin_validation)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._forward(trainer, Session.end_validation)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        # Under manual optimization, torch.compile may be tracing this call.
        session = None if is_dynamo_compiling() else self._session
        if session and (session.is_ddp or session.run.context.shared.read_loss):
            self._forward(trainer, Session.begin_backward, loss)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.end_batch(trainer, batch, None)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session:
            self._session.end_batch(trainer, batch, dataloader_idx)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._forward(trainer, Session.end_epoch)

    # Checkpoints. These two stand in for state_dict, with which a second monitor would make Trainer() raise.

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        with Notices(trainer.global_rank).guard("adding our totals to the checkpoint"):
            states = checkpoint.setdefault("callbacks", {})
            session = self._session
            if session and session.trainer is trainer and session.stage == "fit":
                states[_STATE_KEY] = session.run.state()
                return
            self._collect_from_workers()
            if self._last_fit_state:
                states[_STATE_KEY] = dict(self._last_fit_state)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":  # Testing a checkpoint does not continue its training.
            self._forward(
                trainer, lambda session: session.run.resume(checkpoint["callbacks"].get(_STATE_KEY))
            )

    # The end.

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._forward(trainer, Session.fail, exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._session and self._session.trainer is trainer:
            self._session.end(None)

    def _abandon(self) -> None:
        """Ends a run whose last hook never came, as when another callback raised in on_exception."""
        if self._session:
            self._close(self._session.error or SystemExit())

    def _close(self, error: BaseException | None) -> None:
        session = self._session
        if session is None:
            return
        self._ending = session  # A signal handler may read the summary while the run ends.
        self._session = None
        atexit.unregister(self._abandon)
        try:
            with session.run.notices.guard("ending the monitor"):
                self._end(session, error)
        finally:
            self._ending = None

    def _end(self, session: Session, error: BaseException | None) -> None:
        trainer = session.trainer
        # The Tuner takes the callbacks out of the Trainer while it searches.
        summary = session.close(error, is_searching=self not in trainer.callbacks)
        self._remember(summary)
        if summary and trainer.is_global_zero and returns_to_parent(trainer):
            self._mailbox.send_to_parent(summary)

    # Fabric calls these two hooks and no others, and passes their arguments by name.

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        self._point_to_watch(fabric.global_rank)

    def on_after_optimizer_step(self, strategy: Any, optimizer: Any) -> None:
        if not is_dynamo_compiling():
            self._point_to_watch(getattr(strategy, "global_rank", 0))

    def _point_to_watch(self, rank: int) -> None:
        if not self._has_pointed_to_watch:
            self._has_pointed_to_watch = True
            text = (
                "GPUStatsMonitor does nothing as a callback of Fabric. Use lightning_gpustats.watch: "
                "`with watch(fabric) as monitor:`, and in it `for batch in monitor.batches(loader):`."
            )
            Notices(rank).warn_once("fabric", text, every_rank=False)


class GpuUsageLogger(GPUStatsMonitor):
    """The first name of Lightning's own GPUStatsMonitor, with the same arguments."""

    __module__ = "lightning_gpustats"

    @_taking_arguments_of(options.Options)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        warnings.warn("GpuUsageLogger is now called GPUStatsMonitor.", FutureWarning, stacklevel=2)
        super().__init__(*args, **kwargs)


def automatic_monitor() -> GPUStatsMonitor:
    """Returns what LIGHTNING_GPUSTATS=1 adds. It gives way to a monitor of the user's."""
    monitor = GPUStatsMonitor()
    monitor._options = launch.from_environment().options
    monitor._is_automatic = True
    # Trainer() may refuse two callbacks with one key, and it builds its list before this one can give way.
    monitor.state_key = f"{_STATE_KEY}[{id(monitor)}]"
    return monitor
