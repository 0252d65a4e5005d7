"""The NVML source: loading the library and finding cards in it."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import pynvml

from lightning_gpustats._records.metrics import Metric
from lightning_gpustats._topics.gpu.driver.nvidia.locate import nvml_candidates
from lightning_gpustats._topics.gpu.driver.nvidia.nvml_card import (
    CardReader,
    cause_of,
    handle_of,
    slice_handles,
    uuid_of,
)
from lightning_gpustats._topics.gpu.driver.source import Card, Driver, DriverError, Sample

T = TypeVar("T")


class NvmlSource:
    def __init__(self, metrics: Sequence[Metric], *, processes: bool, hint: str | None) -> None:
        self.unreachable: tuple[str, ...] = ()
        self._metrics = metrics
        self._processes = processes
        self._hint = hint
        self._readers: dict[str, CardReader] = {}
        self._holds_reference = False

    def open(self) -> Driver:
        with _as_driver_error():
            try:
                pynvml.nvmlInit()
            except pynvml.NVMLError_LibraryNotFound:
                self._load_from_elsewhere()
                pynvml.nvmlInit()
        self._holds_reference = True
        cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
        return Driver(
            backend="nvml",
            location=str(getattr(pynvml.nvmlLib, "_name", "its usual place")),  # ctypes documents `_name`.
            version=_optional(pynvml.nvmlSystemGetDriverVersion),
            cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        )

    def _load_from_elsewhere(self) -> None:
        """Loads NVML from our own list of places. pynvml knows only two folders on Windows.

        It skips its own search once nvmlLib is set.
        """
        for path in filter(os.path.isfile, nvml_candidates(self._hint)):
            with suppress(OSError):
                pynvml.nvmlLib = ctypes.CDLL(str(path))
                return

    def cards(self) -> list[Card]:
        with _as_driver_error():
            count = pynvml.nvmlDeviceGetCount()
        cards = []
        self.unreachable = ()
        for index in range(count):
            try:
                cards.append(_identify(pynvml.nvmlDeviceGetHandleByIndex(index)))
            except pynvml.NVMLError as error:
                # A job's cgroup denies it the other jobs' cards, and that is no fault.
                if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                    self.unreachable += (f"GPU {index} does not answer ({cause_of(error.value)})",)
        return cards

    def find(self, uuid: str) -> Card | None:
        with _as_driver_error(), suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_InvalidArgument):
            return _identify(handle_of(uuid))
        return None

    def slices(self, board: Card) -> list[Card]:
        return _optional(lambda: list(map(_identify, slice_handles(handle_of(board.uuid))))) or []

    def read(self, cards: Sequence[Card], *, brief: bool = False) -> dict[str, Sample]:
        if not self._holds_reference:
            with suppress(DriverError):  # Each card's faults then tell of it.
                self.open()
        samples = {}
        for card in cards:
            if card.uuid not in self._readers:
                self._readers[card.uuid] = CardReader(card, self._metrics, processes=self._processes)
            sample = self._readers[card.uuid].read(brief=brief)
            samples[card.uuid] = sample
            # One nvmlShutdown too many elsewhere in the process takes our reference with it.
            if sample.faults and cause_of(pynvml.NVML_ERROR_UNINITIALIZED) in sample.faults.values():
                self._holds_reference = False
        return samples

    def abort(self) -> None:
        """Does nothing, since nothing ends an NVML call. The poller's thread is left to it."""

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()
        self._readers.clear()
        # References are counted in C, so a shutdown that we do not own would close the user's.
        if self._holds_reference:
            self._holds_reference = False
            _optional(pynvml.nvmlShutdown)


def _optional(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


@contextmanager
def _as_driver_error() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise DriverError(cause_of(error.value)) from None


def _identify(handle: Any) -> Card:
    uuid = uuid_of(handle)
    is_slice = uuid.startswith("MIG-")
    board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_slice else handle
    try:
        name = pynvml.nvmlDeviceGetName(handle)
    except UnicodeDecodeError as error:
        name = error.object.decode(errors="replace")
    except pynvml.NVMLError:
        name = "unnamed"
    return Card(
        uuid=uuid,
        name=name,
        index=pynvml.nvmlDeviceGetIndex(board),
        board=uuid_of(board),
        partitioned=is_slice or bool(_optional(lambda: pynvml.nvmlDeviceGetMigMode(board)[0])),
    )
