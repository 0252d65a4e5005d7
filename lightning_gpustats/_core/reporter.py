"""Builds a run's report: first this process's own, and then the whole job's."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from itertools import chain

from lightning_gpustats import __version__
from lightning_gpustats._core import evidence
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.each import Part
from lightning_gpustats._core.output import Judged
from lightning_gpustats._core.progress import Progress
from lightning_gpustats._core.totals import by_line
from lightning_gpustats._private_api import access
from lightning_gpustats._records.gpu import Gpu
from lightning_gpustats._records.labels import BUDGET
from lightning_gpustats._records.report import FORMAT, Rank, Summary
from lightning_gpustats._util import clock
from lightning_gpustats._util.units import count

Judge = Callable[[Summary], Judged]

_MOST_LISTED_RANKS = 5


def status_after(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    if isinstance(error, SystemExit):
        # Lightning's SIGTERMException has no code, Ray Tune pauses with 0, and 128 and up tell of a signal.
        is_asked_for = not error.code or (type(error.code) is int and error.code >= 128)
        return "interrupted" if is_asked_for else "failed"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


class Reporter:
    """Safe on any thread."""

    def __init__(self, context: Context, parts: Sequence[Part], judge: Judge) -> None:
        self.parts = parts
        self._context = context
        self._judge = judge
        self._started = datetime.now(timezone.utc)
        self.run_id = f"{self._started:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}"
        self.losses = access.Losses()
        self.progress = Progress(self.run_id, context.notices)

    def own_summary(self, steps: int, status: str, error: BaseException | None = None) -> Summary:
        """What this process has measured, with no verdict."""
        context = self._context
        job = context.job
        of_rank, of_summary = evidence.gather(self.parts, context.notices)
        budget = by_line(context.ledger.seconds(), BUDGET)
        wall_s = sum(budget.values())
        rank = Rank(
            rank=job.rank,
            checkpoints=self.progress.checkpoints,
            error=None if error is None else type(error).__name__,
            not_measured=(*context.notices.not_measured, *self.losses.so_far()),
            **of_rank,
        )
        return Summary(
            format=FORMAT,
            stage=job.stage,
            status=status,
            steps=steps,
            wall_s=wall_s,
            budget_s=budget,
            run_id=self.run_id,
            started=self._started.isoformat(timespec="seconds"),
            updated=clock.utc_now(),
            step=context.tape.step,
            unsaved=self.progress.unsaved(steps, wall_s) if job.stage == "fit" else None,
            ranks=(rank,),
            version=__version__,
            front_end=job.framework.name,
            **of_summary,
        )

    def whole_job(self, own: Summary) -> Judged:
        """With the other ranks' parts, where this is rank zero, and with the verdict."""
        channel = self._context.channel
        others = [part for _, part in sorted(channel.summaries.items())]
        ranks = (*own.ranks, *(other.rank for other in others))
        gpus: dict[str, Gpu] = {}
        for gpu in chain(own.gpus, *(other.gpus for other in others)):
            gpus.setdefault(gpu.uuid, replace(gpu, label=channel.labels.by_uuid.get(gpu.uuid, gpu.uuid)))
        missing = channel.missing_ranks()
        gaps = [*_gap_for(missing), *(gap for rank in ranks for gap in rank.not_measured)]
        whole = replace(
            own,
            ranks=ranks,
            gpus=tuple(gpus.values()),
            missing_ranks=missing,
            not_measured=tuple(dict.fromkeys(gaps)),
        )
        return self._judge(
            replace(whole, lineage=self.progress.lineage(own.steps, own.wall_s, whole.energy_j))
        )


def _gap_for(missing: tuple[int, ...]) -> list[str]:
    if not missing:
        return []
    listed = " ".join(map(str, missing[:_MOST_LISTED_RANKS]))
    if len(missing) > _MOST_LISTED_RANKS:
        listed += " ..."
    return [f"{count(len(missing), 'rank')} in full ({listed})"]
