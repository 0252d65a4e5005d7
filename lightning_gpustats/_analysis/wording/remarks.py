"""What follows "not enough to tell", and "no bottleneck found"."""

from lightning_gpustats._base.units import count, duration, millis
from lightning_gpustats._records.summary import Summary


def untimed(run: Summary) -> str:
    if run.clock == "off":
        return "the steps were not timed"
    return f"only the host's clock was at hand on {run.settings.get('accelerator')}"


def few_steps(run: Summary, needed: int, in_steps: int) -> str:
    steps, batches = run.rank_zero.steady_steps, run.rank_zero.steady_batches
    seen = count(steps, "steady step")
    if batches <= steps:
        return f"{seen}, and {needed} are needed"
    return f"{seen} of {batches} batches in all, and {in_steps} steps of {needed} in all are needed"


def unexplained(run: Summary, share: float) -> str:
    cure = "" if run.front_end == "trainer" else "; put validation and saving inside monitor.phase(...)"
    return f"{share:.0%} of the time lies outside every known phase{cure}"


def starved_loader(run: Summary, share: float, starved_s: float) -> str:
    return (
        f"waiting for batches took {share:.0%} of the time, but the workers keep up, "
        f"and the machine had no core free for up to {duration(starved_s)} of it"
    )


def absent_ranks(run: Summary, ranks: int) -> str:
    return f"{count(ranks, 'rank')} sent no figures"


def loaders_stall(run: Summary, at_most_s: float) -> str:
    return f"the loaders stall now and then, which may have cost the ranks up to {duration(at_most_s)}"


def low_utilization(run: Summary, util_pct: float, steps_are_long: bool) -> str:
    when = (
        "at the ends of long steps"
        if steps_are_long
        else "too seldom, or just after an epoch's start or a pause"
    )
    return f"utilization was only {util_pct:.0f}%, but was read {when}"


def unfinished_ranks(run: Summary, ranks: int) -> str:
    return f"{count(ranks, 'rank')} had not finished when rank zero did"


def ranks_wait(run: Summary, wait_ms: float, starved_s: float) -> str:
    short = f", and waited {duration(starved_s)} for a free core" if starved_s >= 0.1 else ""
    return f"ranks wait for each other for {millis(wait_ms)} of a step{short}"


def seen(run: Summary, compute: float, util_pct: float | None, is_gpu_bound: bool) -> str:
    parts = "Forward, backward and the optimizer fill" if run.stage == "fit" else "Forward fills"
    filled = f"{parts} {compute:.0%} of the step"
    if is_gpu_bound:
        return f"The GPU was the limit: it was busy {util_pct:.0f}% of the time. {filled}."
    if run.clock != "device":
        return f"{filled}, on the CPU."
    busy = (
        "its utilization was not read in steady steps"
        if util_pct is None
        else f"it was busy {util_pct:.0f}% of the time"
    )
    return f"{filled} on the GPU's clock, and {busy}."
