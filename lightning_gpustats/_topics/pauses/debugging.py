"""Which of torch's aids to debugging are on for most of the run."""

import os
from collections import Counter
from collections.abc import Iterator

import torch

from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import FIRST_STEPS, Probe
from lightning_gpustats._private_api import tensors
from lightning_gpustats._records.pauses import PausesOfRank

_ENOUGH_FROM_PROBES = 16
"""Probe steps give a short run some looks. A longer one has enough from the ticks."""
_LEAST_LOOKS = 3
_LEAST_SHARE = 0.6


class DebugCollector(Collector):
    name = "debugging modes"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looks = 0
        self._times_seen = Counter[str]()
        self._has_cprofile = False

    def probe(self, probe: Probe) -> bool | None:
        if not probe.steps_before:
            self._has_cprofile = self.context.job.loop.settings().get("profiler") == "AdvancedProfiler"
        if probe.steps_before >= FIRST_STEPS:  # A schedule of the user's may profile the first few.
            self.tick()
        return DONE if self._looks >= _ENOUGH_FROM_PROBES else None

    def tick(self) -> None:
        if self.context.tape.is_steady:
            self._looks += 1
            self._times_seen["anomaly"] += torch.is_anomaly_enabled()
            self._times_seen["profiler"] += tensors.is_profiler_on()

    def evidence(self) -> Iterator[PausesOfRank]:
        least = max(_LEAST_LOOKS, _LEAST_SHARE * self._looks)
        modes = [mode for mode, times in self._times_seen.copy().items() if times >= least]
        is_blocking = os.environ.get("CUDA_LAUNCH_BLOCKING", "").strip() == "1"
        if is_blocking and self.context.job.device.type == "cuda":
            modes.append("launch_blocking")
        if self._has_cprofile:
            modes.append("cprofile")
        yield PausesOfRank(debug_modes=tuple(modes))
