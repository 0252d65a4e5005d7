"""The callback: it checks the options, and forwards Lightning's hooks to the live session."""

import atexit
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from traceback import walk_stack
from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_gpustats import _options
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._lightning import trainer as lightning
from lightning_gpustats._lightning.namespaces import Callback, Misconfiguration
from lightning_gpustats._lightning.session import Session
from lightning_gpustats._records.job import ShortReports
from lightning_gpustats._records.summary import Summary
from lightning_gpustats._run import lineage
from lightning_gpustats._run.mailbox import Mailbox
from lightning_gpustats._run.start import Refusal
from lightning_gpustats._views import files

_STATE_KEY = "GPUStatsMonitor"
# A library may make a Trainer for each prediction, and each gets an automatic monitor of its own.
_AUTOMATIC_SHORT_REPORTS: ShortReports = {}


class GPUStatsMonitor(Callback):
    """Charts GPU readings and step times beside the loss, and says at the end why a run was slow.

    Args:
        memory_utilization: Chart memory used and free (MiB), and the share of time that it was busy.
        gpu_utilization: Chart the share of time in which a kernel ran.
        intra_step_time: Chart the time from a batch's start to its end (ms).
        inter_step_time: Chart the time between batches (ms).
        fan_speed: Chart the fan's speed.
        temperature: Chart the GPU's and its memory's temperature.
        stats: The groups to chart: power, throttling, allocator, host, clocks, ecc, activity and
            interconnect, or "all".
        devices: A list of nvidia-smi's indices or of UUIDs, or "all". None reads the trainer's GPUs.
        backend: "nvml", "nvidia-smi", or "auto" for NVML with nvidia-smi as the fallback.
        nvidia_smi_path: Where to look for nvidia-smi first.
        log_every_n_steps: Steps between points. None takes the trainer's.
        per_device: Whether each GPU has its own series. None means while the job has 8 or fewer.
        step_breakdown: Chart the step time and its phases (ms).
        report: Print the verdict at the end of a run, and write gpustats.json.
        legacy_names: Use the keys of the GPUStatsMonitor that Lightning removed in 1.7.
        strict: Raise MisconfigurationException at the start where there is no GPU, driver or logger.
        stacks: Sample Python stacks, in DataLoader workers too, to name the lines that cost time.
        hang_after_s: Seconds without progress that mean a hang. None learns it from the run, and 0 is off.
        flops: One batch's FLOPs, or "count" to count them. None takes the module's flops_per_batch.
        peak_tflops: The card's dense peak, for MFU. None looks the card up.
        price_per_gpu_hour: In any currency. It adds the cost to the report.
    """

    state_key = _STATE_KEY
    _has_pointed_to_watch = False

    def __init__(
        self,
        memory_utilization: bool = True,
        gpu_utilization: bool = True,
        intra_step_time: bool = False,
        inter_step_time: bool = False,
        fan_speed: bool = False,
        temperature: bool = False,
        *,
        stats: str | Sequence[str] = ("power", "throttling", "allocator", "host"),
        # A bare int is refused. It is named here so that LightningCLI lets it through to our message.
        devices: Sequence[int | str] | int | str | None = None,
        backend: str = "auto",
        nvidia_smi_path: str | os.PathLike[str] | None = None,
        log_every_n_steps: int | None = None,
        per_device: bool | None = None,
        step_breakdown: bool = True,
        report: bool = True,
        legacy_names: bool = False,
        strict: bool = False,
        stacks: bool = True,
        hang_after_s: float | None = None,
        flops: float | str | None = None,
        peak_tflops: float | None = None,
        price_per_gpu_hour: float | None = None,
    ) -> None:
        given = locals()
        self._options = _options.parse(**{name: given[name] for name in _options.DEFAULTS})
        self._session: Session | None = None
        self._last: Summary | None = None
        self._last_fit_state: dict[str, object] | None = None
        self._mailbox = Mailbox()
        self._ending: Session | None = None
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
        self._last = summary or self._last
        if summary and summary.stage == "fit":
            self._last_fit_state = lineage.to_state(summary.lineage, summary.run_id)

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_session": None, "_last": self._last and files.to_json(self._last)}
        del state["_ending"], state["_short_reports"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _session=None, _ending=None, _short_reports={})
        if last := state["_last"]:  # 0.1.0 pickled the records themselves.
            self._last = files.from_json(
                (last if isinstance(last, str) else json.dumps(last, default=vars)).encode()
            )

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        refusal = None
        with Notices(trainer.global_rank).guard("starting the monitor"):
            try:
                self._start(trainer, getattr(stage, "value", stage))
            except Refusal as error:
                refusal = str(error)
        if refusal:
            raise Misconfiguration(refusal)

    def _start(self, trainer: Any, stage: str) -> None:
        if self._session and self._session.encloses(frame for frame, _ in walk_stack(sys._getframe())):
            self._session.enter_inner(trainer)
            return
        self._abandon()
        self._collect_from_workers()
        every = self._options.log_every_n_steps
        every = trainer.log_every_n_steps if every is None else every
        if every and not trainer.fast_dev_run and not trainer.barebones and self._is_the_one_to_run(trainer):
            every = int(min(every, sys.maxsize))
            self._session = Session(trainer, stage, self._options, every, self._short_reports, self._close)
            atexit.register(self._abandon)

    def _is_the_one_to_run(self, trainer: Any) -> bool:
        """Of several monitors, the last that the user added. YAML and the command line may each give one."""
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, GPUStatsMonitor)]
        users = [monitor for monitor in monitors if not isinstance(monitor, AutomaticGPUStatsMonitor)]
        chosen = (users or monitors or [self])[-1]
        if chosen is not self and isinstance(self, AutomaticGPUStatsMonitor):
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        elif chosen is not self:
            text = "the Trainer has more than one GPUStatsMonitor, and only the last one runs."
            Notices(trainer.global_rank).warn_once("several", text, every_rank=False)
        return chosen is self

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

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._forward(trainer, Session.end_batch, batch, None)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._forward(trainer, Session.end_batch, batch, dataloader_idx)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._forward(trainer, lambda session: session.run.end_epoch())

    # These two stand in for state_dict, with which a second monitor would make Trainer() raise.
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        with Notices(trainer.global_rank).guard("adding our totals to the checkpoint"):
            session, states = self._session, checkpoint.setdefault("callbacks", {})
            if session and session.trainer is trainer and session.loop.stage == "fit":
                states[_STATE_KEY] = session.run.state()
                return
            self._collect_from_workers()
            if self._last_fit_state:
                states[_STATE_KEY] = dict(self._last_fit_state)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":  # Testing a checkpoint does not continue its training.
            self._forward(trainer, lambda s: s.run.lineage.resume(checkpoint["callbacks"].get(_STATE_KEY)))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._forward(trainer, Session.fail, exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._session and self._session.trainer is trainer:
            self._session.end(None)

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

    def _abandon(self) -> None:
        """For a run whose last hook never came, as when another callback raised in on_exception."""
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
            self._end(session, error)
        finally:
            self._ending = None

    def _end(self, session: Session, error: BaseException | None) -> None:
        with session.run.notices.guard("ending the monitor"):
            # The Tuner takes the callbacks out of the Trainer while it searches.
            summary = session.close(error, is_searching=self not in session.trainer.callbacks)
            self._remember(summary)
            if summary and session.trainer.is_global_zero and lightning.returns_to_parent(session.trainer):
                self._mailbox.send_to_parent(summary)


class GpuUsageLogger(GPUStatsMonitor):
    """The first name of GPUStatsMonitor, with the same arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        warnings.warn("GpuUsageLogger is now called GPUStatsMonitor.", FutureWarning, stacklevel=2)
        super().__init__(*args, **kwargs)


class AutomaticGPUStatsMonitor(GPUStatsMonitor):
    """What LIGHTNING_GPUSTATS=1 adds. It gives way to a monitor of the user's."""

    def __init__(self) -> None:
        super().__init__()
        self._short_reports = _AUTOMATIC_SHORT_REPORTS
        # Trainer() may refuse two callbacks with one key, and it builds its list before we can give way.
        self.state_key = f"{_STATE_KEY}[{id(self)}]"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.state_key = _STATE_KEY
        super().setup(trainer, pl_module, stage)
