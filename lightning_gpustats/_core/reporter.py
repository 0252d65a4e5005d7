"""Builds a run's report: first this process's own, and then the whole job's."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from itertools import chain

from lightning_gpustats import __version__
from lightning_gpustats._core import evidence
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.dispatcher import Part
from lightning_gpustats._core.output import Judged
from lightning_gpustats._core.progress import Progress
from lightning_gpustats._core.totals import by_line
from lightning_gpustats._private_api import access
from lightning_gpustats._records.gpu import Gpu
from lightning_gpustats._records.labels import BUDGET
from lightning_gpustats._records.lineage import Unsaved
from lightning_gpustats._records.report import FORMAT, Rank, Summary
from lightning_gpustats._util import clock, frames, safe_inspect
from lightning_gpustats._util.units import count

Judge = Callable[[Summary], Judged]

_MOST_LISTED_RANKS = 5
_PRUNED = ("optuna.exceptions", "TrialPruned")


def status_after(error: BaseException | None) -> str:
    if error is None or _is_end_of_a_trial(error):
        return "finished"
    if isinstance(error, SystemExit):
        # Lightning's SIGTERMException has no code, and 128 and up tell of a signal.
        is_asked_for = not error.code or (type(error.code) is int and error.code >= 128)
        return "interrupted" if is_asked_for else "failed"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


def _is_end_of_a_trial(error: BaseException) -> bool:
    """Tells whether a tuner has ended the run early.

    Optuna raises an error for that, and Ray Tune exits with 0.
    """
    if isinstance(error, SystemExit):
        raised_in = [frames.package_of(frame.module) for frame in frames.of_error(error)[:1]]
        return error.code == 0 and raised_in == ["ray"]
    kinds = safe_inspect.bases_of(type(error))
    return any((safe_inspect.module_of(kind), kind.__name__) == _PRUNED for kind in kinds)


class Reporter:
    """Builds the reports of one run. Safe on any thread."""

    def __init__(self, context: Context, parts: Sequence[Part], judge: Judge) -> None:
        self.parts = parts
        self.is_status_sure = True
        self._context = context
        self._judge = judge
        self._started = datetime.now(timezone.utc)
        self.run_id = f"{self._started:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}"
        self.losses = access.Losses()
        self.progress = Progress(self.run_id, context.notices)

    def own_summary(self, steps: int, status: str, error: BaseException | None = None) -> Summary:
        """Returns what this process has measured, with no verdict."""
        context = self._context
        job = context.job
        of_rank, of_summary = evidence.gather(self.parts, context.notices)
        budget = by_line(context.ledger.seconds(), BUDGET)
        wall_s = sum(budget.values())
        rank = Rank(
            rank=job.rank,
            checkpoints=self.progress.checkpoints,
            error=None if error is None or status == "finished" else type(error).__name__,
            not_measured=(*context.notices.not_measured, *self.losses.so_far()),
            **of_rank,
        )
        return Summary(
            format=FORMAT,
            stage=job.stage,
            status=status,
            is_status_sure=self.is_status_sure,
            steps=steps,
            wall_s=wall_s,
            budget_s=budget,
            run_id=self.run_id,
            started=self._started.isoformat(timespec="seconds"),
            updated=clock.utc_now(),
            step=context.tape.step,
            unsaved=self.unsaved(steps, wall_s),
            ranks=(rank,),
            version=__version__,
            front_end=job.framework.name,
            **of_summary,
        )

    def unsaved(self, steps: int, wall_s: float) -> Unsaved | None:
        """Returns the work since the last checkpoint.

        None where the loop may save in ways that the monitor does not see.
        """
        job = self._context.job
        is_known = job.framework.marks_everything or self.progress.checkpoints
        return self.progress.unsaved(steps, wall_s) if job.stage == "fit" and is_known else None

    def whole_job(self, own: Summary) -> Judged:
        """Returns the report with the other ranks' parts, where this is rank zero, and with the verdict."""
        channel = self._context.channel
        others = [part for _, part in sorted(channel.summaries.items())]
        ranks = (*own.ranks, *(other.rank for other in others))
        gpus: dict[str, Gpu] = {}
        for gpu in chain(own.gpus, *(other.gpus for other in others)):
            gpus.setdefault(gpu.uuid, replace(gpu, label=channel.labels.by_uuid.get(gpu.uuid, gpu.uuid)))
        missing = channel.missing_ranks()
        unmeasured = [*_not_measured_for(missing), *(what for rank in ranks for what in rank.not_measured)]
        whole = replace(
            own,
            ranks=ranks,
            gpus=tuple(gpus.values()),
            missing_ranks=missing,
            not_measured=tuple(dict.fromkeys(unmeasured)),
        )
        return self._judge(
            replace(whole, lineage=self.progress.lineage(own.steps, own.wall_s, whole.energy_j))
        )


def _not_measured_for(missing: tuple[int, ...]) -> list[str]:
    if not missing:
        return []
    listed = " ".join(map(str, missing[:_MOST_LISTED_RANKS]))
    if len(missing) > _MOST_LISTED_RANKS:
        listed += " ..."
    return [f"{count(len(missing), 'rank')} in full ({listed})"]
