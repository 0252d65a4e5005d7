"""The finding that a job died without a last report. Only a reader of its files can make it."""

from dataclasses import replace

from lightning_gpustats._records.endings import Heartbeat
from lightning_gpustats._records.findings import Finding
from lightning_gpustats._records.lineage import Unsaved
from lightning_gpustats._records.report import Summary
from lightning_gpustats._records.resources import HOST_MEMORY, NEAR_LIMIT, Resource
from lightning_gpustats._topics import phrases
from lightning_gpustats._util.units import clock_time, count, duration, memory, roughly

_ONLY_SILENT = "It has stopped writing. From here that may mean that it is dead, suspended or cut off."


def is_near_limit(beat: Heartbeat) -> bool:
    return bool(beat.host_limit_mib) and (beat.host_mib or 0.0) >= NEAR_LIMIT * (beat.host_limit_mib or 0.0)


def about_memory(beat: Heartbeat) -> str:
    """Words the memory in use, as in "host memory 61.0 GiB of 64.0 GiB, and climbing".

    Empty where it is not known.
    """
    if beat.host_mib is None or not beat.host_limit_mib:
        return ""
    text = f"host memory {memory(beat.host_mib)} of {memory(beat.host_limit_mib)}"
    return f"{text}, and climbing" if beat.is_memory_climbing else text


def as_killed(run: Summary, beat: Heartbeat | None, silent_s: float, *, is_sure: bool) -> Summary:
    """Returns the report of a killed run. `is_sure`: its process was seen to be gone, and not only silent."""
    steps = max(run.steps, beat.steps) if beat else run.steps
    unsaved = beat.unsaved if beat else run.unsaved
    last_seen = clock_time(beat.updated if beat else run.updated)
    evidence = "Its process is gone." if is_sure else _ONLY_SILENT
    evidence += f" It was last seen {roughly(silent_s)} ago"
    evidence += f" ({last_seen})" if last_seen else ""
    evidence += f", after {count(steps, 'step')}"
    evidence += f", in {beat.phase}." if beat and beat.phase else "."
    if beat and about_memory(beat):
        nearness = "near its limit" if is_near_limit(beat) else "not near its limit"
        evidence += f" Memory was {nearness}: {about_memory(beat)}."
    if own_memory := _memory_that_climbed(beat):
        evidence += f" Its own {phrases.resource(HOST_MEMORY, own_memory)}."
    evidence += _about_lost_work(unsaved)
    if beat:
        evidence += f" Up to {duration(beat.every_s)} of work after that was not seen."
    if steps > run.steps:
        evidence += f" The other figures are of its first {count(run.steps, 'step')}."
    finding = Finding(
        "killed",
        evidence,
        _advice(run, beat),
        lost_s=unsaved.wall_s if unsaved else None,
        phase=beat.phase if beat else None,
        step=beat.step if beat else None,
        where=(run.standstill.place,) if run.standstill and run.standstill.place and not run.hang else (),
    )
    # A job that hung was killed because it hung.
    hangs = [each for each in run.findings if each.code == "hang"]
    findings = (*hangs, finding, *(each for each in run.findings if each not in hangs))
    ranks = run.ranks
    if beat and beat.resources and ranks:
        ranks = (replace(ranks[0], resources=beat.resources), *ranks[1:])
    return replace(
        run,
        status="dead",
        is_status_sure=is_sure,
        verdict=findings[0].code,
        findings=findings,
        ranks=ranks,
        remaining_s=None,
        unsaved=unsaved,
        seen="",
        seen_where=(),
    )


def _about_lost_work(unsaved: Unsaved | None) -> str:
    if unsaved is None:
        return ""
    if unsaved.never_saved:
        return f" The monitor saw no checkpoint in its {phrases.unsaved_work(unsaved)}."
    at_step = "" if unsaved.last_saved_step is None else f", at step {unsaved.last_saved_step:,}"
    return f" It loses {phrases.unsaved_work(unsaved)} since its last checkpoint{at_step}."


def _memory_that_climbed(beat: Heartbeat | None) -> Resource | None:
    """Returns the host's memory where it had grown much, and was still high."""
    if beat is None or (level := beat.resources.get(HOST_MEMORY)) is None:
        return None
    has_climbed = level.surge or level.has_grown_much(HOST_MEMORY) or beat.is_memory_climbing
    return level if has_climbed and level.last > (level.first + level.peak) / 2 else None


def _advice(run: Summary, beat: Heartbeat | None) -> str:
    if run.hang:
        return "Cure the hang, which came first."
    if beat and (is_near_limit(beat) or _memory_that_climbed(beat)):
        advice = "Look for an OOM kill in dmesg or the scheduler's log."
        return f"{advice} {beat.cure_for_memory or 'Then use less memory, or ask for more.'}"
    return (
        "Read the job's log and dmesg, for a time limit, a preemption, an OOM kill, a lost node, or a crash "
        "in native code. PYTHONFAULTHANDLER=1 prints the stack of such a crash."
    )
