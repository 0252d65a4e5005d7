"""The lines of code at which sampled stacks stood."""

from dataclasses import dataclass, field

# Activities: what a sampled stack was doing, whatever its line.
METRIC = "metric:"
"""Is followed by the call, as in "metric:auroc.compute()"."""
LOADER = "loader:"
"""Is followed by an index into `Rank.loaders`."""
SAMPLER = "sampler"
SYNC_DIST = "sync_dist"
IN_METRICS = (METRIC, SYNC_DIST)
COLLECTIVE = "collective"
COMMUNICATION_HOOK = "communication hook"
"""The function through which DDP sends the gradients."""
COMPILE = "compile"
HYPERPARAMETERS = "hyperparameters"
RESTORE = "restore"
SANITY_CHECK = "sanity check"
GC_COLLECT = "gc.collect"
FREES_CACHE = "empty_cache"
OUTSIDE_TORCH = "outside torch"
"""Plain Python, or a library that does not use torch. Only a stack with none of the others has it."""
UNCALLED_BY_MODEL = "outside modules"
"""An operation that no model has called, and that one of these puts in doubt:

- It runs in a hook of backward.
- Forward is not marked, so it may make a batch.
- It may be NumPy's.
"""

# Known calls: what a line was seen inside, whatever its activity.
COMPRESSION = "compression"
DECODING_IMAGES = "decoding images"
FORMATTING = "formatting arrays"
MAKING_A_TENSOR = "torch.tensor"
PARSING_JSON = "parsing JSON"
RANDOM_CHOICE = "numpy.random.choice"
WRITING_CSV_OR_JSON = "writing CSV or JSON"

TRAINING_THREAD = "training thread"


@dataclass(frozen=True)
class Hotspot:
    """Time at one line of code. With no `file`, at lines that are torch's, or were too many to keep."""

    label: str
    activity: str = ""
    file: str = ""
    line: int = 0
    function: str = ""
    seconds: float = 0.0
    samples: int = 0
    kind: str = ""
    """Only in the reports of 0.3.0."""
    is_in_stall: bool = False
    is_approximate: bool = False
    """As in `Place`."""
    call: str = ""
    """The known call that the line was inside, if any."""


@dataclass(frozen=True)
class Call:
    """One node of the tree of call paths. A root is a thread, and the training thread's hold its phases."""

    parent: int | None
    """A place in the same tuple, before this one."""
    seconds: float
    """With those of its children. For the training thread its wall time, and for another its CPU time."""
    function: str = ""
    """Or the phase, which has no file."""
    file: str = ""
    line: int = 0
    thread: str = ""


@dataclass(frozen=True, kw_only=True)
class StacksOfRun:
    call_paths: tuple[Call, ...] = ()
    """Rank zero's, from the run's start to its end."""


@dataclass(frozen=True, kw_only=True)
class StacksOfRank:
    hotspots: tuple[Hotspot, ...] = ()
    burst_s: float = 0.0
    """The time that one burst of samples stands for, as a mean over the time after warm-up. 0 if unknown."""
    waiting_hotspots: tuple[Hotspot, ...] = ()
    """Where the host stood while the GPU worked."""
    idle_hotspots: tuple[Hotspot, ...] = ()
    """Only in the reports of 0.3.0."""
    leads_ms: dict[str, float] = field(default_factory=dict)
    """By phase, how far the host is ahead of the GPU at its end."""
    host_phases_ms: dict[str, float] = field(default_factory=dict)
    """By phase, the host's own time in a step."""
    covered_phases_ms: dict[str, float] = field(default_factory=dict)
    """By phase, the part of a step in which the GPU cannot have waited for the host."""
    hooks_gpu_ms: float = 0.0
    """Of a step, what callbacks and hooks took on the GPU beyond their time on the host."""
    growth_hotspots: tuple[Hotspot, ...] = ()
    """What recent steps took beyond early ones."""
    stall_hotspots: tuple[Hotspot, ...] = ()
    metric_options: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By metric, the arguments that it has and that stand at their costly value."""
