"""Hugging Face Accelerate."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import torch

from lightning_gpustats._adapters import accelerator as facts
from lightning_gpustats._adapters.hooks import Hooks
from lightning_gpustats._adapters.loop.framework import ACCELERATE
from lightning_gpustats._adapters.loop.hooks import mark_as_phase
from lightning_gpustats._adapters.loop.library import Library
from lightning_gpustats._core.job import JobInfo
from lightning_gpustats._outputs import locations
from lightning_gpustats._outputs.tensorboard import Charts, write_as_one_event
from lightning_gpustats._private_api.accelerate import batch_copy_site
from lightning_gpustats._private_api.access import Site
from lightning_gpustats._records.labels import CHECKPOINT

WANDB_AXIS = "gpustats_step"


class Trackers:
    """Those of an Accelerator, as one logger. The user may start them inside the block."""

    def __init__(self, accelerator: Any) -> None:
        self.have_finished = False
        """A later value would make some of them begin a new run."""
        self._accelerator = accelerator
        self._charts = Charts()

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        for tracker in () if self.have_finished else self._accelerator.trackers:
            if tracker.name == "wandb":
                # W&B drops whatever comes under a lower step than its last, so we must not move that step.
                tracker.log({**metrics, WANDB_AXIS: step}, step=None, commit=False)
            elif _is_stock_board(tracker) and write_as_one_event(tracker.writer, metrics, step):
                self._charts.add_keys(tracker.writer, metrics)
            else:
                tracker.log(dict(metrics), step=step)


def _is_stock_board(tracker: object) -> bool:
    kind = type(tracker)
    return (kind.__module__, kind.__name__) == ("accelerate.tracking", "TensorBoardTracker")


class Accelerate(Library):
    framework = ACCELERATE

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._trackers = Trackers(accelerator)

    def device(self) -> torch.device:
        return torch.device(self._accelerator.device)

    def place(self, job: JobInfo) -> JobInfo:
        return replace(super().place(job), log_dir=self._report_folder())

    def _report_folder(self) -> str | None:
        """Returns the report's folder.

        It is outside the project's folder, which scripts commonly upload whole.
        """
        accelerator = self._accelerator
        boards = [each for each in accelerator.trackers if each.name == "tensorboard"]
        folder = getattr(boards[0], "logging_dir", None) if boards else None
        if accelerator.project_dir is None:
            return None if folder is None else str(folder)
        project = str(accelerator.project_dir)
        if folder is None:
            return locations.beside(project)
        if not PurePath(folder).is_relative_to(project):
            return str(folder)
        return locations.beside(project, PurePath(folder).relative_to(project).as_posix())

    def loggers(self) -> list[Any]:
        return [self._trackers] if self._accelerator.log_with or self._accelerator.trackers else []

    def settings(self) -> dict[str, object]:
        accumulation = self._accelerator.gradient_accumulation_steps
        return {**facts.settings_of(self._accelerator), "accumulate_grad_batches": accumulation}

    def replicas(self) -> int | None:
        return None if facts.splits_a_batchs_work(self._accelerator) else int(self._accelerator.num_processes)

    def listen(self, hooks: Hooks) -> None:
        kind = type(self._accelerator)
        hooks.wrap(
            batch_copy_site(),
            lambda tracker, *_: tracker.begin_copy_in_fetch(),
            lambda tracker, *_: tracker.end_copy_in_fetch(),
        )
        mark_as_phase(hooks, Site(kind, "save_state"), CHECKPOINT)
        mark_as_phase(hooks, Site(kind, "save_model"), CHECKPOINT)
        hooks.wrap(Site(kind, "end_training"), self._before_trackers_finish)

    def _before_trackers_finish(self, tracker: Any, *call: object) -> None:
        tracker.chart_what_has_come()
        self._trackers.have_finished = True
