"""Tells the user what a loop of their own has not let the monitor see."""

from collections.abc import Mapping

from lightning_gpustats._core.run import Run
from lightning_gpustats._records.framework import NO_BATCH_SEEN, ON_ANOTHER_THREAD


def tell_of_no_batch(run: Run) -> None:
    if ON_ANOTHER_THREAD not in run.notices.not_measured:
        text = f"watch saw no batch. {run.context.job.framework.without_batches}"
        run.notices.warn_once("unseen", text, not_measured=NO_BATCH_SEEN, every_rank=False)


def tell_of_no_step(run: Run) -> None:
    _tell(run, "unseen", "step times", "no optimizer was seen to step")


def tell_of_missing_phases(run: Run, was_seen: Mapping[str, bool]) -> None:
    if unseen := ", ".join(phase for phase in was_seen if not was_seen[phase]):
        why = "the loop has none, or runs it in a compiled or captured graph"
        _tell(run, "unseen", f"time in {unseen}", why)


def tell_of_forward_in_closure(run: Run) -> None:
    why = "it cannot be told from the optimizer's own work"
    _tell(run, "closure", "forward in the optimizer's closure", why)


def tell_of_lost_loader(run: Run) -> None:
    unmeasured = "the batches of a loader that Accelerate made from monitor.batches(...)"
    cure = "Put it outermost, as in monitor.batches(skip_first_batches(loader, n))."
    text = f"not measured: {unmeasured}. {cure}"
    run.notices.warn_once("lost loader", text, not_measured=unmeasured, every_rank=False)


def _tell(run: Run, key: str, unmeasured: str, why: str) -> None:
    text = f"not measured: {unmeasured}, as {why}."
    run.notices.warn_once(key, text, not_measured=unmeasured, every_rank=False)
