"""Rules about the GPUs."""

from collections.abc import Iterator

from lightning_gpustats._analysis import account, causes
from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.rules import pace
from lightning_gpustats._records.phases import COMPUTE, PHASES
from lightning_gpustats._records.summary import Gpu, Rank, Summary

MIN_READINGS = 2  # What 100 steps give at the default interval.

UNDERUSED_PCT, BUSY_PCT, COMPUTE_SHARE = 40.0, 75.0, 0.7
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


def gpu_not_used(run: Summary) -> Diagnosis | None:
    job = next((job for job in run.jobs if job.gpus_requested is not None), None)
    if run.settings.get("accelerator") != "cpu" or not (run.machine_gpus or (job and job.gpus_requested)):
        return None
    return Diagnosis("gpu_not_used", {"job": job})


def gpu_unsupported(run: Summary) -> Diagnosis | None:
    architectures = str(run.settings.get("torch_architectures") or "").split()
    for rank in run.ranks:
        if cause := causes.why_no_kernels(rank.gpu_name or "The GPU", rank.capability or "", architectures):
            return Diagnosis("gpu_unsupported", {"cause": cause}, rank=rank.rank)
    return None


def _rank_on(run: Summary, gpu: Gpu) -> int | None:
    return next((rank.rank for rank in run.ranks if rank.gpu == gpu.uuid), None)


def gpu_lost(run: Summary) -> Diagnosis | None:
    lost = [gpu for gpu in run.gpus if gpu.lost]
    if not lost:
        return None
    return Diagnosis("gpu_fault", {"gpu": lost[0], "lost_cards": len(lost)}, rank=_rank_on(run, lost[0]))


def ecc_errors(run: Summary) -> Diagnosis | None:
    gpu = max(run.gpus, key=lambda gpu: gpu.ecc_uncorrected or 0, default=None)
    if gpu is None or not gpu.ecc_uncorrected:
        return None
    return Diagnosis("gpu_fault", {"gpu": gpu, "lost_cards": 0}, rank=_rank_on(run, gpu))


def _compute_share(run: Summary) -> float:
    own = run.rank_zero
    compute_ms = sum(own.phases_ms.get(phase, 0.0) for phase in COMPUTE)
    return compute_ms / own.step_ms if own.step_ms > 0 else 0.0


def sure_util_pct(run: Summary) -> float | None:
    """Of the busiest card, where the readings can stand for the whole of a steady step."""
    read = [gpu.util_pct or 0.0 for gpu, _ in _in_use(run) if gpu.util_readings >= MIN_READINGS]
    return max(read) if read and run.rank_zero.step_ms <= LONGEST_SAMPLED_STEP_MS else None


def doubt(run: Summary) -> Diagnosis | None:
    """Low readings that prove nothing still forbid calling the run healthy."""
    read = [gpu.any_util_pct for gpu, _ in _in_use(run) if gpu.any_util_pct is not None]
    if not read or max(read) > UNDERUSED_PCT or sure_util_pct(run) is not None:
        return None
    is_long = run.rank_zero.step_ms > LONGEST_SAMPLED_STEP_MS
    return Diagnosis("low_utilization", {"util_pct": max(read), "steps_are_long": is_long})


def gpu_underused(run: Summary, explained: account.Seconds) -> Diagnosis | None:
    util_pct, compute = sure_util_pct(run), _compute_share(run)
    if pace.doubt(run) or util_pct is None or util_pct > UNDERUSED_PCT or compute < COMPUTE_SHARE:
        return None
    lost_s = account.steady_s(run) * (compute - util_pct / 100)
    # Larger batches are no cure where the host is busy with something that has been named.
    if (
        run.rank_zero.debug_modes
        or sum(explained.get(label, 0.0) for label in (*COMPUTE, account.FOR_A_STRAGGLER)) > lost_s / 2
    ):
        return None
    where = account.lines_under(run.rank_zero, *COMPUTE)
    return Diagnosis("gpu_underused", {"compute": compute, "util_pct": util_pct}, lost_s, where=where)


def seen(run: Summary) -> Diagnosis:
    """What took the time of a run with no finding."""
    util_pct = sure_util_pct(run) if run.clock == "device" else None
    facts = {
        "compute": _compute_share(run),
        "util_pct": util_pct,
        "is_gpu_bound": (util_pct or 0) >= BUSY_PCT,
    }
    # On a GPU that may be busy, the host's lines are only where it waits.
    is_host_bound = run.clock != "device" or (util_pct is not None and util_pct < BUSY_PCT)
    return Diagnosis(
        "seen", facts, where=account.lines_under(run.rank_zero, *PHASES) if is_host_bound else ()
    )


def _throttled(run: Summary, cause: str) -> Diagnosis | None:
    """The card whose clocks fell furthest for this cause."""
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
            facts = {"gpu": gpu, "host": rank.host, "is_cap_lowered": _cap_is_lowered(gpu)}
            fallen.append(
                (spell.sm_clock_mhz / highest, Diagnosis(f"{cause}_throttling", facts, rank=rank.rank))
            )
    return min(fallen, key=lambda entry: entry[0])[1] if fallen else None


def _cap_is_lowered(gpu: Gpu) -> bool:
    return bool(gpu.power_limit_w and gpu.power_limit_w < (gpu.default_power_limit_w or 0))


def thermal_throttling(run: Summary) -> Diagnosis | None:
    return _throttled(run, "thermal")


def power_throttling(run: Summary) -> Diagnosis | None:
    return _throttled(run, "power")


def gpu_shared(run: Summary) -> Diagnosis | None:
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
            facts = {"gpu": gpu, "host": rank.host, "processes": len(foreign), "mib": sum(foreign)}
            return Diagnosis("gpu_shared", facts, rank=rank.rank)
    return None
