"""The fields of Kineto's JSON that we use. msgspec checks their types, and skips all others."""

from typing import Annotated

from msgspec import Meta, Raw, Struct, field

Microseconds = Annotated[float, Meta(gt=-1e20, lt=1e20)]
"""The bounds keep every sum finite."""
ThreadId = int | str | None


class EventArguments(Struct, frozen=True, gc=False):
    correlation: int | None = None
    """Joins a launch call to its GPU work."""
    operator_id: float | None = field(default=None, name="External id")
    """A float, so that an id of any size fits in an array."""
    operator_id_of_2021: float | None = field(default=None, name="external id")
    call_stack: str | None = field(default=None, name="Call stack")
    group_name: str | int | None = field(default=None, name="Process Group Name")
    group_ranks: Raw = field(default=Raw(), name="Process Group Ranks")


class Event(Struct, gc=False):
    phase: str = field(name="ph")
    """We use only events of phase "X", which have a start and a duration."""
    category: str | None = field(default=None, name="cat")
    name: str = ""
    process: ThreadId = field(default=None, name="pid")
    thread: ThreadId = field(default=None, name="tid")
    start: Microseconds | None = field(default=None, name="ts")
    duration: Microseconds | None = field(default=None, name="dur")
    arguments: EventArguments | None = field(default=None, name="args")


class Piece(Struct, gc=False):
    """A whole trace, or a part of one that has been closed to look like a whole."""

    events: list[Event] | None = field(default=None, name="traceEvents")
    # These are decoded apart, since a fault in one should not cost the whole trace.
    devices: Raw = field(default=Raw(), name="deviceProperties")
    job: Raw = field(default=Raw(), name="distributedInfo")
    version: Raw = field(default=Raw(), name="schemaVersion")


class Device(Struct, frozen=True):
    id: int | None = None
    name: str = ""
    compute_major: int = field(default=0, name="computeMajor")


class TraceJob(Struct, frozen=True):
    rank: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    world_size: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
