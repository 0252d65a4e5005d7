"""What a job's GPU hours cost, and what they bought."""

from dataclasses import replace

from lightning_gpustats._records.findings import Finding
from lightning_gpustats._records.report import Summary


def add(run: Summary, price_per_gpu_hour: float | None) -> Summary:
    """Returns the summary with the whole job's figures, and with a price on each of its findings."""
    gpus = _gpus_in_use(run)

    def hours(seconds: float | None) -> float | None:
        return None if seconds is None or not gpus else gpus * seconds / 3600

    def cost(seconds: float | None) -> float | None:
        gpu_hours = hours(seconds)
        return None if gpu_hours is None or price_per_gpu_hour is None else gpu_hours * price_per_gpu_hour

    def priced(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        return tuple(
            replace(finding, lost_gpu_hours=hours(finding.lost_s), lost_cost=cost(finding.lost_s))
            for finding in findings
        )

    return replace(
        run,
        gpu_hours=hours(run.wall_s),
        cost=cost(run.wall_s),
        findings=priced(run.findings),
        account=run.account and replace(run.account, losses=priced(run.account.losses)),
        job_tokens_per_s=_job_tokens_per_s(run),
        remaining_s=run.remaining_s if run.status == "running" and not (run.standstill or run.hang) else None,
    )


def _gpus_in_use(run: Summary) -> int:
    """Returns one for each rank, but a card that several are known to share counts once.

    It is 0 where the job has only a part of a card, since nothing tells what that part costs.
    """
    has_a_slice = any(gpu.board not in ("", gpu.uuid) for gpu in run.gpus)
    is_shared = any(finding.code == "gpu_shared" for finding in run.findings)
    has_a_fraction = any(0 < (job.gpus_requested or 0) < 1 for job in run.jobs)
    if run.settings.get("accelerator") != "cuda" or has_a_slice or is_shared or has_a_fraction:
        return 0
    cards = [rank.gpu for rank in run.ranks if rank.gpu]
    return run.rank_count - (len(cards) - len(set(cards)))


def _job_tokens_per_s(run: Summary) -> float | None:
    """Sums the ranks' tokens a second. None unless every rank has told its own."""
    throughputs = [rank.throughput for rank in run.ranks]
    known = [each for each in throughputs if each.ranks_per_batch]
    rates = [each.tokens_per_s / each.ranks_per_batch for each in known if each.tokens_per_s]
    return sum(rates) if rates and len(rates) == run.rank_count else None
