"""Rules about where the time went."""

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._records.summary import Summary

# Enough evidence: this many steady steps, or fewer that took long.
MIN_STEPS = 50
MIN_LONG_STEPS, MIN_LONG_S = 10, 60.0

# A part is large at this share of the time after warm-up. Lightning's own work takes a few tenths of
# a millisecond, which is a large share of a toy's step, so it must also be long: per step, or in all.
LARGE_SHARE = 0.2
LARGE_MS_PER_STEP, LARGE_S = 1.0, 30.0

SLOW_START_SHARE, SLOW_START_S = 0.25, 5.0
UNEXPLAINED_SHARE, UNEXPLAINED_MS_PER_STEP = 0.4, 5.0
UNSAVED_STEPS, UNSAVED_S = 20, 60.0


def doubt(run: Summary) -> Diagnosis | None:
    """Why the step times cannot bear a verdict, if they cannot."""
    steps = run.rank_zero.steady_steps
    if run.clock in ("off", "untrusted"):
        return Diagnosis("untimed")
    if steps < MIN_STEPS and not (steps >= MIN_LONG_STEPS and steady_s(run) >= MIN_LONG_S):
        return Diagnosis("few_steps", {"needed": MIN_STEPS})
    return None


def steady_s(run: Summary) -> float:
    return run.rank_zero.step_ms * run.rank_zero.steady_steps / 1000


def share(run: Summary, seconds: float) -> float:
    after_warmup_s = run.wall_s - run.budget_s.get("warmup", 0.0)
    return seconds / after_warmup_s if after_warmup_s > 0 else 0.0


def is_large(run: Summary, seconds: float) -> bool:
    long_enough = min(LARGE_S, LARGE_MS_PER_STEP * run.rank_zero.steady_steps / 1000)
    return not doubt(run) and share(run, seconds) >= LARGE_SHARE and seconds >= long_enough


def _if_large(run: Summary, code: str, line: str, **facts: object) -> Diagnosis | None:
    lost_s = run.budget_s.get(line, 0.0)
    return Diagnosis(code, facts, lost_s, phase=line) if is_large(run, lost_s) else None


def input_bound(run: Summary) -> Diagnosis | None:
    restarts = run.settings.get("num_workers") or run.settings.get("reload_dataloaders_every_n_epochs")
    by_restarts = bool(restarts) and run.rank_zero.restart_s >= run.budget_s.get("data", 0.0) / 2
    local_ranks = max(1, sum(rank.host == run.rank_zero.host for rank in run.ranks))
    return _if_large(run, "input_bound", "data", by_restarts=by_restarts, local_ranks=local_ranks)


def transfer_bound(run: Summary) -> Diagnosis | None:
    return _if_large(run, "transfer_bound", "transfer")


def validation_heavy(run: Summary) -> Diagnosis | None:
    return _if_large(run, "validation_heavy", "validation")


def checkpoint_heavy(run: Summary) -> Diagnosis | None:
    return _if_large(run, "checkpoint_heavy", "checkpoint") if run.rank_zero.checkpoints else None


def callback_heavy(run: Summary) -> Diagnosis | None:
    named = sorted(run.rank_zero.other_s.items(), key=lambda item: -item[1])
    lost_s = sum(seconds for _, seconds in named)
    if not named or not is_large(run, lost_s):
        return None
    named_s = {name: s for name, s in named[:3] if s >= lost_s / 10 or name == named[0][0]}
    return Diagnosis("callback_heavy", {"named_s": named_s}, lost_s, phase="other")


def slow_start(run: Summary) -> Diagnosis | None:
    own = run.rank_zero
    # The first steps did their share of the work, so only their excess is lost.
    lost_s = run.budget_s.get("warmup", 0.0) - own.warmup_steps * own.step_ms / 1000
    if doubt(run) or run.wall_s <= 0 or lost_s < max(SLOW_START_S, SLOW_START_SHARE * run.wall_s):
        return None
    return Diagnosis("slow_start", {"share": lost_s / run.wall_s}, lost_s, phase="warmup")


def unsaved_progress(run: Summary) -> Diagnosis | None:
    work = run.unsaved
    if work is None or run.status not in ("interrupted", "failed"):
        return None
    if work.steps < UNSAVED_STEPS and not (work.steps and work.wall_s >= UNSAVED_S):
        return None
    return Diagnosis("unsaved_progress", {"work": work}, work.wall_s)


def unexplained(run: Summary) -> Diagnosis | None:
    """A run that spends much of its time where no hook shows it cannot be called healthy."""
    seconds = run.budget_s.get("other", 0.0) - sum(run.rank_zero.other_s.values())
    per_step_s = UNEXPLAINED_MS_PER_STEP * run.rank_zero.steady_steps / 1000
    if share(run, seconds) < UNEXPLAINED_SHARE or seconds < per_step_s:
        return None
    return Diagnosis("unexplained", {"share": share(run, seconds)})
