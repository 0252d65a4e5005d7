"""The table of rules, and the verdict that they give. A new diagnosis is added here."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from lightning_gpustats._analysis import wording
from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.rules import device, history, memory, pace, pauses, ranks
from lightning_gpustats._records.summary import Finding, Summary

HEALTHY = "no bottleneck found"
UNDECIDED = "not enough to tell"

# Gravest first. These outrank any loss of time.
_GRAVE = (
    memory.out_of_memory,
    device.gpu_unsupported,
    device.gpu_lost,
    history.hang,
    device.ecc_errors,
    device.gpu_not_used,
    pace.unsaved_progress,
    memory.memory_growth,
    device.thermal_throttling,
    device.gpu_shared,
    device.power_throttling,
    pauses.debug_mode,
)
# Most specific first, since each is told what those before it explain. They are shown by their cost.
_COSTLY = (
    pauses.recompiling,
    pauses.garbage_collection,
    pauses.metrics_heavy,
    history.stalls,
    ranks.straggler,
    history.slowdown,
    ranks.communication_bound,
    ranks.uneven_ranks,
    pace.input_bound,
    pace.transfer_bound,
    pace.callback_heavy,
    pace.validation_heavy,
    pace.checkpoint_heavy,
    pace.slow_start,
    device.gpu_underused,
)
# Why a run without findings may still not be called healthy.
_DOUBTS = (pace.doubt, pace.starved_loader, pace.unexplained, ranks.doubt, device.doubt)
_URGENT = ("gpu_unsupported", "gpu_fault", "gpu_not_used", "memory_growth", "thermal_throttling", "slowdown")


def judge(run: Summary, guard: Callable[[], AbstractContextManager[None]] = nullcontext) -> Summary:
    """The summary with its findings and verdict. Under a `guard`, one rule's bug spares the rest."""
    grave, costly, explained = [], [], defaultdict[str, float](float)
    for rule in _GRAVE:
        with guard():
            grave += [_in_words(run, found)] if (found := rule(run)) else []
    for later_rule in () if run.hang else _COSTLY:  # A hang's time would swamp every share.
        with guard():
            if found := later_rule(run, dict(explained)):
                costly += [_in_words(run, found)] if found.is_shown else []
                for label, seconds in found.explains.items():
                    explained[label] += seconds
    if findings := (*grave, *sorted(costly, key=lambda finding: -(finding.lost_s or 0.0))):
        return replace(run, findings=findings, verdict=findings[0].code)
    with guard():
        if doubt := next(filter(None, (rule(run) for rule in _DOUBTS)), None):
            verdict = f"{UNDECIDED}: {wording.remark(run, doubt)}"
            return replace(run, findings=(), verdict=verdict, seen_where=doubt.where)
        seen = device.seen(run)
        return replace(
            run, findings=(), verdict=HEALTHY, seen=wording.remark(run, seen), seen_where=seen.where
        )
    return replace(run, findings=(), verdict=UNDECIDED)


def _in_words(run: Summary, found: Diagnosis) -> Finding:
    evidence, advice = wording.finding(run, found)
    return Finding(
        found.code, evidence, advice, found.lost_s, found.rank, found.phase, found.step, found.where
    )


def is_urgent(finding: Finding) -> bool:
    """Whether it is worth a warning while the run goes on. A lost card has had one from its own rank."""
    return finding.code in _URGENT and not finding.evidence.startswith(wording.device.LOST)
