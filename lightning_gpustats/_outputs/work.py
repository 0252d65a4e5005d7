"""The one measure of work by which two runs, a sweep and the gate are judged."""

from collections.abc import Sequence

from lightning_gpustats._outputs import budget
from lightning_gpustats._records.labels import WARMUP
from lightning_gpustats._records.report import Summary
from lightning_gpustats._records.steps import TimelinePoint

REAL_TOKEN = "real token"
TOKEN = "token"
"""The unit where a run has packed batches and no mask, so that its positions stand for its tokens."""
SAMPLE = "sample"
STEP = "step"

_SHORTEST_S = 1e-9
_LEAST_WORK = 1e-9
"""No run stores less of either, and to divide by less could overflow."""


def shared_unit(runs: Sequence[Summary]) -> str:
    """Returns the truest unit of work that all the runs have counted."""
    return next(
        unit for unit in (REAL_TOKEN, TOKEN, SAMPLE, STEP) if all(per_step(run, unit) for run in runs)
    )


def has_mask(run: Summary) -> bool:
    return run.rank_zero.throughput.padding_pct is not None


def is_packed(run: Summary) -> bool:
    return run.rank_zero.has_packed_batches or run.settings.get("packing") is True


def per_step(run: Summary, unit: str) -> float | None:
    """Returns the whole job's work in a mean steady step. None where the run has not counted that unit."""
    amount: float | None = 1.0
    if unit == SAMPLE:
        amount = run.samples_per_step
    elif unit != STEP:
        is_counted = has_mask(run) or (unit == TOKEN and is_packed(run))
        amount = tokens_per_step(run) if is_counted else None
    return amount if amount and amount >= _LEAST_WORK else None


def tokens_per_step(run: Summary) -> float | None:
    """Returns the whole job's tokens in a mean steady step. Without a mask, every position counts."""
    return (run.job_tokens_per_s or 0.0) * run.rank_zero.step_ms / 1000 or None


def in_point(point: TimelinePoint, unit: str) -> float:
    """Returns rank zero's work in a point of its timeline, or 0 where that is not known."""
    each = {REAL_TOKEN: point.tokens, TOKEN: point.tokens, SAMPLE: point.samples, STEP: 1.0}[unit]
    return point.steps * (each or 0.0)


def steady_steps(run: Summary) -> int:
    """Returns the steps after warm-up. A file without ranks tells only all its steps."""
    return run.rank_zero.steady_steps if run.ranks else run.steps


def after_warmup_s(run: Summary) -> float:
    """Returns the time that the account covers, or would cover: the steps, validation and checkpoints."""
    if run.account:
        return run.account.total_s
    hung_s = budget.open_hang_s(run)
    return run.awake_s - run.budget_s.get(WARMUP, 0.0) - hung_s


def is_timed(run: Summary) -> bool:
    return steady_steps(run) > 0 and after_warmup_s(run) >= _SHORTEST_S


def done(run: Summary, unit: str) -> float:
    """Returns the whole job's work after warm-up, or 0 where that is not known."""
    return steady_steps(run) * (per_step(run, unit) or 0.0)


def rate(run: Summary, unit: str) -> float | None:
    """Returns the whole job's work for each second after warm-up."""
    if not is_timed(run):
        return None
    return done(run, unit) / after_warmup_s(run) or None


def has_nan_loss(run: Summary) -> bool:
    """Tells whether the run computed with NaNs, which is no useful work at any speed."""
    has_ended_so = any(rank.non_finite_loss for rank in run.ranks)  # Perhaps too soon for the finding.
    return has_ended_so or any(finding.code == "nan_loss" for finding in run.findings)
