"""Why does my job not see, or not use, the GPU?"""

import os
import textwrap
from dataclasses import dataclass, replace

from lightning_gpustats._analysis import causes
from lightning_gpustats._base.units import WIDTH, memory, millis, plain
from lightning_gpustats._cli.torch_probe import TorchFacts, TorchProbe
from lightning_gpustats._gpu.connection import Connection, Reading
from lightning_gpustats._gpu.poller import GpuPoller
from lightning_gpustats._gpu.source import LOST, Card, Driver, Sample
from lightning_gpustats._records.keys import BY_KEY, METRICS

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
    problems: tuple[causes.Cause, ...] = ()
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
    """The first answer, which shows what each card lacks, and the time of a second, as in training."""
    metrics = [metric for metric in METRICS if metric.from_driver]
    poller = GpuPoller(Connection(lambda source: source.cards(), metrics, smi_path=smi_path, survey=True))
    try:
        if not poller.wait(first := poller.ask(), DRIVER_TIMEOUT_S) or first.result is None:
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


def _diagnose(checkup: Checkup, reading: Reading | Exception) -> tuple[list[causes.Cause], bool]:
    torch, driver = checkup.torch, checkup.driver
    if torch.rocm:
        rocm = causes.Cause("this is a ROCm torch", "Timings work; GPU readings need NVIDIA.")
        return [rocm], torch.device_count > 0
    found = []
    uuids = reading.machine_uuids if isinstance(reading, Reading) else ()
    unreachable = reading.unreachable if isinstance(reading, Reading) else ()
    if isinstance(reading, TimeoutError):
        fix = "Look for Xid errors in dmesg. If there are none, turn on persistence mode (nvidia-smi -pm 1)."
        found.append(causes.Cause("the driver is hung, or very slow", fix))
    elif driver is None:
        fix = "Install NVIDIA's driver, or reboot after an update of it. Start a container with --gpus."
        found.append(causes.Cause("no NVIDIA driver answers", fix))
    if torch.version and not torch.devices:
        mask = checkup.cuda_visible_devices
        newest_cuda = driver.cuda_version if driver else None
        found += causes.why_no_cuda(torch.version, torch.cuda, newest_cuda, mask, uuids)
    if torch.error and not torch.version:
        found.append(causes.Cause(f"torch does not load: {torch.error}", "Install torch again."))
    elif torch.error or not (found or unreachable or torch.devices):
        why = torch.error or "it sees no GPU"
        found.append(causes.Cause(f"torch cannot use CUDA: {why}", "Check the driver."))
    lost = [card for card in checkup.cards if LOST in card.faults]
    faults = (*(f"GPU {card.index} is lost" for card in lost), *unreachable)
    found += [causes.Cause(fault, "Look for Xid errors in dmesg, and reboot.") for fault in faults]
    usable = False
    for device in torch.devices:
        no_kernels = causes.why_no_kernels(device.name, device.capability, torch.architectures)
        found += [no_kernels] if no_kernels else []
        usable |= not no_kernels and _answers(device.uuid, checkup.cards, unreachable)
    return list(dict.fromkeys(found)), usable


def _answers(uuid: str, cards: tuple[CardCheck, ...], unreachable: tuple[str, ...]) -> bool:
    for card in cards:
        if card.uuid.endswith(uuid):
            return LOST not in card.faults
    # A device that is not listed is a MIG slice, or a card out of reach.
    return not unreachable or any(card.mig for card in cards)


def render(checkup: Checkup) -> str:
    torch, driver, mask = checkup.torch, checkup.driver, checkup.cuda_visible_devices
    rows = []
    if driver:
        instead = f" (NVML: {checkup.driver_error})" if checkup.driver_error else ""
        query = f"; one query takes {millis(checkup.query_ms)}" if checkup.query_ms is not None else ""
        rows.append(("Backend", f"{driver.backend} at {driver.location}{instead}{query}"))
        cuda = f", CUDA up to {driver.cuda_version}" if driver.cuda_version else ""
        rows.append(("Driver", f"{driver.version}{cuda}"))
    else:
        rows.append(("Backend", f"none. {checkup.driver_error}"))
    alike: dict[tuple[str, ...], list[str]] = {}
    for card in checkup.cards:
        notes = [memory(card.memory_mib)] if card.memory_mib else []
        notes += [card.uuid[:12], *(["MIG"] if card.mig else []), *card.faults]
        rows.append((f"GPU {card.index}", ", ".join([card.name, *notes])))
        alike.setdefault(card.lacks, []).append(str(card.index))
    rows += [("Lacks", f"GPU {', '.join(which)}: {', '.join(keys)}") for keys, which in alike.items() if keys]
    build = f"CUDA {torch.cuda}" if torch.cuda else f"ROCm {torch.rocm}" if torch.rocm else "CPU only"
    rows.append(("torch", f"{torch.version}, {build}" if torch.version else "no answer"))
    places = {card.uuid.removeprefix("GPU-"): f"GPU {card.index}" for card in checkup.cards}
    seen = ", ".join(f"cuda:{d.index} = {places.get(d.uuid, d.mask_entry or d.uuid)}" for d in torch.devices)
    setting = " is unset" if mask is None else f"={mask!r}"
    rows.append(("Mask", f"CUDA_VISIBLE_DEVICES{setting}: {seen or 'no device'}"))
    for problem in checkup.problems:
        rows += [("Problem", problem.problem), ("  Fix", problem.fix)]
    rows.append(("Verdict", f"training {'can' if checkup.can_train_on_gpu else 'cannot'} use a GPU here"))
    wrapper = textwrap.TextWrapper(WIDTH, subsequent_indent=" " * 9, break_on_hyphens=False)
    return "\n".join(wrapper.fill(f"{title:<9}{plain(text)}") for title, text in rows)
