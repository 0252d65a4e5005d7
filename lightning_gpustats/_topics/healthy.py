"""What the report says of a run with no finding."""

from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.labels import COMPUTE, PHASES
from lightning_gpustats._records.modules import OUTSIDE_MODULES
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, blame, phrases
from lightning_gpustats._topics.rule import Remark

IN_PARTS_SHARE = 0.75
BUSY_PCT = 75.0
"""From this utilization on, the GPU is called the limit."""


def what_took_the_time(run: Summary) -> Remark:
    filled = f"{_what_fills(run)} {accounting.compute_share(run):.0%} of the step"
    lines = _worth_opening(run)
    if run.clock != "device":
        return Remark(f"{filled}, on the CPU.", lines)
    # On a GPU that may be busy, the host's lines are only where it waits. So those are not shown.
    util_pct = accounting.sure_util_pct(run)
    if util_pct is None:
        return Remark(f"{filled} on the GPU's clock, and its utilization was read too seldom.")
    busy = f"it was busy {util_pct:.0f}% of the time"
    if _least_own_work_pct(run) >= BUSY_PCT:
        return Remark(f"The GPU was the limit: {busy}. {filled}.{phrases.suggest_trace(run)}")
    return Remark(f"{filled} on the GPU's clock, and {busy}.", lines)


def _worth_opening(run: Summary) -> tuple[Place, ...]:
    """Where the model's parts take the time, they tell more than the lines that call them."""
    own = run.rank_zero
    lines = blame.lines_under(own, *PHASES)
    in_parts_ms = sum(part.total_ms for part in run.modules if part.name != OUTSIDE_MODULES)
    if in_parts_ms <= IN_PARTS_SHARE * sum(part.total_ms for part in run.modules):
        return lines
    # A hook that runs in backward lies in none of these.
    callers = {(spot.file, spot.function) for spot in own.hotspots if spot.label in ("forward", "optimizer")}
    return tuple(at for at in lines if (at.file, at.function) not in callers)


def _what_fills(run: Summary) -> str:
    """It names no phase that was never seen."""
    names = {"forward": "forward", "backward": "backward", "optimizer": "the optimizer"}
    *first, last = [names[phase] for phase in COMPUTE if run.rank_zero.phases_ms.get(phase)] or ["forward"]
    return (f"{', '.join(first)} and {last} fill" if first else f"{last} fills").capitalize()


def _least_own_work_pct(run: Summary) -> float:
    """Of the cards that were read. A card that waits for another rank reads as busy, so that is taken off."""
    return min(
        (gpu.util_pct or 0.0) - 100 * accounting.waiting_share(rank)
        for gpu, rank in accounting.cards_in_use(run)
        if accounting.is_util_sure(run, gpu)
    )
