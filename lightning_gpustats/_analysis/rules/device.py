"""Rules about the GPUs."""

from collections.abc import Iterator

from lightning_gpustats._analysis import causes
from lightning_gpustats._analysis.rules import pace
from lightning_gpustats._base.units import count, memory
from lightning_gpustats._records.summary import Finding, Gpu, Rank, Summary

MIN_READINGS = 2  # What 100 steps give at the default interval.

UNDERUSED_PCT, COMPUTE_SHARE = 40.0, 0.7
# Each reading is taken at a step's end, so of a longer step it always sees the same part.
LONGEST_SAMPLED_STEP_MS = 500.0

THROTTLED_SHARE = 0.25
# Clocks really fell when they are below this share of the card's highest. A healthy card under heavy
# load sits at its stock power cap with clocks well below that highest, so there the bar is lower.
FALLEN, FALLEN_AT_STOCK_CAP = 0.85, 0.6
SLOT_POWERED_W = 75  # Cards such as the T4 and the L4 are built to run far below their highest clock.

FOREIGN_MIB = 512


def _in_use(run: Summary) -> Iterator[tuple[Gpu, Rank]]:
    """The cards that the job trains on, each with its lowest rank. `devices=` may have added others."""
    ranks = {rank.gpu: rank for rank in reversed(run.ranks)}
    return ((gpu, ranks[gpu.uuid]) for gpu in run.gpus if gpu.uuid in ranks)


def _text(run: Summary, setting: str) -> str | None:
    value = run.settings.get(setting)
    return None if value is None else str(value)


def gpu_not_used(run: Summary) -> Finding | None:
    job = next((job for job in run.jobs if job.gpus_requested is not None), None)
    if run.settings.get("accelerator") != "cpu" or not (run.machine_gpus or (job and job.gpus_requested)):
        return None
    though = [f"this machine has {count(len(run.machine_gpus), 'GPU')}"] if run.machine_gpus else []
    if job:
        though.append(f"{job.kind} job {job.id} asked for {job.gpus_requested:g} GPUs")
    found = causes.why_no_cuda(
        str(run.settings.get("torch")),
        _text(run, "torch_cuda"),
        _text(run, "driver_cuda"),
        _text(run, "cuda_visible_devices"),
        run.machine_gpus,
    ) or [
        causes.Cause(
            "the Trainer's accelerator is 'cpu'", "Set accelerator='gpu', which says why if it cannot."
        )
        if run.machine_gpus
        else causes.Cause("no NVIDIA driver answers here", "Run `lightning-gpustats doctor` inside the job.")
    ]
    evidence = f"Training is on the CPU, and {' and '.join(though)}: {'; '.join(c.problem for c in found)}."
    return Finding("gpu_not_used", evidence, " ".join(cause.fix for cause in found))


def gpu_unsupported(run: Summary) -> Finding | None:
    architectures = (_text(run, "torch_architectures") or "").split()
    for rank in run.ranks:
        if cause := causes.why_no_kernels(rank.gpu_name or "The GPU", rank.capability or "", architectures):
            return Finding("gpu_unsupported", f"{cause.problem}.", cause.fix, rank=rank.rank)
    return None


def _rank_on(run: Summary, gpu: Gpu) -> int | None:
    return next((rank.rank for rank in run.ranks if rank.gpu == gpu.uuid), None)


def gpu_lost(run: Summary) -> Finding | None:
    lost = [gpu for gpu in run.gpus if gpu.lost]
    if not lost:
        return None
    more = f", and {len(lost) - 1} more" if len(lost) > 1 else ""
    evidence = f"The driver lost {lost[0].label} ({lost[0].uuid}){more}."
    advice = "Look for Xid errors in dmesg. The card needs a reset, or the machine a reboot."
    return Finding("gpu_fault", evidence, advice, rank=_rank_on(run, lost[0]))


def ecc_errors(run: Summary) -> Finding | None:
    gpu = max(run.gpus, key=lambda gpu: gpu.ecc_uncorrected or 0, default=None)
    if gpu is None or not gpu.ecc_uncorrected:
        return None
    evidence = f"{gpu.label} ({gpu.uuid}) had {gpu.ecc_uncorrected:g} uncorrected ECC errors during this run."
    advice = "Results may be corrupt. Resume from an earlier checkpoint on another card, and report this one."
    return Finding("gpu_fault", evidence, advice, rank=_rank_on(run, gpu))


def _compute_share(run: Summary) -> float:
    own = run.rank_zero
    compute_ms = sum(own.phases_ms.get(phase, 0.0) for phase in ("forward", "backward", "optimizer"))
    return compute_ms / own.step_ms if own.step_ms > 0 else 0.0


def _sure_util_pct(run: Summary) -> float | None:
    """Of the busiest card, where the readings can stand for the whole of a steady step."""
    read = [gpu.util_pct or 0.0 for gpu, _ in _in_use(run) if gpu.util_readings >= MIN_READINGS]
    return max(read) if read and run.rank_zero.step_ms <= LONGEST_SAMPLED_STEP_MS else None


def doubt(run: Summary) -> str | None:
    """Low readings that prove nothing still forbid calling the run healthy."""
    read = [gpu.any_util_pct for gpu, _ in _in_use(run) if gpu.any_util_pct is not None]
    if not read or max(read) > UNDERUSED_PCT or _sure_util_pct(run) is not None:
        return None
    is_long = run.rank_zero.step_ms > LONGEST_SAMPLED_STEP_MS
    when = "at the ends of long steps" if is_long else "too seldom, or just after an epoch's start or a pause"
    return f"utilization was only {max(read):.0f}%, but was read {when}"


def gpu_underused(run: Summary) -> Finding | None:
    util_pct, compute = _sure_util_pct(run), _compute_share(run)
    if pace.doubt(run) or util_pct is None or util_pct > UNDERUSED_PCT or compute < COMPUTE_SHARE:
        return None
    evidence = (
        f"Forward, backward and the optimizer fill {compute:.0%} of the step, "
        f"yet the GPU ran a kernel only {util_pct:.0f}% of the time: it waits for the host."
    )
    size = run.settings.get("batch_size")
    advice = (
        f"{f'batch_size={size}: raise it' if size else 'Use larger batches'}, try torch.compile, "
        "and keep .item() and CPU work out of training_step."
    )
    return Finding("gpu_underused", evidence, advice, pace.steady_s(run) * (compute - util_pct / 100))


def _throttled(run: Summary, cause: str) -> tuple[Gpu, Rank, str] | None:
    """The card whose clocks fell furthest for this cause, and the evidence."""
    fallen = []
    for gpu, rank in _in_use(run):
        spell, highest = gpu.throttling.get(cause), gpu.max_sm_clock_mhz
        if (
            not spell
            or not highest
            or spell.readings < max(MIN_READINGS, THROTTLED_SHARE * gpu.clock_readings)
        ):
            continue
        at_stock_cap = cause == "power" and not _cap_is_lowered(gpu)
        if at_stock_cap and gpu.power_limit_w and gpu.power_limit_w <= SLOT_POWERED_W:
            continue
        if spell.sm_clock_mhz / highest < (FALLEN_AT_STOCK_CAP if at_stock_cap else FALLEN):
            evidence = (
                f"{gpu.label}'s clock at {spell.sm_clock_mhz:.0f} of {highest:.0f} MHz "
                f"in {spell.readings} of {gpu.clock_readings} readings"
            )
            fallen.append((spell.sm_clock_mhz / highest, (gpu, rank, evidence)))
    return min(fallen, key=lambda entry: entry[0])[1] if fallen else None


def _cap_is_lowered(gpu: Gpu) -> bool:
    return bool(gpu.power_limit_w and gpu.power_limit_w < (gpu.default_power_limit_w or 0))


def thermal_throttling(run: Summary) -> Finding | None:
    if not (found := _throttled(run, "thermal")):
        return None
    gpu, rank, evidence = found
    heat = f", at up to {gpu.temp_peak_c:.0f} C" if gpu.temp_peak_c else ""
    advice = f"Check the fans and airflow of {rank.host}, or move the job to another card."
    return Finding("thermal_throttling", f"Heat held {evidence}{heat}.", advice, rank=rank.rank)


def power_throttling(run: Summary) -> Finding | None:
    if not (found := _throttled(run, "power")):
        return None
    gpu, rank, evidence = found
    if _cap_is_lowered(gpu):
        limits = f"{gpu.power_limit_w:.0f} W, and the card's default is {gpu.default_power_limit_w:.0f} W"
        advice = f"The limit is {limits}: have it raised with nvidia-smi -pl."
    else:
        advice = f"Check the power limit (nvidia-smi -q -d POWER), supply and cables of {rank.host}."
    return Finding("power_throttling", f"Lack of power held {evidence}.", advice, rank=rank.rank)


def gpu_shared(run: Summary) -> Finding | None:
    by_host: dict[str, list[Rank]] = {}
    for rank in run.ranks:
        by_host.setdefault(rank.host, []).append(rank)
    for gpu, rank in _in_use(run):
        # Every rank of a host may hold a context on any of its cards.
        ours = {str(pid) for neighbour in by_host[rank.host] for pid in neighbour.pids}
        if rank.pids and str(rank.pids[0]) in gpu.process_mib:
            foreign = [mib for pid, mib in gpu.process_mib.items() if pid not in ours]
        else:  # In a container the PIDs may be the host's. Take the largest for ours; only the rest is proof.
            foreign = sorted(gpu.process_mib.values(), reverse=True)[len(by_host[rank.host]) :]
        if sum(foreign) >= FOREIGN_MIB:
            others = "1 other process" if len(foreign) == 1 else f"{len(foreign)} other processes"
            evidence = (
                f"{others} held at least {memory(sum(foreign))} of {gpu.label}. Its readings cover all."
            )
            advice = f"See nvidia-smi on {rank.host}, and give this run a card of its own."
            return Finding("gpu_shared", evidence, advice, rank=rank.rank)
    return None
