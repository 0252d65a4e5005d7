"""Every moment of a run has one label: a line of the budget, perhaps with a detail, as in "other/Timer"."""

PHASES = ("data", "transfer", "forward", "backward", "optimizer", "rank_wait", "other")
BUDGET = ("warmup", *PHASES[:-1], "validation", "checkpoint", "other")
COMPUTE = ("forward", "backward", "optimizer")

WARMUP, VALIDATION, CHECKPOINT, OTHER = "warmup", "validation", "checkpoint", "other"
OUTSIDE_STEPS = (WARMUP, VALIDATION, CHECKPOINT)
RESTART = "data/restart"
"""Starting a loader, with its first batch."""
BACKWARD_WAIT = "backward/wait"
OWN_CALLS = "other/GPUStatsMonitor"
"""Calls of a logger that nobody but the monitor would have made."""
_UNDIVIDED = frozenset((WARMUP, CHECKPOINT, OWN_CALLS))


def line_of(label: str) -> str:
    return label.partition("/")[0]


def nested(present: str, label: str) -> str:
    """What `label` becomes when it is entered during `present`."""
    if present.startswith(VALIDATION) and label != CHECKPOINT:
        return f"{VALIDATION}/{label}" if label.startswith(("data", "other/")) else VALIDATION
    return present if present in _UNDIVIDED else label
