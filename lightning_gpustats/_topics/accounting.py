"""Sums over a summary that several topics' rules share, and the bar for "large" and "enough"."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import mean

from lightning_gpustats._account.claims import Seconds, spread
from lightning_gpustats._records import stacks
from lightning_gpustats._records.findings import Account
from lightning_gpustats._records.gpu import UTILIZATION_PERIOD_S, Gpu
from lightning_gpustats._records.labels import BACKWARD_WAIT, COMPUTE, UNSPLIT, VALIDATION, WARMUP, line_of
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.stacks import Hotspot

WAITING = (BACKWARD_WAIT, "rank_wait")
"""The labels under which a rank waits for the others."""

LARGE_SHARE = 0.2
"""Of the time after warm-up. Where noise could make a smaller figure, a rule asks for this much."""
# The framework's own work takes a few tenths of a millisecond, which is a large share of a toy's step.
TOY_LOSS_MS = 1.0
TOY_REST_MS = 2.0
"""With the unexplained time. Both are for each step, and in all must also stay below TOY_S."""
TOY_S = 30.0

# Enough evidence is this many steady batches in this many steps.
MIN_BATCHES = 50
MIN_STEPS = 5
# Fewer batches will do where there were this many steps, which took this long.
MIN_LONG_STEPS = 10
MIN_LONG_S = 60.0

MIN_SAMPLES = 12
"""Of stacks, before they count as evidence."""
# A card's utilization stands for whole steps once its readings have seen as much time as this many take,
# or once there are this many, since each is taken at another moment of its step.
STEPS_SEEN = 2
SPREAD_READINGS = 8

NO_LEAD_SHARE = 0.02
"""Of a step. On real GPUs, host-bound runs lead by under 1%, and all others by 7% or more."""
LIMITING_SHARE = 0.7
"""Compute is the limit where the model's own work fills this share of the time."""
SURELY_IDLE_PCT = 40.0
"""At this utilization or less, the host's own times in the phases are not checked."""

MOSTLY_WAITING_CORES = 0.3
"""Work that needs less of a core than this mostly waits, as for a disk."""
A_FREE_CORE = 0.75
_SEVERAL_THREADS_CORES = 1.15
EVERY_STEP = 0.5
"""A label that starts this many collectives in the mean step holds a meeting of the ranks in most steps."""


def over_all_steps_s(run: Summary, ms_per_step: float) -> float:
    return ms_per_step * run.rank_zero.steady_steps / 1000


def steady_s(run: Summary) -> float:
    return over_all_steps_s(run, run.rank_zero.step_ms)


def has_enough_steps(run: Summary) -> bool:
    steps = run.rank_zero.steady_steps
    return are_many(steps, max(steps, run.rank_zero.steady_batches)) or are_long(steps, steady_s(run))


def are_many(steps: int, batches: float) -> bool:
    """Tells whether these steady steps can bear a verdict by their number."""
    return batches >= MIN_BATCHES and steps >= MIN_STEPS


def are_long(steps: int, seconds: float) -> bool:
    """Tells whether these steady steps can bear a verdict by their time in all."""
    return steps >= MIN_LONG_STEPS and seconds >= MIN_LONG_S


def is_timed(run: Summary) -> bool:
    return run.clock in ("device", "host")


def can_judge_steps(run: Summary) -> bool:
    """Tells whether the step times can bear a verdict."""
    return is_timed(run) and has_enough_steps(run)


def after_warmup(run: Summary) -> dict[str, float]:
    """Returns the time that the account covers: rank zero's, by label."""
    return {label: span for label, span in run.rank_zero.seconds.items() if not label.startswith(WARMUP)}


def share(run: Summary, seconds: float) -> float:
    """Returns these seconds as a share of the time after warm-up."""
    total_s = sum(after_warmup(run).values())
    return seconds / total_s if total_s > 0 else 0.0


def is_toy(run: Summary, account: Account) -> bool:
    """Tells whether all that is not the model's own work is too short to be worth changing."""
    lost_s = account.total_s - account.useful_s - account.unexplained_s
    are_losses_short = lost_s < min(TOY_S, over_all_steps_s(run, TOY_LOSS_MS))
    rest_s = lost_s + account.unexplained_s
    return are_losses_short and rest_s < min(TOY_S, over_all_steps_s(run, TOY_REST_MS))


def is_large(run: Summary, seconds: float, least_share: float = LARGE_SHARE) -> bool:
    is_long = seconds >= min(TOY_S, over_all_steps_s(run, TOY_LOSS_MS))
    return can_judge_steps(run) and share(run, seconds) >= least_share and is_long


def compute_ms(rank: Rank) -> float:
    """Sums forward, backward and the optimizer, in the mean step."""
    return sum(rank.phases_ms.get(phase, 0.0) for phase in COMPUTE)


def local_ranks(run: Summary) -> int:
    """Returns how many share rank zero's host."""
    return max(1, sum(rank.host == run.rank_zero.host for rank in run.ranks))


def cores_of_rank(run: Summary) -> float:
    cores = run.settings.get("cpu_cores")
    return cores / local_ranks(run) if isinstance(cores, int | float) else math.inf


def computing_cores(run: Summary) -> float:
    """Returns how many cores forward and backward need."""
    busy = run.rank_zero.compute_cores or 0.0
    threads = run.settings.get("torch_threads")
    if run.clock == "device":
        return min(busy, 1.0)
    # torch's threads work in lockstep, so whatever takes a core from one of them holds all of them up.
    if busy > _SEVERAL_THREADS_CORES and isinstance(threads, int):
        return max(busy, min(threads, cores_of_rank(run)))
    return busy


def spare_cores(run: Summary) -> float:
    """Returns those that a rank has for work beside its forward and backward."""
    return cores_of_rank(run) - computing_cores(run)


def cards_in_use(run: Summary) -> list[tuple[Gpu, Rank]]:
    """Returns the cards that the job trains on, each with its lowest rank.

    `devices=` may have added others.
    """
    ranks = {rank.gpu: rank for rank in reversed(run.ranks)}
    return [(gpu, ranks[gpu.uuid]) for gpu in run.gpus if gpu.uuid in ranks]


def is_util_sure(run: Summary, gpu: Gpu) -> bool:
    """Tells whether the card's readings can stand for the whole of a steady step."""
    needed_s = STEPS_SEEN * max(UTILIZATION_PERIOD_S, run.rank_zero.step_ms / 1000)
    seen_s = max(gpu.util_seen_s, gpu.util_readings * UTILIZATION_PERIOD_S)
    return seen_s >= needed_s or gpu.util_readings >= SPREAD_READINGS


def sure_util_pct(run: Summary) -> float | None:
    """Returns the utilization of the busiest card whose utilization is sure."""
    return max((gpu.util_pct or 0.0 for gpu, _ in cards_in_use(run) if is_util_sure(run, gpu)), default=None)


def has_no_lead(run: Summary, phase: str) -> bool:
    """Tells whether the GPU has caught up with the host by the end of that phase."""
    own = run.rank_zero
    return own.leads_ms.get(phase, math.inf) <= NO_LEAD_SHARE * own.step_ms


def compute_waits_for_host(run: Summary) -> bool:
    """Tells whether the GPU mostly waits for the host. Less arithmetic would only make it wait longer."""
    own = run.rank_zero
    idle_s = idle_in_compute_s(run, own, own.seconds)
    compute_s = over_all_steps_s(run, compute_ms(own))
    return is_host_the_limit(run) if idle_s is None else idle_s >= compute_s / 2


def is_host_the_limit(run: Summary) -> bool:
    """Tells whether the GPU waits for the host.

    A sync ends a lead too. But backward has none, so it must be large enough to have built one up.
    """
    own = run.rank_zero
    has_backward = (
        own.phases_ms.get("backward", 0.0) - (own.backward_wait_ms or 0.0) >= LARGE_SHARE * own.step_ms
    )
    has_collectives = run.rank_count > 1  # Over gloo, a backward ends with a sync.
    return (
        has_backward
        and not has_collectives
        and bool(own.leads_ms)
        and all(has_no_lead(run, phase) for phase in own.leads_ms)
    )


def is_compute_the_limit(run: Summary) -> bool:
    """Tells whether the model's own work limits the run. On a GPU, the card must have been read."""
    account = run.account
    if not (account and can_judge_steps(run) and account.share(account.useful_s) >= LIMITING_SHARE):
        return False
    gpu = run.gpu_of(run.rank_zero)
    is_shared = any(finding.code == "gpu_shared" for finding in run.findings)  # The load may be another's.
    return run.clock == "host" or (gpu is not None and gpu.util_pct is not None and not is_shared)


def util_pct_of(run: Summary, rank: Rank) -> float | None:
    """Returns the utilization of the rank's card where that is sure, and else of the busiest that is."""
    gpu = run.gpu_of(rank)
    return gpu.util_pct if gpu and is_util_sure(run, gpu) else sure_util_pct(run)


def waits_read_as_busy(run: Summary) -> bool:
    """Tells whether a card that waits for other ranks may be running a kernel that does only that."""
    return run.settings.get("gpu_collectives") == "nccl"


def without_kernels_s(run: Summary, rank: Rank, seconds: Seconds, *, at_most: bool = False) -> float | None:
    """Returns for how much of these seconds of the model's phases the GPU ran no kernel.

    None if that is unknown.

    Readings do not tell how much of the waits for other ranks was busy. `at_most` takes it that all was.
    """
    util_pct = util_pct_of(run, rank)
    if util_pct is None:
        return None
    # No reading that holds a loader's restart counts.
    read_s = rank.steady_steps * rank.step_ms / 1000 - rank.restart_s
    other_kernels_s = rank.steady_steps * rank.hooks_gpu_ms / 1000
    if at_most and waits_read_as_busy(run):
        # Readings follow the steps, so they may have missed a long wait. It must not use up what they saw.
        long_waits_s = sum(rank.stalled_s.get(label, 0.0) for label in WAITING)
        read_s -= long_waits_s
        other_kernels_s += sum(rank.seconds.get(label, 0.0) for label in WAITING) - long_waits_s
    busy_s = read_s * util_pct / 100 - other_kernels_s
    return max(0.0, _in_models_phases_s(seconds) - max(0.0, busy_s))


def idle_in_compute_s(run: Summary, rank: Rank, seconds: Seconds) -> float | None:
    """Returns the part of `without_kernels_s` in which the GPU waited for the host."""
    idle_s = without_kernels_s(run, rank, seconds)
    if idle_s is None or not rank.host_phases_ms:
        return idle_s
    if idle_s >= (1 - SURELY_IDLE_PCT / 100) * _in_models_phases_s(seconds):
        return idle_s
    # The GPU can have waited for the host in these phases only for as long as the host was in them.
    return min(idle_s, rank.steady_steps * sum(rank.host_phases_ms.values()) / 1000)


def _in_models_phases_s(seconds: Seconds) -> float:
    return sum(seconds.get(label, 0.0) for label in (*COMPUTE, UNSPLIT))


def total_s(spots: Iterable[Hotspot]) -> float:
    return sum(spot.seconds for spot in spots)


def total_samples(spots: Iterable[Hotspot]) -> int:
    return sum(spot.samples for spot in spots)


def if_enough_samples(spots: list[Hotspot]) -> list[Hotspot]:
    return spots if total_samples(spots) >= MIN_SAMPLES else []


def doing(rank: Rank, *activities: str) -> list[Hotspot]:
    """Returns the time in these activities after warm-up. Empty where too few samples show it."""
    return if_enough_samples(
        [spot for spot in rank.hotspots if spot.label != WARMUP and spot.activity.startswith(activities)]
    )


def sampling_error_s(rank: Rank, label: str, activity: str) -> float:
    """Returns the standard error of the time that the rank's samples give to an activity under a label.

    A burst counts as one look, since its samples follow each other closely and may all show the same.
    """
    if not rank.burst_s:
        return 0.0
    label_s = rank.seconds.get(label, 0.0)
    activity_s = total_s(spot for spot in rank.hotspots if (spot.label, spot.activity) == (label, activity))
    # One more look of each kind, since a few that all agree prove little.
    looks = label_s / rank.burst_s + 2
    part = (min(activity_s, label_s) / rank.burst_s + 1) / looks
    return label_s * math.sqrt(part * (1 - part) / looks)


def heard_ranks(run: Summary) -> list[Rank]:
    """Returns those that have told where their time went."""
    return [rank for rank in run.ranks if rank.seconds]


def unheard_count(run: Summary) -> int:
    """Returns how many ranks sent no figures."""
    return run.rank_count - run.unlisted_ranks - len(heard_ranks(run))


def on_every_rank_s(run: Summary, spots_of: Callable[[Rank], list[Hotspot]]) -> float:
    """Returns what every rank was seen to spend at its spots. Any more may be a wait for a late rank.

    A rank with no samples there has spent 0 s: its host may only have waited for its own stuck GPU.
    """
    if unheard_count(run):
        return 0.0
    return min((total_s(spots_of(rank)) for rank in run.ranks), default=0.0)


def rank_wait_of_last_s(run: Summary) -> float:
    """Returns the mean rank's `rank_wait`, less what it was seen to wait beyond the last rank of each step.

    Totals cannot show that: ranks that take turns being late all wait as long.
    """
    ranks = run.ranks
    waiting_s = mean(rank.seconds.get("rank_wait", 0.0) for rank in ranks)
    common_steps = set.intersection(*(set(rank.rank_waits_ms) for rank in ranks))
    by_step_ms = [[rank.rank_waits_ms[step] for rank in ranks] for step in common_steps]
    beyond_ms = mean(mean(waits_ms) - min(waits_ms) for waits_ms in by_step_ms) if by_step_ms else 0.0
    return max(0.0, waiting_s - over_all_steps_s(run, beyond_ms))


def seconds_in_collectives(rank: Rank) -> defaultdict[str, float]:
    """Returns by label what the rank's samples show of waiting for other ranks."""
    waiting_s = defaultdict[str, float](float)
    for spot in doing(rank, stacks.COLLECTIVE):
        waiting_s[spot.label] += spot.seconds
    return waiting_s


def own_seconds(rank: Rank) -> dict[str, float]:
    """Returns the rank's seconds by label, less what was seen to be waiting for other ranks."""
    waiting_s = seconds_in_collectives(rank)
    return {label: span - waiting_s[label] for label, span in rank.seconds.items() if label not in WAITING}


def not_hidden_by_gpu(run: Summary, rank: Rank, spots: Iterable[Hotspot], left: Seconds) -> dict[str, float]:
    """Returns by label what these pauses of the host cost.

    During a GPU's work, at most the GPU's idle time.
    """
    idle_s = idle_in_compute_s(run, rank, left) if run.clock == "device" else math.inf
    seconds = defaultdict[str, float](float)
    for spot in spots:
        span = spot.seconds
        is_in_validation_step = spot.label == VALIDATION and not spot.activity.endswith(".compute()")
        is_beside_gpu_work = spot.label in COMPUTE or is_in_validation_step
        if is_beside_gpu_work and idle_s is not None:
            span = min(span, idle_s)
            idle_s -= span
        elif is_beside_gpu_work:
            # Without readings, a collection idles a GPU that has caught up. A metric may only wait for it.
            is_metric = spot.activity.startswith((stacks.METRIC, stacks.SYNC_DIST))
            is_exposed = is_host_the_limit(run) if is_metric else has_no_lead(run, spot.label)
            span *= is_exposed and spot.label in COMPUTE
        seconds[spot.label] += span
    return {label: min(span, left.get(label, 0.0)) for label, span in seconds.items()}


def waited_for(rank: Rank, lost_s: float, left: Seconds) -> dict[str, float]:
    """Returns by label where rank zero spent what another rank lost: wherever it took longer."""
    longer = {label: span - rank.seconds.get(label, 0.0) for label, span in left.items()}
    waiting = spread(lost_s, {label: left[label] for label in WAITING if longer.get(label, 0.0) > 0})
    elsewhere = {label: span for label, span in longer.items() if label not in WAITING}
    return waiting | spread(lost_s - sum(waiting.values()), elsewhere)


def seconds_in_line(rank: Rank, line: str | None) -> dict[str, float]:
    """Returns the seconds by label, within one line of the budget."""
    return {label: span for label, span in rank.seconds.items() if line_of(label) == line}


def largest(seconds: Seconds) -> str:
    """Returns the name with the most seconds. There must be one."""
    return max(seconds, key=seconds.__getitem__)
