"""What the report says of a run with no finding."""

from lightning_gpustats._records.labels import PHASES
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, blame
from lightning_gpustats._topics.rule import Remark

BUSY_PCT = 75.0
"""From this utilization on, the GPU is called the limit."""


def what_took_the_time(run: Summary) -> Remark:
    parts = "Forward, backward and the optimizer fill" if run.stage == "fit" else "Forward fills"
    filled = f"{parts} {accounting.compute_share(run):.0%} of the step"
    lines = blame.lines_under(run.rank_zero, *PHASES)
    if run.clock != "device":
        return Remark(f"{filled}, on the CPU.", lines)
    # On a GPU that may be busy, the host's lines are only where it waits. So those are not shown.
    util_pct = accounting.sure_util_pct(run)
    if util_pct is None:
        return Remark(f"{filled} on the GPU's clock, and its utilization was not read in steady steps.")
    busy = f"it was busy {util_pct:.0f}% of the time"
    if util_pct >= BUSY_PCT:
        return Remark(f"The GPU was the limit: {busy}. {filled}.")
    return Remark(f"{filled} on the GPU's clock, and {busy}.", lines)
