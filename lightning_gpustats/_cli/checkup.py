"""Asks the driver and torch what they see, and works out what keeps training off the GPU."""

import os
from dataclasses import dataclass, replace

from lightning_gpustats._cli.torch_probe import TorchFacts, TorchProbe
from lightning_gpustats._records.framework import Cause
from lightning_gpustats._records.metrics import BY_KEY, METRICS
from lightning_gpustats._topics.gpu import unusable
from lightning_gpustats._topics.gpu.driver.connection import Connection, Reading
from lightning_gpustats._topics.gpu.driver.poller import GpuPoller
from lightning_gpustats._topics.gpu.driver.source import LOST, Card, Driver, Sample

DRIVER_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class CardCheck:
    index: int
    name: str
    uuid: str
    mig: bool
    memory_mib: float | None
    lacks: tuple[str, ...]
    faults: tuple[str, ...]


@dataclass(frozen=True)
class Checkup:
    torch: TorchFacts
    cuda_visible_devices: str | None
    driver: Driver | None = None
    driver_error: str | None = None
    query_ms: float | None = None
    cards: tuple[CardCheck, ...] = ()
    problems: tuple[Cause, ...] = ()
    can_train_on_gpu: bool = False


def examine(smi_path: str | None) -> Checkup:
    probe = TorchProbe()
    reading, query_ms = _ask_driver(smi_path)
    checkup = Checkup(probe.result(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    if isinstance(reading, Reading):
        cards = tuple(_check(card, reading.samples[card.uuid]) for card in reading.cards)
        checkup = replace(checkup, driver=reading.driver, driver_error=reading.nvml_failure, cards=cards)
    else:
        checkup = replace(checkup, driver_error=str(reading))
    problems, can_train = _diagnose(checkup, reading)
    return replace(checkup, query_ms=query_ms, problems=tuple(problems), can_train_on_gpu=can_train)


def _ask_driver(smi_path: str | None) -> tuple[Reading | Exception, float | None]:
    """Returns the first answer, which shows what each card lacks, and how long a second one takes."""
    metrics = [metric for metric in METRICS if metric.from_driver]
    poller = GpuPoller(Connection(lambda source: source.cards(), metrics, smi_path=smi_path, survey=True))
    try:
        first = poller.ask()
        if not poller.wait(first, DRIVER_TIMEOUT_S) or first.result is None:
            return TimeoutError(f"no answer in {DRIVER_TIMEOUT_S:g} s"), None
        if isinstance(first.result, Reading) and poller.wait(second := poller.ask(), DRIVER_TIMEOUT_S):
            return first.result, 1000 * second.latency_s
        return first.result, None
    finally:
        poller.stop(0.5)


def _check(card: Card, sample: Sample) -> CardCheck:
    return CardCheck(
        index=card.index,
        name=card.name,
        uuid=card.uuid,
        mig=card.partitioned,
        memory_mib=sample.values.get("mem_total_mib"),
        lacks=tuple(key for key, metric in BY_KEY.items() if key in sample.lacking and metric.group),
        faults=tuple(dict.fromkeys(sample.faults.values())),
    )


def _diagnose(checkup: Checkup, reading: Reading | Exception) -> tuple[list[Cause], bool]:
    """Returns the problems, and whether some GPU can be used in spite of them."""
    torch = checkup.torch
    if torch.rocm:
        return [
            Cause("this is a ROCm torch", "Timings work; GPU readings need NVIDIA.")
        ], torch.device_count > 0
    unreachable = reading.unreachable if isinstance(reading, Reading) else ()
    found = [*_problems_of_driver(reading), *_problems_of_build(checkup, reading)]
    if torch.error and not torch.version:
        found.append(Cause(f"torch does not load: {torch.error}", "Install torch again."))
    elif torch.error or not (found or unreachable or torch.devices):
        found.append(Cause(f"torch cannot use CUDA: {torch.error or 'it sees no GPU'}", "Check the driver."))
    lost = [f"GPU {card.index} is lost" for card in checkup.cards if LOST in card.faults]
    found += [Cause(fault, "Look for Xid errors in dmesg, and reboot.") for fault in (*lost, *unreachable)]

    is_usable = False
    for device in torch.devices:
        if no_kernels := unusable.why_no_kernels(device.name, device.capability, torch.architectures):
            found.append(no_kernels)
        elif _answers(device.uuid, checkup.cards, unreachable):
            is_usable = True
    return list(dict.fromkeys(found)), is_usable


def _problems_of_driver(reading: Reading | Exception) -> list[Cause]:
    if isinstance(reading, TimeoutError):
        fix = "Look for Xid errors in dmesg. If there are none, turn on persistence mode (nvidia-smi -pm 1)."
        return [Cause("the driver is hung, or very slow", fix)]
    if isinstance(reading, Exception):
        fix = "Install NVIDIA's driver, or reboot after an update of it. Start a container with --gpus."
        return [Cause("no NVIDIA driver answers", fix)]
    return []


def _problems_of_build(checkup: Checkup, reading: Reading | Exception) -> list[Cause]:
    """Returns why a torch that loads sees no GPU."""
    torch = checkup.torch
    if not torch.version or torch.devices:
        return []
    newest_cuda = checkup.driver.cuda_version if checkup.driver else None
    uuids = reading.machine_uuids if isinstance(reading, Reading) else ()
    return unusable.why_no_cuda(torch.version, torch.cuda, newest_cuda, checkup.cuda_visible_devices, uuids)


def _answers(uuid: str, cards: tuple[CardCheck, ...], unreachable: tuple[str, ...]) -> bool:
    for card in cards:
        if card.uuid.endswith(uuid):
            return LOST not in card.faults
    # A device that is not listed is a MIG slice, or a card out of reach.
    return not unreachable or any(card.mig for card in cards)
