"""Findings about a card that is broken, throttled, shared, unsupported or not used at all."""

from collections import defaultdict

from lightning_gpustats._account.claims import Claim, Message
from lightning_gpustats._records.framework import Cause
from lightning_gpustats._records.gpu import Gpu
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._topics import accounting
from lightning_gpustats._topics.gpu import unusable
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import count, memory

MIN_READINGS = 2
"""Of a card's clock. That is what 100 steps give at the default interval."""
THROTTLED_SHARE = 0.25
"""Of the readings."""
FALLEN = 0.85
"""Clocks really fell where they are below this share of the card's highest."""
FALLEN_AT_STOCK_CAP = 0.6
"""A healthy card under heavy load sits at its stock power cap, with clocks well below its highest."""
SLOT_POWERED_W = 75
"""Cards such as the T4 and the L4 are built to run far below their highest clock."""
FOREIGN_MIB = 512


def gpu_unsupported(run: Summary, context: RuleContext) -> Claim | None:
    architectures = str(run.settings.get("torch_architectures") or "").split()
    for rank in run.ranks:
        if cause := unusable.why_no_kernels(rank.gpu_name or "The GPU", rank.capability or "", architectures):
            return Claim(Message(f"{cause.problem}.", cause.fix), rank=rank.rank)
    return None


def gpu_lost(run: Summary, context: RuleContext) -> Claim | None:
    lost = [gpu for gpu in run.gpus if gpu.lost]
    if not lost:
        return None
    first, *others = lost
    more = f", and {len(others)} more" if others else ""
    message = Message(
        f"The driver lost {first.label} ({first.uuid}){more}.",
        "Look for Xid errors in dmesg. The card needs a reset, or the machine a reboot.",
    )
    return Claim(message, rank=_rank_on(run, first))


def ecc_errors(run: Summary, context: RuleContext) -> Claim | None:
    gpu = max(run.gpus, key=lambda gpu: gpu.ecc_uncorrected or 0, default=None)
    if gpu is None or not gpu.ecc_uncorrected:
        return None
    message = Message(
        f"{gpu.label} ({gpu.uuid}) had {gpu.ecc_uncorrected:g} uncorrected ECC errors during this run.",
        "Resume from an earlier checkpoint on another card, and report this one. Results may be corrupt.",
    )
    return Claim(message, rank=_rank_on(run, gpu))


def _rank_on(run: Summary, gpu: Gpu) -> int | None:
    return next((rank.rank for rank in run.ranks if rank.gpu == gpu.uuid), None)


def gpu_not_used(run: Summary, context: RuleContext) -> Claim | None:
    job = next((job for job in run.jobs if job.gpus_requested is not None), None)
    if run.settings.get("accelerator") != "cpu" or not (run.machine_gpus or (job and job.gpus_requested)):
        return None
    although = []
    if run.machine_gpus:
        although.append(f"this machine has {count(len(run.machine_gpus), 'GPU')}")
    if job:
        although.append(f"{job.kind} job {job.id} asked for {job.gpus_requested:g} GPUs")
    causes = unusable.why_no_cuda(
        str(run.settings.get("torch")),
        _as_text(run, "torch_cuda"),
        _as_text(run, "driver_cuda"),
        _as_text(run, "cuda_visible_devices"),
        run.machine_gpus,
    )
    if not causes and run.machine_gpus:
        causes = [context.framework.chose_the_cpu]
    elif not causes:
        causes = [Cause("no NVIDIA driver answers here", "Run `lightning-gpustats doctor` inside the job.")]
    problems = "; ".join(cause.problem for cause in causes)
    evidence = f"Training is on the CPU, and {' and '.join(although)}: {problems}."
    return Claim(Message(evidence, " ".join(cause.fix for cause in causes)))


def _as_text(run: Summary, setting: str) -> str | None:
    value = run.settings.get(setting)
    return None if value is None else str(value)


def thermal_throttling(run: Summary, context: RuleContext) -> Claim | None:
    found = _most_throttled(run, "thermal")
    if found is None:
        return None
    gpu, rank = found
    heat = f", at up to {gpu.temp_peak_c:.0f} C" if gpu.temp_peak_c else ""
    message = Message(
        f"Heat held {_about_clocks(gpu, 'thermal')}{heat}.",
        f"Check the fans and airflow of {rank.host}, or move the job to another card.",
    )
    return Claim(message, rank=rank.rank)


def power_throttling(run: Summary, context: RuleContext) -> Claim | None:
    found = _most_throttled(run, "power")
    if found is None:
        return None
    gpu, rank = found
    advice = f"Check the power limit (nvidia-smi -q -d POWER), supply and cables of {rank.host}."
    if _is_cap_lowered(gpu):
        default = f"{gpu.default_power_limit_w:.0f}"
        advice = (
            f"Restore the card's default limit: nvidia-smi -pl {default} (now {gpu.power_limit_w:.0f} W)."
        )
    return Claim(Message(f"Lack of power held {_about_clocks(gpu, 'power')}.", advice), rank=rank.rank)


def _most_throttled(run: Summary, cause: str) -> tuple[Gpu, Rank] | None:
    """Returns the card whose clocks fell furthest for this cause."""
    fallen = []
    for gpu, rank in accounting.cards_in_use(run):
        spell = gpu.throttling.get(cause)
        if not (spell and gpu.max_sm_clock_mhz):
            continue
        if spell.readings < max(MIN_READINGS, THROTTLED_SHARE * gpu.clock_readings):
            continue
        is_at_stock_cap = cause == "power" and not _is_cap_lowered(gpu)
        if is_at_stock_cap and gpu.power_limit_w and gpu.power_limit_w <= SLOT_POWERED_W:
            continue
        share = spell.sm_clock_mhz / gpu.max_sm_clock_mhz
        if share < (FALLEN_AT_STOCK_CAP if is_at_stock_cap else FALLEN):
            fallen.append((share, (gpu, rank)))
    return min(fallen, key=lambda entry: entry[0])[1] if fallen else None


def _is_cap_lowered(gpu: Gpu) -> bool:
    return bool(gpu.power_limit_w and gpu.power_limit_w < (gpu.default_power_limit_w or 0))


def _about_clocks(gpu: Gpu, cause: str) -> str:
    spell = gpu.throttling[cause]
    return (
        f"{gpu.label}'s clock at {spell.sm_clock_mhz:.0f} of {gpu.max_sm_clock_mhz:.0f} MHz "
        f"in {spell.readings} of {gpu.clock_readings} readings"
    )


def gpu_shared(run: Summary, context: RuleContext) -> Claim | None:
    by_host = defaultdict(list)
    for rank in run.ranks:
        by_host[rank.host].append(rank)
    for gpu, rank in accounting.cards_in_use(run):
        foreign_mib = _foreign_mib(gpu, rank, by_host[rank.host])
        if sum(foreign_mib) < FOREIGN_MIB:
            continue
        others = "1 other process" if len(foreign_mib) == 1 else f"{len(foreign_mib)} other processes"
        message = Message(
            f"{others} held at least {memory(sum(foreign_mib))} of {gpu.label}. "
            "The card's readings include that use.",
            f"See nvidia-smi on {rank.host}, and give this run a card of its own.",
        )
        return Claim(message, rank=rank.rank)
    return None


def _foreign_mib(gpu: Gpu, rank: Rank, on_its_host: list[Rank]) -> list[float]:
    """Returns what each process that is not the job's held.

    Every rank of a host may have a context on any card.
    """
    if rank.pids and str(rank.pids[0]) in gpu.process_mib:
        ours = {str(pid) for neighbour in on_its_host for pid in neighbour.pids}
        return [mib for pid, mib in gpu.process_mib.items() if pid not in ours]
    # In a container our PIDs may not match. Assume that the largest are ours, so the rest are surely not.
    return sorted(gpu.process_mib.values(), reverse=True)[len(on_its_host) :]
