"""Rules: pure functions from a summary to a finding or None, each with its thresholds beside it."""

from dataclasses import replace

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
# Worth a warning while the run goes on. A lost card has had one from the rank that lost it.
_URGENT = (
    device.gpu_unsupported,
    device.ecc_errors,
    device.gpu_not_used,
    memory.memory_growth,
    device.thermal_throttling,
)


def judge(summary: Summary) -> Summary:
    """The summary with its findings and verdict."""
    grave = [finding for rule in _GRAVE if (finding := rule(summary))]
    costly = [finding for rule in _COSTLY if (finding := rule(summary))]
    findings = (*grave, *sorted(costly, key=lambda finding: -(finding.lost_s or 0.0)))
    doubt = pace.doubt(summary) or pace.unexplained(summary) or ranks.doubt(summary) or device.doubt(summary)
    verdict = findings[0].code if findings else f"{UNDECIDED}: {doubt}" if doubt else HEALTHY
    return replace(summary, findings=findings, verdict=verdict)


def urgent(summary: Summary) -> list[Finding]:
    return [finding for rule in _URGENT if (finding := rule(summary))]
