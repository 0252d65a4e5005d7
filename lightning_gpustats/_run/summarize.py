"""From one process's figures to the whole job's report."""

from dataclasses import replace

from lightning_gpustats._analysis import findings, spending
from lightning_gpustats._base.units import count
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records.job import SHORT_RUN_S
from lightning_gpustats._records.summary import Gpu, Summary
from lightning_gpustats._run.lineage import LineageRecorder


def status(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    # Lightning's SIGTERMException is a SystemExit, and Ray Tune pauses a trial with one.
    return "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"


def is_short(summary: Summary) -> bool:
    """Whether it is too slight to print."""
    return summary.stage != "fit" and summary.wall_s < SHORT_RUN_S and not summary.findings


def whole_job(own: Summary, context: Context, lineage: LineageRecorder) -> Summary:
    """With the other ranks' parts, where this is rank zero, and the verdict."""
    channel = context.channel
    others = [summary for _, summary in sorted(channel.summaries.items())]
    ranks = (*own.ranks, *(other.rank for other in others))
    gpus: dict[str, Gpu] = {}
    for gpu in (*own.gpus, *(gpu for other in others for gpu in other.gpus)):
        gpus.setdefault(gpu.uuid, replace(gpu, label=channel.labels.labels.get(gpu.uuid, gpu.uuid)))
    missing = channel.missing_ranks()
    gaps = [gap for rank in ranks for gap in rank.not_measured]
    if missing:
        listed = " ".join(map(str, missing[:5])) + (" ..." if len(missing) > 5 else "")
        gaps.insert(0, f"{count(len(missing), 'rank')} in full ({listed})")
    if gpus and own.clock == "device" and not any(gpu.util_readings for gpu in gpus.values()):
        gaps.append("utilization in steady steps")
    if len(ranks) > 1 and own.stage == "fit" and own.rank_zero.backward_wait_ms is None:
        gaps.append("a rank slow in backward (all-reduce hides it)")
    whole = replace(
        own,
        ranks=ranks,
        gpus=tuple(gpus.values()),
        missing_ranks=missing,
        not_measured=tuple(dict.fromkeys(gaps)),
    )
    whole = replace(whole, lineage=lineage.totals(own.steps, own.wall_s, whole.energy_j))
    guard = context.notices.guard("judging the run", "some findings")
    whole = findings.judge(whole, lambda: guard)
    with guard:
        whole = spending.add(whole, context.options)
    late_gaps = (gap for gap in context.notices.not_measured if gap not in whole.not_measured)
    return replace(whole, not_measured=(*whole.not_measured, *late_gaps))
