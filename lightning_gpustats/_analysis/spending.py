"""What a run's GPU hours bought."""

from dataclasses import replace

from lightning_gpustats._analysis.rules import hints
from lightning_gpustats._analysis.wording import hints as wording
from lightning_gpustats._options import Options
from lightning_gpustats._records.summary import Finding, Hint, Summary


def add(run: Summary, options: Options) -> Summary:
    """`run` has its findings."""
    ranks = run.rank_count
    cards = [rank.gpu for rank in run.ranks if rank.gpu]
    gpus = ranks - (len(cards) - len(set(cards))) if run.settings.get("accelerator") == "cuda" else 0

    def spent(seconds: float | None) -> tuple[float | None, float | None]:
        if seconds is None or not gpus:
            return None, None
        hours, price = gpus * seconds / 3600, options.price_per_gpu_hour
        return hours, None if price is None else hours * price

    def priced(finding: Finding) -> Finding:
        hours, cost = spent(finding.lost_s)
        return replace(finding, lost_gpu_hours=hours, lost_cost=cost)

    gpu_hours, cost = spent(run.wall_s)
    rates = [t.tokens_per_s / t.ranks_per_batch for r in run.ranks if (t := r.throughput).tokens_per_s]
    return replace(
        run,
        gpu_hours=gpu_hours,
        cost=cost,
        findings=tuple(map(priced, run.findings)),
        job_tokens_per_s=sum(rates) if rates and len(rates) == ranks else None,
        remaining_s=run.remaining_s if run.status == "running" else None,
        hints=tuple(Hint(h.code, *getattr(wording, h.code)(**h.facts)) for h in hints.worth_trying(run)),
    )
