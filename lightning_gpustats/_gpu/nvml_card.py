"""One pass over one card through NVML, with each distinct call made once."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import pynvml

from lightning_gpustats._base import clock
from lightning_gpustats._gpu.counters import MIN_SPAN_S
from lightning_gpustats._gpu.source import LOST, Card, Sample
from lightning_gpustats._records.keys import MIB, Call, Field, Gpm, Metric

# For each call, pynvml's function and its further arguments: the current form first, then older ones.
_FORMS: dict[str, list[tuple[Any, ...]]] = {
    "utilization": [("nvmlDeviceGetUtilizationRates",)],
    # Version 2 leaves out what the driver reserves for itself, as nvidia-smi does.
    "memory": [("nvmlDeviceGetMemoryInfo", pynvml.nvmlMemory_v2), ("nvmlDeviceGetMemoryInfo",)],
    "fan": [("nvmlDeviceGetFanSpeed",)],
    "temperature": [("nvmlDeviceGetTemperatureV", 0), ("nvmlDeviceGetTemperature", 0)],
    "power": [("nvmlDeviceGetPowerUsage",)],
    "sm_clock": [("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM)],
    "mem_clock": [("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_MEM)],
    "max_sm_clock": [("nvmlDeviceGetMaxClockInfo", pynvml.NVML_CLOCK_SM)],
    "clock_reasons": [
        ("nvmlDeviceGetCurrentClocksEventReasons",),
        ("nvmlDeviceGetCurrentClocksThrottleReasons",),
    ],
}
_SLICE_CALLS = ("utilization", "memory")  # All other sensors belong to the board.
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # By valueType.
_DEPRECATED = 26  # The oldest bindings have no name for it.
_NOT_THERE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    _DEPRECATED,
)


def cause_of(code: int) -> str:
    if code in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
        return LOST
    if code == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return "Driver/library version mismatch"
    return str(pynvml.NVMLError(code))


class _Plan:
    """Metric keys, sorted by how they are read."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.gpm = {metric.key: metric.nvml for metric in metrics if isinstance(metric.nvml, Gpm)}
        self.fields = {metric.key: metric.nvml for metric in metrics if isinstance(metric.nvml, Field)}
        self.calls: dict[str, dict[str, Call]] = {}
        for metric in metrics:
            if isinstance(metric.nvml, Call):
                self.calls.setdefault(metric.nvml.name, {})[metric.key] = metric.nvml


class CardReader:
    """Learns from the first answers what the card lacks, and stops asking for that."""

    def __init__(self, card: Card, metrics: Sequence[Metric], *, processes: bool) -> None:
        self._card = card
        self._plan(metrics)
        self._wants_processes = processes
        self._has_worked: set[str] = set()
        self._forms = {name: [f for f in forms if hasattr(pynvml, f[0])] for name, forms in _FORMS.items()}
        self._own: Any = None
        self._board: Any = None
        self._gpm_buffers: list[Any] = []
        self._gpm_sampled_at: float | None = None

    def _plan(self, metrics: Sequence[Metric]) -> None:
        self._wanted = metrics
        self._full, self._brief = _Plan(metrics), _Plan([m for m in metrics if m.in_brief_pass])

    def read(self, *, brief: bool) -> Sample:
        sample = Sample()
        try:
            if self._own is None:
                self._board = pynvml.nvmlDeviceGetHandleByUUID(self._card.board)
                whole = self._card.uuid == self._card.board
                self._own = self._board if whole else pynvml.nvmlDeviceGetHandleByUUID(self._card.uuid)
        except pynvml.NVMLError as error:
            return Sample(faults={metric.key: cause_of(error.value) for metric in self._wanted})
        plan = self._brief if brief else self._full
        for name, members in plan.calls.items():
            self._read_call(name, members, sample)
        if self._wants_processes and not brief:
            self._read_processes(sample)
        if plan.gpm:
            self._attempt(self._read_gpm, plan.gpm, sample)
        if plan.fields:  # Last: the pass's end dates the counters.
            self._attempt(self._read_fields, plan.fields, sample)
        self._has_worked.update(sample.values)
        if sample.lacking:
            self._plan([metric for metric in self._wanted if metric.key not in sample.lacking])
        if sample.faults and not sample.values:
            self._own = None  # A card that comes back may have a new handle.
        return sample

    def _attempt(self, read: Callable[[Any, Sample], None], by_key: dict[str, Any], sample: Sample) -> None:
        try:
            read(by_key, sample)
        except pynvml.NVMLError as error:
            self._refused(by_key, error.value, sample)

    def _refused(self, keys: Iterable[str], code: int, sample: Sample) -> None:
        for key in keys:
            if code in _NOT_THERE and key not in self._has_worked:
                sample.lacking.add(key)
            else:
                sample.faults[key] = cause_of(code)

    def _read_call(self, name: str, members: dict[str, Call], sample: Sample) -> None:
        forms = self._forms[name]
        function, *arguments = forms[0]
        try:
            answer = getattr(pynvml, function)(self._own if name in _SLICE_CALLS else self._board, *arguments)
        except pynvml.NVMLError as error:
            if len(forms) > 1 and error.value in _NOT_THERE and self._has_worked.isdisjoint(members):
                del forms[0]
                self._read_call(name, members, sample)
            else:
                self._refused(members, error.value, sample)
            return
        for key, call in members.items():
            sample.values[key] = (getattr(answer, call.member) if call.member else answer) * call.scale

    def _read_fields(self, fields: dict[str, Field], sample: Sample) -> None:
        entries = pynvml.nvmlDeviceGetFieldValues(self._board, [field.id for field in fields.values()])
        for (key, field), entry in zip(fields.items(), entries, strict=True):
            if code := entry.nvmlReturn:
                self._refused([key], code, sample)
            else:
                sample.values[key] = getattr(entry.value, _UNION_MEMBERS[entry.valueType]) * field.scale

    def _read_processes(self, sample: Sample) -> None:
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses_v3(self._own)
        except pynvml.NVMLError as error:
            self._wants_processes = error.value not in _NOT_THERE
        else:
            sample.processes.update((p.pid, p.usedGpuMemory / MIB) for p in processes if p.usedGpuMemory)

    def _read_gpm(self, wanted: dict[str, Gpm], sample: Sample) -> None:
        """GPM compares two samples, so the first pass only takes one."""
        if len(self._gpm_buffers) < 2:
            if not pynvml.nvmlGpmQueryDeviceSupport(self._board).isSupportedDevice:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            while len(self._gpm_buffers) < 2:
                self._gpm_buffers.append(pynvml.nvmlGpmSampleAlloc())
        earlier_at = self._gpm_sampled_at
        if earlier_at is not None and clock.now() - earlier_at < MIN_SPAN_S:
            return
        self._gpm_sampled_at = None  # So that no figure spans a failure.
        self._gpm_buffers.reverse()
        earlier, later = self._gpm_buffers
        if self._own is self._board:
            pynvml.nvmlGpmSampleGet(self._board, later)
        else:
            pynvml.nvmlGpmMigSampleGet(self._board, pynvml.nvmlDeviceGetGpuInstanceId(self._own), later)
        self._gpm_sampled_at = clock.now()
        if earlier_at is None:
            return
        query = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, len(wanted), earlier, later)
        for entry, gpm in zip(query.metrics, wanted.values(), strict=False):
            entry.metricId = gpm.id
        pynvml.nvmlGpmMetricsGet(query)
        for key, entry in zip(wanted, query.metrics, strict=False):
            if entry.nvmlReturn:
                self._refused([key], entry.nvmlReturn, sample)
            elif math.isfinite(entry.value):
                sample.values[key] = entry.value

    def close(self) -> None:
        while self._gpm_buffers:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlGpmSampleFree(self._gpm_buffers.pop())
