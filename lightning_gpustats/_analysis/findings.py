"""The table of rules, and the verdict that they give. A new diagnosis is added here."""

from dataclasses import replace

from lightning_gpustats._analysis import wording
from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.rules import device, memory, pace, ranks
from lightning_gpustats._records.summary import Finding, Summary

HEALTHY = "no bottleneck found"
UNDECIDED = "not enough to tell"

# Gravest first. These outrank any loss of time.
_GRAVE = (
    memory.out_of_memory,
    device.gpu_unsupported,
    device.gpu_lost,
    device.ecc_errors,
    device.gpu_not_used,
    pace.unsaved_progress,
    memory.memory_growth,
    device.thermal_throttling,
    device.gpu_shared,
    device.power_throttling,
)
# Ranked by the time that they cost.
_COSTLY = (
    ranks.straggler,
    pace.input_bound,
    pace.transfer_bound,
    pace.validation_heavy,
    pace.checkpoint_heavy,
    pace.callback_heavy,
    pace.slow_start,
    device.gpu_underused,
)
# Why a run without findings may still not be called healthy.
_DOUBTS = (pace.doubt, pace.unexplained, ranks.doubt, device.doubt)
_URGENT = ("gpu_unsupported", "gpu_fault", "gpu_not_used", "memory_growth", "thermal_throttling")


def judge(run: Summary) -> Summary:
    """The summary with its findings and verdict."""
    grave = [found for rule in _GRAVE if (found := rule(run))]
    costly = sorted(
        (found for rule in _COSTLY if (found := rule(run))), key=lambda found: -(found.lost_s or 0.0)
    )
    findings = tuple(_in_words(run, found) for found in (*grave, *costly))
    doubt = next(filter(None, (rule(run) for rule in _DOUBTS)), None)
    verdict = f"{UNDECIDED}: {wording.doubt(run, doubt)}" if doubt else HEALTHY
    return replace(run, findings=findings, verdict=findings[0].code if findings else verdict)


def _in_words(run: Summary, found: Diagnosis) -> Finding:
    evidence, advice = wording.finding(run, found)
    return Finding(
        found.code, evidence, advice, found.lost_s, found.rank, found.phase, found.step, found.where
    )


def is_urgent(finding: Finding) -> bool:
    """Whether it is worth a warning while the run goes on. A lost card has had one from its own rank."""
    return finding.code in _URGENT and not finding.evidence.startswith(wording.device.LOST)
