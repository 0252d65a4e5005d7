"""The findings that an error ended the run, and that its ending lost work."""

from lightning_gpustats._account.claims import Claim, Message
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import phrases
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import count

# Work that a failed run has not saved counts from this many steps, or from this long.
UNSAVED_STEPS = 20
UNSAVED_S = 60.0


def crash(run: Summary, context: RuleContext) -> Claim | None:
    if any(rank.out_of_memory or (rank.open_files and rank.open_files.has_run_out) for rank in run.ranks):
        return None
    crashes = [(rank.crash, rank) for rank in run.ranks if rank.crash]
    if not crashes:
        return None
    first, rank = min(crashes, key=lambda each: each[0].is_about_another_rank)
    has_ranks = run.rank_count > 1
    when = f"after {count(run.steps, 'step')}" if run.steps else "before its first step"
    if first.is_about_another_rank:
        message = Message(
            f"Rank {rank.rank} lost its connection to another rank, {when}.",
            "Read the other ranks' logs: the first error is in one of them.",
        )
        return Claim(message, step=first.step)
    message = Message(
        f"{rank.error} ended {f'rank {rank.rank}' if has_ranks else 'the run'} {when}.",
        "Read the error's message in the job's own log. It is not stored here, since it may hold a secret.",
    )
    where = (first.place,) if first.place else ()
    return Claim(message, rank=rank.rank if has_ranks else None, step=first.step, where=where)


def unsaved_progress(run: Summary, context: RuleContext) -> Claim | None:
    work = run.unsaved
    if work is None or run.status not in ("interrupted", "failed"):
        return None
    if work.steps < UNSAVED_STEPS and not (work.steps and work.wall_s >= UNSAVED_S):
        return None
    amount = phrases.unsaved_work(work)
    if work.never_saved:
        evidence = f"The monitor saw no checkpoint in the run's {amount}."
    else:
        evidence = f"The last {amount} came after the last checkpoint that the monitor saw."
    evidence += " Unless you saved in another way, that work is lost."
    return Claim(Message(evidence, context.framework.save_more_often(run.settings)), lost_s=work.wall_s)
