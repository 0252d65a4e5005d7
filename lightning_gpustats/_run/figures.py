"""Gathers what this process has measured into a summary."""

import os
import socket
import uuid
from datetime import datetime, timezone

from lightning_gpustats._base import clock as _time
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._gpu.devices import CudaDevice
from lightning_gpustats._lightning import trainer as lightning
from lightning_gpustats._records.summary import FORMAT, Rank, Summary
from lightning_gpustats._run import ending, host, settings
from lightning_gpustats._run.gpus import Gpus
from lightning_gpustats._run.progress import Progress
from lightning_gpustats._run.trend import TrendRecorder
from lightning_gpustats._timing.ledger import OTHER, RESTART, Ledger


class Figures:
    """The running totals of one run in one process. Their size does not grow with the run."""

    def __init__(
        self, trainer: lightning.Trainer, stage: str, clock: str, device: CudaDevice | None, notices: Notices
    ) -> None:
        started = datetime.now(timezone.utc)
        self.run_id = f"{started:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}"
        self.ledger = Ledger()
        self.trend = TrendRecorder()
        self.progress = Progress(self.run_id, notices)
        self.settings = settings.settings(trainer)
        self.allocator_mib: dict[str, float] = {}
        self._started = started.isoformat(timespec="seconds")
        self._started_at = _time.now()
        self._jobs = settings.jobs()
        self._rank = trainer.global_rank
        self._stage = stage
        self._clock = clock
        self._device = device
        self._notices = notices
        self._worker_pids: list[int] = []

    @property
    def wall_s(self) -> float:
        return _time.now() - self._started_at

    def summary(
        self,
        gpus: Gpus,
        steps: int,
        energy_j: float | None,
        *,
        ended: bool,
        error: BaseException | None = None,
    ) -> Summary:
        """Until the run has `ended`, it covers the time that the device has got through."""
        budget = self.ledger.budget()
        wall_s = sum(budget.values())
        driver = gpus.driver
        return Summary(
            format=FORMAT,
            stage=self._stage,
            status=ending.status(error) if ended else "running",
            steps=steps,
            wall_s=wall_s,
            budget_s=budget,
            lineage=self.progress.lineage(steps, wall_s, energy_j),
            run_id=self.run_id,
            started=self._started,
            clock=self._clock,
            unsaved=self.progress.unsaved(steps, wall_s) if self._stage == "fit" else None,
            jobs=self._jobs,
            settings={
                **self.settings,
                "gpu": self._device.name if self._device else None,
                "backend": driver.backend if driver else None,
                "driver": driver.version if driver else None,
                "driver_cuda": driver.cuda_version if driver else None,
            },
            machine_gpus=gpus.idle_uuids,
            gpus=gpus.summaries(),
            ranks=(self._own_rank(gpus, error),),
        )

    def _own_rank(self, gpus: Gpus, error: BaseException | None) -> Rank:
        ledger, device = self.ledger, self._device
        steady, labels = ledger.steady(), ledger.labels()
        self._worker_pids = host.worker_pids() or self._worker_pids
        return Rank(
            rank=self._rank,
            host=socket.gethostname(),
            pids=(os.getpid(), *self._worker_pids),
            gpu=gpus.own_uuid,
            gpu_name=device.name if device else None,
            capability=device.capability if device else None,
            steady_steps=steady.steps,
            warmup_steps=ledger.warmup().steps,
            first_step_ms=None if ledger.first_step_s is None else 1000 * ledger.first_step_s,
            phases_ms=steady.phases_ms() if steady.steps and self._clock != "off" else {},
            sections_ms=steady.sections_ms(),
            samples_per_s=steady.samples_per_s,
            restart_s=labels.get(RESTART, 0.0),
            stall_s=ledger.stall_s,
            other_s={
                label[len(OTHER) + 1 :]: s for label, s in labels.items() if label.startswith(f"{OTHER}/")
            },
            checkpoints=self.progress.checkpoints,
            allocator_mib=self.allocator_mib,
            gpu_memory=self.trend.gpu(),
            host_memory=self.trend.host(),
            queries=gpus.queries,
            queries_skipped=gpus.skipped,
            error=None if error is None else type(error).__name__,
            out_of_memory=ending.exhausted_memory(error),
            not_measured=tuple(self._notices.not_measured),
        )
