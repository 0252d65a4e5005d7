"""Every moment of a run has one label: a line of the budget, perhaps with a detail, as in "other/Timer"."""

import functools

WARMUP = "warmup"
VALIDATION = "validation"
CHECKPOINT = "checkpoint"
OTHER = "other"

COMPUTE = ("forward", "backward", "optimizer")
PHASES = ("data", "transfer", *COMPUTE, "rank_wait", OTHER)
"""The parts of a step."""
OUTSIDE_STEPS = (WARMUP, VALIDATION, CHECKPOINT)
BUDGET = (WARMUP, "data", "transfer", *COMPUTE, "rank_wait", VALIDATION, CHECKPOINT, OTHER)
"""The lines that a run's wall time is split into."""

RESTART = "data/restart"
"""Starting a loader, with its first batch."""
BACKWARD_WAIT = "backward/wait"
"""Waiting for the gradients of other ranks."""
OWN_CALLS = "other/GPUStatsMonitor"
"""Calls of a logger that nobody but the monitor would have made."""
MEASURING = "warmup/measuring"
"""Steps that the monitor has slowed to look closer, and its work around them."""
SUSPENDED = "other/suspended"
"""The whole process stood still, as after Ctrl-Z."""

UNSPLIT = "other/unsplit"
"""A GPU's work in a light step that was unlike the others, so that its phase is not known."""

PAUSES = frozenset((RESTART, *OUTSIDE_STEPS))
"""The labels that interrupt the steady steps."""
_UNDIVIDED = frozenset((WARMUP, CHECKPOINT, OWN_CALLS))


@functools.lru_cache(maxsize=1024)
def line_of(label: str) -> str:
    """Returns the label's line of the budget."""
    return label.partition("/")[0]


@functools.lru_cache(maxsize=1024)
def hook_of(label: str) -> str:
    """Returns the callback, logger or hook that a label names, as in "other/Timer".

    Empty if it names none.
    """
    return "" if label in (SUSPENDED, UNSPLIT) else label.partition(f"{OTHER}/")[2]


def phase_of(label: str) -> str | None:
    """Returns the line of the budget to tell the user of. None where the phase is not known."""
    return None if label == UNSPLIT else line_of(label)


def nested(present: str, label: str) -> str:
    """Returns what `label` becomes when it is entered during `present`."""
    if label == MEASURING:
        return label
    if present.startswith(VALIDATION) and label != CHECKPOINT:
        keeps_its_name = label.startswith(("data", f"{OTHER}/"))
        return f"{VALIDATION}/{label}" if keeps_its_name else VALIDATION
    if present in _UNDIVIDED:
        return present
    return label
