"""What `lightning-gpustats ask` and a live job tell each other, through the run's folder."""

from dataclasses import dataclass

from lightning_gpustats._records.findings import Place

MOST_REQUEST_BYTES = 1024
MOST_TRACE_STEPS = 20
LEAST_S_BETWEEN_REQUESTS = 1.0
LEAST_S_BETWEEN_TRACES = 30.0
STALE_AFTER_S = 60.0
LONGEST_TRACE_S = 600.0
"""For its steps to come and pass."""

# How far a rank has come with a trace.
WAITING = "waiting"
RECORDING = "recording"
SAVING = "saving"
SAVED = "saved"
REFUSED = "refused"


@dataclass(frozen=True)
class Request:
    id: str
    """32 hexadecimal digits."""
    run_id: str
    trace_steps: int = 0


@dataclass(frozen=True)
class Question:
    """A request, as rank zero passes it on."""

    id: str
    trace_steps: int = 0
    after_steps: int = 0
    """The trace begins once so many are done, which is the same step on every rank."""
    folder: str = ""


@dataclass(frozen=True)
class ThreadStack:
    thread: str
    stack: tuple[Place, ...]
    """Innermost first."""
    blamed: Place | None = None


@dataclass(frozen=True)
class CardNow:
    uuid: str
    util_pct: float | None = None
    mem_used_mib: float | None = None


@dataclass(frozen=True)
class TraceState:
    state: str
    why_not: str = ""


@dataclass(frozen=True)
class RankAnswer:
    rank: int
    step: int | None = None
    """The one under way, on the loggers' axis."""
    phase: str | None = None
    still_s: float | None = None
    """For how long it has made no progress, where that is unusual."""
    threads: tuple[ThreadStack, ...] = ()
    """The training thread comes first."""
    gpus: tuple[CardNow, ...] = ()
    trace: TraceState | None = None


@dataclass(frozen=True)
class Answer:
    world_size: int
    ranks: tuple[RankAnswer, ...] = ()
    refusal: str = ""
    """Why no trace is recorded, where rank zero has decided that."""


def trace_name(request_id: str, rank: int) -> str:
    return f"gpustats-{request_id[:12]}.rank{rank}.trace.json.gz"


def is_under_way(answer: Answer) -> bool:
    """Tells whether some rank has yet to finish its trace."""
    return any(rank.trace and rank.trace.state not in (SAVED, REFUSED) for rank in answer.ranks)
