"""What is kept of a trace's events. All times are in microseconds, on the trace's own clock."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import TypeVar

import msgspec

from lightning_gpustats._traces import names
from lightning_gpustats._traces.errors import NotATrace, UnreadableTrace
from lightning_gpustats._traces.overhang import Overhang
from lightning_gpustats._traces.pieces import NOT_A_TRACE
from lightning_gpustats._traces.schema import Device, Event, EventArguments, Piece, ThreadId, TraceJob
from lightning_gpustats._traces.spans import Spans
from lightning_gpustats._util.frames import Line
from lightning_gpustats._util.units import MIB

T = TypeVar("T")

MAX_EVENTS = 25_000_000
"""Of those that are kept. A real trace reaches the limit on its size first."""
MAX_THREADS = 10_000
_NO_ARGUMENTS = EventArguments()
_NO_ID = -1.0


class ActivityKind(Enum):
    KERNEL = auto()
    COLLECTIVE = auto()
    COPY = auto()
    MEMSET = auto()


class ApiCall(msgspec.Struct, gc=False):
    """One call of the CUDA or HIP API."""

    name: str
    start: float
    end: float
    thread: ThreadId
    correlation: int | None

    @property
    def middle(self) -> float:
        """The time halfway through it.

        Where times are whole microseconds, the start or the end may also belong to a neighbour.
        """
        return (self.start + self.end) / 2


class Activity(msgspec.Struct, gc=False):
    """One piece of work on the GPU."""

    kind: ActivityKind
    name: str
    start: float
    end: float
    duration: float
    """As the trace gives it. The difference of two large times would be rounded."""
    correlation: int | None
    operator_id: float | None
    device: ThreadId
    group: str = ""
    """A collective's process group, where the trace names it."""
    launch: ApiCall | None = None


class Thread:
    """What one thread of the host did."""

    def __init__(self) -> None:
        self.operators = Spans[str]()
        self.operator_ids = array("d")
        self.annotations = Spans[str]()
        self.torch_modules = Spans[str]()
        self.lightning_modules = Spans[str]()
        self.lines = Spans[Line]()

    @property
    def modules(self) -> Spans[str]:
        """The spans of the modules.

        Lightning's marks are preferred, since they have the modules' own names.
        """
        return self.lightning_modules or self.torch_modules


class Recording:
    """One file's events, sorted by what they are."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        """Gathers the events of these pieces, or raises UnreadableTrace."""
        self.activities: list[Activity] = []
        self.calls: list[ApiCall] = []
        self.threads = defaultdict[ThreadId, Thread](Thread)
        self.devices: list[Device] = []
        self.job = TraceJob()
        self.impossible_events = 0
        """Those that end before they start."""
        self._event_count = 0
        self._overhang = Overhang()
        self._names: dict[str, str] = {}

        has_version = False
        for piece in pieces:
            self._add_events(piece.events or [])
            self.devices = _detail(piece.devices, list[Device]) or self.devices
            self.job = _detail(piece.job, TraceJob) or self.job
            has_version = has_version or bool(piece.version)
            if self._event_count > MAX_EVENTS:
                raise UnreadableTrace(f"it has over {MAX_EVENTS:,} events; record fewer steps")
            if len(self.threads) > MAX_THREADS:
                raise UnreadableTrace(f"it has over {MAX_THREADS:,} threads, which no real trace does")
        self.absurd = self._overhang.absurd()
        if self.absurd:
            self.activities = [each for each in self.activities if each.end < self.absurd.end]
        self.call_names = {call.name for call in self.calls}
        if not self._event_count and not has_version:  # Such as a trace of a browser, or of JAX.
            raise NotATrace(NOT_A_TRACE)

    def _add_events(self, events: list[Event]) -> None:
        for event in events:
            add = _ADDERS.get(event.category)
            if add is None or event.phase != "X":
                continue
            if event.start is None or event.duration is None:
                raise UnreadableTrace(f"the time of one of its events is not a number ({event.name[:60]})")
            self._event_count += 1
            if event.duration < 0:
                self.impossible_events += 1
                continue
            end = event.start + event.duration
            activities = len(self.activities)
            add(self, event, event.start, end)
            if event.category != "python_function":  # A frame may stay open after the recording.
                self._overhang.add(event.name, event.start, end, len(self.activities) > activities)

    def _shared(self, name: str) -> str:
        """Returns the one copy of a name that serves all the events that have it."""
        return self._names.setdefault(name, name)

    def _add_operator(self, event: Event, start: float, end: float) -> None:
        if event.name.startswith(names.ANNOTATIONS):
            self._add_annotation(event, start, end)
            return
        arguments = event.arguments or _NO_ARGUMENTS
        thread = self.threads[event.thread]
        thread.operators.add(start, end, self._shared(event.name))
        thread.operator_ids.append(arguments.operator_id or _NO_ID)
        if arguments.call_stack and (line := names.line_of_stack(arguments.call_stack)):
            thread.lines.add(start, end, line)

    def _add_annotation(self, event: Event, start: float, end: float) -> None:
        thread = self.threads[event.thread]
        if module := names.module_of(event.name):
            thread.lightning_modules.add(start, end, module)
        else:
            thread.annotations.add(start, end, self._shared(event.name))

    def _add_frame(self, event: Event, start: float, end: float) -> None:
        if line := names.line_of(event.name):
            self.threads[event.thread].lines.add(start, end, line)
        elif module := names.module_of(event.name):
            self.threads[event.thread].torch_modules.add(start, end, module)

    def _add_call(self, event: Event, start: float, end: float) -> None:
        correlation = (event.arguments or _NO_ARGUMENTS).correlation
        self.calls.append(ApiCall(self._shared(event.name), start, end, event.thread, correlation))

    def _add_kernel(self, event: Event, start: float, end: float) -> None:
        kind = ActivityKind.KERNEL
        if names.is_collective(event.name):
            kind = ActivityKind.COLLECTIVE
        elif names.is_copy_kernel(event.name):
            kind = ActivityKind.COPY
        self._add_activity(kind, event, start, end)

    def _add_copy(self, event: Event, start: float, end: float) -> None:
        self._add_activity(ActivityKind.COPY, event, start, end)

    def _add_memset(self, event: Event, start: float, end: float) -> None:
        self._add_activity(ActivityKind.MEMSET, event, start, end)

    def _add_activity(self, kind: ActivityKind, event: Event, start: float, end: float) -> None:
        arguments = event.arguments or _NO_ARGUMENTS
        activity = Activity(
            kind=kind,
            name=self._shared(event.name),
            start=start,
            end=end,
            duration=event.duration or 0.0,
            correlation=arguments.correlation,
            operator_id=arguments.operator_id or arguments.operator_id_of_2021,
            device=event.process,
        )
        if kind is ActivityKind.COLLECTIVE:
            activity.group = self._shared(f"{arguments.group_name} {bytes(arguments.group_ranks)!r}")
        self.activities.append(activity)


# The names with capitals are those of 2021. ROCm uses CUDA's.
_ADDERS: dict[str | None, Callable[[Recording, Event, float, float], None]] = {
    "cpu_op": Recording._add_operator,
    "Operator": Recording._add_operator,
    "user_annotation": Recording._add_annotation,
    "python_function": Recording._add_frame,
    "cuda_runtime": Recording._add_call,
    "cuda_driver": Recording._add_call,
    "Runtime": Recording._add_call,
    "kernel": Recording._add_kernel,
    "Kernel": Recording._add_kernel,
    "gpu_memcpy": Recording._add_copy,
    "Memcpy": Recording._add_copy,
    "gpu_memset": Recording._add_memset,
    "Memset": Recording._add_memset,
}


def _detail(text: msgspec.Raw, kind: type[T]) -> T | None:
    """Returns a fact about the machine or the job. One that is absent, odd or huge is left out."""
    if not 0 < len(text) < 4 * MIB:
        return None
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
