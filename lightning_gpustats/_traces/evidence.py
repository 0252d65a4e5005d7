"""Reduces one file's events to its figures, and to what the rules need. The events can then be freed."""

from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import NamedTuple

from lightning_gpustats._records.trace import TraceRank
from lightning_gpustats._traces import blame, costs, gaps, missing, names, patterns, start
from lightning_gpustats._traces.blame import Blame
from lightning_gpustats._traces.costs import as_ms
from lightning_gpustats._traces.marks import TraceMarks
from lightning_gpustats._traces.missing import Missing
from lightning_gpustats._traces.overhang import AbsurdEvent
from lightning_gpustats._traces.recording import ActivityKind, Recording
from lightning_gpustats._traces.schema import Device, TraceJob
from lightning_gpustats._traces.start import Start
from lightning_gpustats._traces.work import Work


class Collective(NamedTuple):
    name: str
    group: str
    end_ms: float
    duration_ms: float
    exposed_ms: float
    """The part of it during which no compute ran."""


@dataclass(frozen=True)
class Evidence:
    figures: TraceRank
    job: TraceJob
    device: Device
    device_count: int
    """How many GPUs did the work."""
    step_names: tuple[str, ...]
    host_names: frozenset[str]
    """Of all annotations and operators on the training threads."""
    kernel_count: int
    uses_graphs: bool
    earlier_count: int
    impossible_count: int
    absurd: AbsurdEvent | None
    idle: dict[str, Blame]
    transfers_ms: dict[str, float]
    collectives: list[Collective]
    steps_ms: float
    """The host's time in the marked steps."""
    loader_ms: float
    """The host's time in the loader, whether or not the GPU was idle."""
    missing: Missing
    start: Start
    savings: patterns.Savings

    def share(self, ms: float | None) -> float:
        """Returns its share of the total time, from 0 to 1."""
        return (ms or 0.0) / (self.figures.total_ms or inf)

    def idle_from(self, cause: str) -> Blame:
        return self.idle.get(cause, Blame())


def gather(recording: Recording, path: Path, place: int) -> Evidence:
    """Measures one file. `place` stands in for the rank of a file that states none."""
    work = Work(recording)
    marks = TraceMarks(recording, work)
    idle_gaps = list(gaps.find(recording, work, marks))
    idle = blame.by_cause(idle_gaps, recording)
    launchers = costs.operator_of_each(recording, work)
    device = _device(recording, work)
    figures = TraceRank(
        rank=place if recording.job.rank is None else recording.job.rank,
        file=str(path),
        gpu=device.name or None,
        steps=len(marks.steps) or None,
        total_ms=_if_any(work, work.total),
        compute_ms=_if_any(work, work.compute.length),
        communication_ms=_if_any(work, work.communication),
        copy_ms=_if_any(work, work.copying),
        idle_ms=_if_any(work, work.idle),
        idle_by_cause_ms={cause: each.ms for cause, each in idle.items()},
        hidden_communication_pct=_hidden_pct(work),
        without_operator_ms=_if_any(work, costs.without_operator(work, launchers)),
        phases=costs.phases(marks, work, idle_gaps),
        operators=costs.operators(work, launchers),
        kernels=costs.kernels(work),
        modules=costs.modules(recording, work),
        lines=costs.lines(recording, work),
        cpu_operators=() if work.kernels else costs.cpu_operators(recording),
    )
    return Evidence(
        figures=figures,
        job=recording.job,
        device=device,
        device_count=len({kernel.device for kernel in work.kernels}),
        step_names=tuple(marks.steps.labels),
        host_names=_host_names(marks),
        kernel_count=len(work.kernels),
        uses_graphs=any(map(names.is_graph_launch, recording.call_names)),
        earlier_count=len(work.earlier),
        impossible_count=recording.impossible_events + work.impossible_count,
        absurd=recording.absurd,
        idle=idle,
        transfers_ms={name: as_ms(time) for name, time in work.transfers().items()},
        collectives=_collectives(work),
        steps_ms=as_ms(sum(marks.steps.own_times().values())),
        loader_ms=as_ms(marks.loader_time.length),
        missing=missing.measure(recording, work, idle_gaps),
        start=start.measure(work, marks, idle_gaps),
        savings=patterns.measure(work, marks, launchers),
    )


def _if_any(work: Work, microseconds: float) -> float | None:
    return as_ms(microseconds) if work.activities else None


def _hidden_pct(work: Work) -> float | None:
    if not work.collectives.length:
        return None
    return round(100 * max(0.0, 1 - work.communication / work.collectives.length), 2)


def _device(recording: Recording, work: Work) -> Device:
    """Returns the card that did the work.

    ROCm numbers the devices of its events in another way. There, a name is given if all cards share it.
    """
    if not work.activities:
        return Device()
    by_id = {str(device.id): device for device in recording.devices}
    if device := by_id.get(str(work.activities[0].device)):
        return device
    if len({device.name for device in recording.devices}) == 1:
        return recording.devices[0]
    return Device()


def _host_names(marks: TraceMarks) -> frozenset[str]:
    found: set[str] = set()
    for thread in marks.threads:
        found.update(thread.annotations.labels, thread.operators.labels)
    return frozenset(found)


def _collectives(work: Work) -> list[Collective]:
    found = []
    for each in work.kernels:
        if each.kind is ActivityKind.COLLECTIVE:
            exposed = max(0.0, each.duration - work.compute.within(each.start, each.end))
            end_ms = each.end / 1000
            found.append(Collective(each.name, each.group, end_ms, as_ms(each.duration), as_ms(exposed)))
    return found
