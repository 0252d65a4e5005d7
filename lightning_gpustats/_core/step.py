"""Steps as they are read from the tape, and handed to the collectors."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpustats._core.totals import Sums
from lightning_gpustats._records.steps import Stall


class Step:
    """One step, with all its batches. One is made for every step, so most fields rest on their defaults."""

    number = 0
    """On the loggers' axis."""
    is_steady = False
    """Whether it came after warm-up, and all its marks could be read."""
    has_all_marks = True
    was_suspended = False
    is_measuring = False
    """Whether the monitor has slowed it, to look closer."""
    measuring_at_most_s = 0.0
    """The most that this can have added."""
    ended_at = 0.0
    """On the host's clock."""
    marks_before_end = 0
    """How many marks of its `StepBatch` came up to its end."""
    seconds: Sums
    """By label, on the device's clock."""
    total_s = 0.0
    doubt_s = 0.0
    """How much of that may have been given to the wrong label."""
    outside: Sums | None = None
    """By label, the validation, saving and warm-up that came since the step before."""
    counts: Sums | None = None
    batches = 0
    samples = 0.0
    elements: Sequence[float] = ()
    """As in `BatchSize`, summed over its batches."""
    data_so_far_s: tuple[float, ...] = ()
    """Under accumulation: its wait for data up to the end of each batch but the last."""
    stall: Stall | None = None


class StepBatch(NamedTuple):
    """What one reading of the tape brought. The labels, times and spans are one for each mark."""

    steps: list[Step]
    """Those that ended in it."""
    labels: Sequence[str]
    """The label that the mark ended."""
    times: Sequence[float]
    """When the host placed it."""
    spans: Sequence[float]
    """That label's seconds on the device."""
    gpu_began_at: float | None
    """When the GPU began the first of these spans, on the host's clock. None without a GPU."""
