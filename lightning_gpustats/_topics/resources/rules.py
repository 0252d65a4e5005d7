"""The findings about open files, too many threads, and a loss that is not finite."""

from itertools import pairwise

from lightning_gpustats._account.claims import Claim, Inconclusive, Message
from lightning_gpustats._records.cures import Advice, Change, Cure
from lightning_gpustats._records.labels import CHECKPOINT, COMPUTE, RESTART, VALIDATION, line_of
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.resources import (
    IN_STEPS,
    LEAST_READINGS,
    OPEN_FILES,
    PIPES,
    SHARED_MEMORY,
    Climb,
    OpenFiles,
    Resource,
)
from lightning_gpustats._topics import accounting
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import count, duration

FILES_SHARE_OF_LIMIT = 0.25
"""Open files must have gained this much of their limit, unless they would reach it before the run ends."""
LEAST_FILES = 32
_MOSTLY = 0.6

WAITING_THREADS = 0.5
"""For each core that the busy threads get."""
_HELPER_THREADS = 4
"""Those of autograd, CUDA and the collectives, which no setting makes fewer."""

_WHEN_FILES_GROW = {
    RESTART: "each time a DataLoader starts",
    VALIDATION: "in validation",
    CHECKPOINT: "while saving checkpoints",
    IN_STEPS: "in the training steps",
}


def nan_loss(run: Summary, context: RuleContext) -> Claim | None:
    found = [
        (loss, rank.rank)
        for rank in run.ranks
        if (loss := rank.non_finite_loss) and loss.readings >= LEAST_READINGS
    ]
    if not found:
        return None
    loss, rank = min(found, key=lambda each: each[0].since_step)
    is_on_some_ranks = len(found) < len(run.ranks)
    evidence = f"The loss{f' of rank {rank}' if is_on_some_ranks else ''} has been NaN or infinite"
    evidence += f" since step {loss.since_step:,}, in all {loss.readings:,} steps in which it was read."
    if loss.last_finite_step is not None:
        evidence += f" It was last seen finite at step {loss.last_finite_step:,}."
    evidence += " The training since then is wasted, unless its gradients are still finite."
    advice = "Stop the run, and resume from an earlier checkpoint with a lower learning rate or clipping."
    if loss.last_finite_step is None:
        advice = "Stop the run, and check the inputs and the loss function: it was never seen finite."
    advice += " torch.autograd.detect_anomaly() names the operation whose gradient is the first NaN."
    return Claim(
        Message(evidence, advice),
        lost_s=loss.seconds,
        rank=rank if is_on_some_ranks else None,
        step=loss.since_step,
    )


def files_ran_out(run: Summary, context: RuleContext) -> Claim | None:
    for rank in run.ranks:
        if rank.open_files and _has_met_the_limit(rank):
            return _about_files(run, rank, rank.open_files)
    return None


def _has_met_the_limit(rank: Rank) -> bool:
    """Tells whether the run has met the limit on open files.

    The error may never reach the loop: a worker that meets the limit leaves it waiting for ever.
    """
    level = rank.resources.get(OPEN_FILES)
    is_full = bool(level and level.limit and level.last >= level.limit)
    return is_full or bool(rank.open_files and rank.open_files.has_run_out)


def files_climb(run: Summary, context: RuleContext) -> Claim | None:
    if files_ran_out(run, context):
        return None
    for rank in run.ranks:
        level = rank.resources.get(OPEN_FILES)
        if level and rank.open_files and _heads_for_the_limit(run, level, rank.open_files.climb):
            return _about_files(run, rank, rank.open_files)
    return None


def _is_steady(climb: Climb | None) -> bool:
    """Tells whether each quarter's low lies above the last one's.

    Workers that come and go only move the highs.
    """
    if climb is None or (quarter := len(climb.levels) // 4) < 2:
        return False
    levels = climb.levels[-4 * quarter :]
    lows = [min(levels[start : start + quarter]) for start in range(0, len(levels), quarter)]
    rise = lows[-1] - lows[0]
    still_rises = max(levels[-quarter:]) > lows[-1]
    return rise > 0 and still_rises and all(later - earlier >= rise / 10 for earlier, later in pairwise(lows))


def _heads_for_the_limit(run: Summary, level: Resource, climb: Climb | None) -> bool:
    if not (level.limit and climb and _is_steady(climb)):
        return False
    gained = level.last - (level.settled or level.first)
    expected = level.last + climb.rise / climb.seconds * (run.remaining_s or 0.0)
    is_large = gained >= FILES_SHARE_OF_LIMIT * level.limit
    return is_large or (gained >= LEAST_FILES and expected >= level.limit)


def _about_files(run: Summary, rank: Rank, opened: OpenFiles) -> Claim:
    place = rank.crash.place if rank.crash else None
    if place and place.workers:  # The files that were counted are the training process's.
        message = Message(
            "A DataLoader worker met its limit of open files.",
            "Close each file that the data set opens. If it needs them all at once, raise `ulimit -n`.",
        )
        return Claim(message, rank=rank.rank if run.rank_count > 1 else None, phase="data", where=(place,))
    level = rank.resources.get(OPEN_FILES) or Resource(0, 0, 0)
    limit = f"the limit of {level.limit:,.0f}" if level.limit else "the limit"
    phase = _phase_of_growth(opened.gained_by_phase)
    kind = _mostly(opened.gained_by_kind)
    has_climbed = _is_steady(opened.climb) or level.peak - (level.settled or level.peak) >= LEAST_FILES
    has_met_limit = _has_met_the_limit(rank)
    evidence = f"The run met {limit} open files." if has_met_limit else ""
    if has_climbed:
        when = f", {_WHEN_FILES_GROW[phase]}" if phase in _WHEN_FILES_GROW else ""
        evidence += f" Open files climbed from {level.first:,.0f} to {level.peak:,.0f}{when}."
    if kind:
        evidence += f" Most of the new ones are {kind}."
    if not has_met_limit and opened.climb and level.limit and opened.climb.rise > 0:
        left_s = (level.limit - level.last) * opened.climb.seconds / opened.climb.rise
        evidence += f" At this rate they reach {limit} in about {duration(max(0.0, left_s))}."
    return Claim(
        Message(evidence.strip(), _cure_for_files(run, kind, phase, has_climbed=has_climbed)),
        rank=rank.rank if run.rank_count > 1 else None,
        phase=line_of(phase) if has_climbed and phase not in ("", IN_STEPS) else None,
        where=(place,) if place and not has_climbed else (),
    )


def _phase_of_growth(gained: dict[str, float]) -> str:
    """Returns the phase that leaks.

    Empty where that phase opens far more than stay open, since another may then be the one that leaks.
    """
    phase = _mostly(gained)
    return phase if phase and _MOSTLY * gained[phase] <= sum(gained.values()) else ""


def _mostly(amounts: dict[str, float] | dict[str, int]) -> str | None:
    gains = {name: amount for name, amount in amounts.items() if amount > 0}
    most = max(gains, key=gains.__getitem__, default=None)
    return most if most and gains[most] >= _MOSTLY * sum(gains.values()) else None


def _cure_for_files(run: Summary, kind: str | None, phase: str, *, has_climbed: bool) -> Advice:
    if kind == SHARED_MEMORY:
        return "Call .clone() on any part of a batch that you keep: each tensor from a worker holds a file."
    if not has_climbed:
        return "Raise the limit with `ulimit -n`, or use fewer DataLoader workers."
    if kind == PIPES and phase != IN_STEPS and run.settings.get("persistent_workers"):
        return Cure(
            "Set ",
            Change("persistent_workers", False, True),
            ", or make each DataLoader only once: one that was replaced keeps its workers' pipes.",
        )
    return "Close each once it is used, as `with` does. To raise `ulimit -n` only puts the end off."


def _crowded_rank(run: Summary) -> Rank | None:
    """Returns one whose own pool has more busy threads than it has cores. Others' load is no such case."""
    cores = accounting.cores_of_rank(run)
    for rank in run.ranks:
        threads = rank.busy_threads
        if threads is None or threads.waiting < WAITING_THREADS * max(1.0, threads.running):
            continue
        most_useful = max(1.0, cores, threads.running)
        # Beside a GPU, a few helpers could pass for a small pool of torch's.
        may_have_helpers = run.settings.get("accelerator") == "cuda" or not _is_torchs_pool(run, rank)
        if threads.count > most_useful + (_HELPER_THREADS if may_have_helpers else 0):
            return rank
    return None


def _is_torchs_pool(run: Summary, rank: Rank) -> bool:
    setting = run.settings.get("torch_threads")
    if type(setting) is not int or rank.busy_threads is None:
        return False
    return max(1.0, accounting.cores_of_rank(run)) < setting <= rank.busy_threads.count + setting // 4


def cpu_contention(run: Summary, context: RuleContext) -> Claim | None:
    rank = _crowded_rank(run)
    if rank is None or rank.busy_threads is None:
        return None
    threads = rank.busy_threads
    cores = max(1, int(accounting.cores_of_rank(run)), round(threads.running))
    each = " for each rank" if run.rank_count > 1 else ""
    evidence = (
        f"{threads.count} busy threads share {count(cores, 'core')}{each}, "
        f"and on average {threads.waiting:.1f} of them wait for one."
    )
    variable = "is not set" if threads.omp_num_threads is None else f"is {threads.omp_num_threads}"
    if _is_torchs_pool(run, rank):
        evidence += f" torch.get_num_threads() is {run.settings['torch_threads']}."
        advice = f"Call torch.set_num_threads({cores}), or set OMP_NUM_THREADS={cores} (it {variable})."
    else:
        evidence += f" They are a library's, such as NumPy's BLAS, and OMP_NUM_THREADS {variable}."
        advice = f"Set OMP_NUM_THREADS, OPENBLAS_NUM_THREADS and MKL_NUM_THREADS to {cores}."
    return Claim(Message(evidence, advice), is_always_a_finding=True)


def waited_for_a_core(run: Summary, context: RuleContext) -> Inconclusive | None:
    """Denies health to a run on the CPU whose phases were long since something else had its cores."""
    threads = run.rank_zero.busy_threads
    if run.clock != "host" or not (threads and threads.count):
        return None
    share = threads.waiting / threads.count
    if share < accounting.LARGE_SHARE:
        return None
    return Inconclusive(
        f"training waited for a free core for {share:.0%} of the time. "
        "See in top which other threads or processes run here"
    )


def time_among_crowded_threads(run: Summary, context: RuleContext) -> Inconclusive | None:
    """Leaves the model's time unexplained where threads crowd the cores.

    Nothing tells how much of a CPU's work is left once its threads no longer hold each other up.
    """
    if run.clock != "host" or _crowded_rank(run) is None:
        return None
    return Inconclusive("more threads were busy than there are cores", context.left_of(*COMPUTE))
