"""One pass over one card through NVML, with each distinct call made once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pynvml

from lightning_gpustats._records.metrics import Metric
from lightning_gpustats._topics.gpu.driver.source import LOST, Card, PastUtilization, Sample
from lightning_gpustats._util import clock
from lightning_gpustats._util.counters import MIN_SPAN_S
from lightning_gpustats._util.units import MIB

# fmt: off
# Forms of a call, as pynvml's function and its further arguments, newest first. Then what the answer gives:
# for each key, the member to take ("" for the answer itself) and its scale.
_CALLS: list[tuple[list[tuple[Any, ...]], dict[str, tuple[str, float]]]] = [
    ([("nvmlDeviceGetUtilizationRates",)], {"util_pct": ("gpu", 1), "mem_busy_pct": ("memory", 1)}),
    # Version 2 leaves out what the driver reserves for itself, as nvidia-smi does.
    ([("nvmlDeviceGetMemoryInfo", pynvml.nvmlMemory_v2), ("nvmlDeviceGetMemoryInfo",)],
     {f"mem_{part}_mib": (part, 1 / MIB) for part in ("used", "free", "total")}),
    ([("nvmlDeviceGetFanSpeed",)], {"fan_pct": ("", 1)}),
    ([("nvmlDeviceGetTemperatureV", 0), ("nvmlDeviceGetTemperature", 0)], {"temp_c": ("", 1)}),
    ([("nvmlDeviceGetPowerUsage",)], {"power_w": ("", 1e-3)}),
    ([("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM)], {"sm_clock_mhz": ("", 1)}),
    ([("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_MEM)], {"mem_clock_mhz": ("", 1)}),
    ([("nvmlDeviceGetMaxClockInfo", pynvml.NVML_CLOCK_SM)], {"max_sm_clock_mhz": ("", 1)}),
    ([("nvmlDeviceGetCurrentClocksEventReasons",), ("nvmlDeviceGetCurrentClocksThrottleReasons",)],
     {"clock_reasons": ("", 1)}),
]
# Id and scale for nvmlDeviceGetFieldValues. Only ids that kept their meaning across drivers belong here.
_FIELDS = {
    "mem_temp_c": (82, 1), "energy_j": (83, 1e-3), "ecc_corrected": (3, 1), "ecc_uncorrected": (4, 1),
    "power_throttled_pct": (74, 1e-7), "thermal_throttled_pct": (75, 1e-7),  # From nanoseconds.
    "power_limit_w": (190, 1e-3), "default_power_limit_w": (189, 1e-3),
}
_GPM_IDS = {
    "sm_active_pct": 2, "tensor_active_pct": 5, "dram_active_pct": 10,
    "pcie_tx_mibps": 20, "pcie_rx_mibps": 21, "nvlink_tx_mibps": 61, "nvlink_rx_mibps": 60,
}
# fmt: on
_SLICE_CALLS = ("nvmlDeviceGetUtilizationRates", "nvmlDeviceGetMemoryInfo")  # The rest are the board's.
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


def uuid_of(handle: Any) -> str:
    uuid: str = pynvml.nvmlDeviceGetUUID(handle)
    return uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"  # Jetson's come bare.


def handle_of(uuid: str) -> Any:
    """Returns NVML's handle for a UUID.

    Lookup by UUID fails for every GPU once any is lost, so then each board and slice is asked.
    """
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                board = pynvml.nvmlDeviceGetHandleByIndex(index)
                for handle in (board, *slice_handles(board)):
                    if uuid_of(handle)[4:] == uuid[4:]:
                        return handle
        raise


def slice_handles(board: Any) -> Iterator[Any]:
    with suppress(pynvml.NVMLError):
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(board)):
            with suppress(pynvml.NVMLError):  # An empty slot.
                yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(board, slot)


def _known_to_pynvml(forms: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    return [form for form in forms if hasattr(pynvml, form[0])]


class CardReader:
    """Learns from the first answers what the card lacks, and stops asking for that."""

    def __init__(self, card: Card, metrics: Sequence[Metric], *, processes: bool) -> None:
        self._card = card
        self._wanted = {metric.key for metric in metrics}
        self._in_brief_pass = {metric.key for metric in metrics if metric.in_brief_pass}
        self._wants_processes = processes
        self._has_worked: set[str] = set()
        self._calls = [(_known_to_pynvml(forms), gives) for forms, gives in _CALLS]
        self._own: Any = None
        """The handle of the card itself, which for a MIG slice is not its board's."""
        self._board: Any = None
        self._has_buffer = True
        self._buffer_read_to: int | None = None
        """The driver's time of the newest utilization that was taken from its buffer, in microseconds."""
        self._gpm_buffers: list[Any] = []
        self._gpm_sampled_at: float | None = None

    def read(self, *, brief: bool) -> Sample:
        sample = Sample()
        try:
            if self._own is None:
                self._board = handle_of(self._card.board)
                self._own = self._board if self._card.uuid == self._card.board else handle_of(self._card.uuid)
        except pynvml.NVMLError as error:
            return Sample(faults=dict.fromkeys(sorted(self._wanted), cause_of(error.value)))
        wanted = self._wanted & self._in_brief_pass if brief else self._wanted
        for forms, gives in self._calls:
            if not wanted.isdisjoint(gives):
                self._read_call(forms, {key: how for key, how in gives.items() if key in wanted}, sample)
        if self._wants_processes and not brief:
            self._read_processes(sample)
        if self._has_buffer and "util_pct" in sample.values and not brief:
            self._read_buffer(sample)
        # Fields come last: the pass's end dates the counters.
        for read, table in ((self._read_gpm, _GPM_IDS), (self._read_fields, _FIELDS)):
            if keys := [key for key in table if key in wanted]:
                try:
                    read(keys, sample)
                except pynvml.NVMLError as error:
                    self._refused(keys, error.value, sample)
        self._has_worked.update(sample.values)
        self._wanted -= sample.lacking
        if sample.faults and not sample.values:
            self._own = None  # A card that comes back may have a new handle.
        return sample

    def _refused(self, keys: Iterable[str], code: int, sample: Sample) -> None:
        for key in keys:
            if code in _NOT_THERE and key not in self._has_worked:
                sample.lacking.add(key)
            else:
                sample.faults[key] = cause_of(code)

    def _read_call(self, forms: list[Any], gives: dict[str, tuple[str, float]], sample: Sample) -> None:
        """Reads one value through the first form of its call that works.

        Any error leads to the next form: under WSL the newer memory call gives Unknown Error.
        """
        codes = []
        for form in forms:
            function, *arguments = form
            handle = self._own if function in _SLICE_CALLS else self._board
            try:
                answer = getattr(pynvml, function)(handle, *arguments)
            except pynvml.NVMLError as error:
                codes.append(error.value)
                continue
            forms[:] = [form]  # Forms differ in what they count, so a chart keeps to one.
            for key, (member, scale) in gives.items():
                sample.values[key] = float(getattr(answer, member) if member else answer) * scale
            return
        real_faults = [code for code in codes if code not in _NOT_THERE]
        self._refused(gives, (real_faults or codes)[0], sample)

    def _read_fields(self, keys: list[str], sample: Sample) -> None:
        entries = pynvml.nvmlDeviceGetFieldValues(self._board, [_FIELDS[key][0] for key in keys])
        for key, entry in zip(keys, entries, strict=True):
            if code := entry.nvmlReturn:
                self._refused([key], code, sample)
            else:
                value = getattr(entry.value, _UNION_MEMBERS[entry.valueType])
                sample.values[key] = float(value) * _FIELDS[key][1]

    def _read_buffer(self, sample: Sample) -> None:
        """Reads the utilization from the driver's buffer.

        The driver keeps its last seconds of utilization. Without them, the plain reading stands.
        """
        read_to = self._buffer_read_to
        try:
            kind, entries = pynvml.nvmlDeviceGetSamples(
                self._own, pynvml.NVML_GPU_UTILIZATION_SAMPLES, read_to or 0
            )
        except pynvml.NVMLError as error:  # NotFound only says that there is nothing new.
            self._has_buffer = error.value not in _NOT_THERE
            return
        new = [entry for entry in entries if entry.timeStamp > (read_to or 0)]
        if not new:
            return
        newest = self._buffer_read_to = max(entry.timeStamp for entry in new)
        if read_to is None:  # These may be from before the run.
            return
        for entry in new:
            pct = float(getattr(entry.sampleValue, _UNION_MEMBERS[kind]))
            sample.past_utilization.append(PastUtilization((newest - entry.timeStamp) / 1e6, pct))

    def _read_processes(self, sample: Sample) -> None:
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses_v3(self._own)
        except pynvml.NVMLError as error:
            self._wants_processes = error.value not in _NOT_THERE
        else:
            for process in processes:
                if process.usedGpuMemory:
                    sample.processes[process.pid] = process.usedGpuMemory / MIB

    def _read_gpm(self, keys: list[str], sample: Sample) -> None:
        """Reads the GPM metrics. GPM compares two samples, so the first pass only takes one."""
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
        query = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, len(keys), earlier, later)
        for entry, key in zip(query.metrics, keys, strict=False):
            entry.metricId = _GPM_IDS[key]
        pynvml.nvmlGpmMetricsGet(query)
        for key, entry in zip(keys, query.metrics, strict=False):
            if entry.nvmlReturn:
                self._refused([key], entry.nvmlReturn, sample)
            elif math.isfinite(entry.value):
                sample.values[key] = entry.value

    def close(self) -> None:
        while self._gpm_buffers:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlGpmSampleFree(self._gpm_buffers.pop())
