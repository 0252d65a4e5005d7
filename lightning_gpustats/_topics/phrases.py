"""Phrases that several findings and outputs share."""

import re
from collections.abc import Mapping

from lightning_gpustats._records import resources
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.labels import CHECKPOINT, VALIDATION
from lightning_gpustats._records.lineage import Unsaved
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics.accounting import share
from lightning_gpustats._topics.headroom import batch_that_fits
from lightning_gpustats._util.units import count, duration, memory, millis

LEAST_SHOWN_MIB = 0.5
CURE_FOR_HOST_WORK = (
    "Make that line cheaper. If training does not depend on it, drop it or run it less often. If it needs "
    "only the batch, move that work into the DataLoader's workers."
)
FOR_A_RECURRENCE = " If each turn needs the last, use a fused layer such as nn.GRU, or compile it."
_INSTALLED = re.compile(r"(?:site|dist)-packages[\\/]")

RESOURCES = {
    resources.GPU_MEMORY: "GPU memory",
    resources.HOST_MEMORY: "host memory",
    resources.WORKERS_MEMORY: "workers' memory",
    resources.OPEN_FILES: "open files",
    resources.THREADS: "threads",
}


def resource(name: str, level: resources.Resource) -> str:
    """Words its course, as in "host memory rose from 357 MiB to 2.3 GiB of 23.4 GiB in validation"."""
    show = memory if name.endswith("_mib") else "{:,.0f}".format
    text = f"{RESOURCES[name]} rose from {show(level.first)} to {show(level.peak)}"
    if level.limit:
        text += f" of {show(level.limit)}"
    if level.peak_phase in (VALIDATION, CHECKPOINT):
        text += f" in {level.peak_phase}"
    if level.limit and level.is_near_limit and level.peak < resources.NEAR_LIMIT * level.limit:
        text += f" ({level.fullest_share:.0%} of that was in use in all)"
    if level.last < (level.first + level.peak) / 2:
        text += f" and fell to {show(level.last)}"
    return text


def cost(run: Summary, seconds: float) -> str:
    return f"{share(run, seconds):.0%} of the time after warm-up"


def of_each_step(run: Summary, seconds: float) -> str:
    own = run.rank_zero
    return f"{millis(1000 * seconds / max(own.steady_steps, 1))} of each {millis(own.step_ms)} step"


def quote(run: Summary, *names: str) -> str:
    """Returns those of the settings that are known, as in "batch_size=32, pin_memory=True"."""
    return ", ".join(f"{name}={run.settings[name]}" for name in names if run.settings.get(name) is not None)


def now(setting: object) -> str:
    """Words a setting's value, as in " (now 4)". Empty where it is not known."""
    return "" if setting in (None, "") else f" (now {setting})"


def saving(seconds: float | None) -> str:
    """Returns a sentence with a leading space. Empty where the evidence does not tell."""
    return f" That should save about {duration(seconds)}." if seconds else ""


def place(at: Place, *, with_rank: bool = False) -> str:
    """Words a place, as in "train.py:12 in load (rank 3, in 4 workers)"."""
    notes = ["or just before"] if at.is_approximate else []
    if with_rank and at.rank is not None:
        notes.append(f"rank {at.rank}")
    if at.workers:
        notes.append(f"in {count(at.workers, 'worker')}")
    text = f"{_from_package(at.file)}:{at.line} in {at.function}"
    return f"{text} ({', '.join(notes)})" if notes else text


def _from_package(file: str) -> str:
    """Returns a library's file from the name of its package on."""
    return _INSTALLED.split(file)[-1]


def is_in_library(at: Place) -> bool:
    return bool(_INSTALLED.search(at.file))


def unsaved_work(work: Unsaved) -> str:
    return f"{count(work.steps, 'step')} and {duration(work.wall_s)}"


def suggest_trace(run: Summary) -> str:
    """Returns a sentence with a leading space, for where only the kernels could tell more."""
    return "" if run.trace else " To see its kernels, set trace_steps=3."


def memory_uses(uses: Mapping[str, float]) -> str:
    """Words what memory is for, as in "weights 475 MiB, gradients 475 MiB"."""
    return ", ".join(f"{name} {memory(mib)}" for name, mib in uses.items())


def larger_batch(run: Summary) -> str:
    """Returns a sentence with a leading space on how large a batch would fit.

    Empty where that is not known.
    """
    size = batch_that_fits(run)
    return f" Up to about {size:,} should fit in memory." if size else ""
