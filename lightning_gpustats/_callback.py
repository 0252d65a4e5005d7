"""The callback: it checks the options, and forwards Lightning's hooks to the live run."""

import atexit
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import lightning.pytorch
import pytorch_lightning

from lightning_gpustats import _options
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._lightning.trainer import Misconfiguration, returns_to_parent
from lightning_gpustats._records.summary import Summary
from lightning_gpustats._run import progress
from lightning_gpustats._run.mailbox import Mailbox
from lightning_gpustats._run.run import Run

_STATE_KEY = "GPUStatsMonitor"


class GPUStatsMonitor(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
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
    """

    state_key = _STATE_KEY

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
    ) -> None:
        switches = {
            "memory_utilization": memory_utilization,
            "gpu_utilization": gpu_utilization,
            "intra_step_time": intra_step_time,
            "inter_step_time": inter_step_time,
            "fan_speed": fan_speed,
            "temperature": temperature,
            "step_breakdown": step_breakdown,
        }
        self._options = _options.Options(
            groups=_options.groups(stats, switches),
            devices=_options.devices(devices),
            backend=_options.choice("backend", backend, _options.BACKENDS),
            nvidia_smi_path=_options.path(nvidia_smi_path),
            log_every_n_steps=_options.interval(log_every_n_steps),
            per_device=None if per_device is None else _options.flag("per_device", per_device),
            report=_options.flag("report", report),
            legacy_names=_options.flag("legacy_names", legacy_names),
            strict=_options.flag("strict", strict),
        )
        self._run: Run | None = None
        self._last: Summary | None = None
        self._last_fit_state: dict[str, object] | None = None
        self._mailbox = Mailbox()

    @property
    def summary(self) -> Summary | None:
        """The report of the current run, or else of the last. None before the first."""
        if run := self._run:
            return run.summary()
        self._collect_from_workers()
        return self._last

    def _collect_from_workers(self) -> None:
        if returned := self._mailbox.receive():
            self._remember(returned)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._abandon()
        self._collect_from_workers()
        every = self._options.log_every_n_steps
        every = trainer.log_every_n_steps if every is None else every
        if not every or trainer.fast_dev_run or trainer.barebones or not self._is_the_one_to_run(trainer):
            return
        run = Run(trainer, getattr(stage, "value", stage), self._options, every, self._close)
        refusal = None
        with run.notices.guard("starting the monitor"):
            try:
                run.open()
            except Misconfiguration as error:
                refusal = error
            else:
                self._run = run
                atexit.register(self._abandon)
        if refusal:
            raise refusal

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

    def _forward(self, method: Callable[..., object], *arguments: object) -> None:
        if run := self._run:
            with run.notices.guard("the monitor"):
                method(run, *arguments)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._forward(Run.begin_loop)

    on_test_start = on_predict_start = on_train_start

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run and self._run.stage == "validate":
            self._forward(Run.begin_loop)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if run := self._run:
            try:  # `_forward`, written out: this runs on every batch.
                run.end_batch(batch)
            except Exception as error:  # noqa: BLE001
                run.notices.failed("the monitor", error)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._run and self._run.stage == "fit":
            self._forward(Run.deliver)  # The last point before a long validation need not wait for its end.
        else:
            self._forward(Run.end_batch, batch, dataloader_idx)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._forward(Run.end_epoch)

    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = on_train_epoch_end

    # These two stand in for state_dict, with which a second monitor would make Trainer() raise.
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.setdefault("callbacks", {})
        if self._run and self._run.stage == "fit":
            self._forward(lambda run: states.update({_STATE_KEY: run.state()}))
        elif self.summary and self._last_fit_state:
            states[_STATE_KEY] = dict(self._last_fit_state)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._forward(lambda run: run.resume(checkpoint["callbacks"].get(_STATE_KEY)))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._forward(Run.fail, exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def _abandon(self) -> None:
        """For a run whose last hook never came, as when another callback raised in on_exception."""
        if self._run:
            self._close(self._run.error or SystemExit())

    def _close(self, error: BaseException | None) -> None:
        run, self._run = self._run, None
        # A forked child has a copy of the run, and not its threads.
        if run is None or run.pid != os.getpid():
            return
        atexit.unregister(self._abandon)
        with run.notices.guard("ending the monitor"):
            if summary := run.close(error):
                self._remember(summary)
                if run.trainer.is_global_zero and returns_to_parent(run.trainer):
                    self._mailbox.send_to_parent(summary)

    def _remember(self, summary: Summary) -> None:
        self._last = summary
        if summary.stage == "fit":
            self._last_fit_state = progress.to_state(summary.lineage, summary.run_id)


class GpuUsageLogger(GPUStatsMonitor):
    """The first name of GPUStatsMonitor, with the same arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        warnings.warn("GpuUsageLogger is now called GPUStatsMonitor.", FutureWarning, stacklevel=2)
        super().__init__(*args, **kwargs)


class AutomaticGPUStatsMonitor(GPUStatsMonitor):
    """What LIGHTNING_GPUSTATS=1 adds. It gives way to a monitor of the user's."""

    def __init__(self) -> None:
        super().__init__()
        # Trainer() may refuse two callbacks with one key, and it builds its list before we can give way.
        self.state_key = f"{_STATE_KEY}[{id(self)}]"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.state_key = _STATE_KEY
        super().setup(trainer, pl_module, stage)
