"""The finding that an error ended the run."""

from lightning_gpustats._account.claims import Claim, Message
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import count


def crash(run: Summary, context: RuleContext) -> Claim | None:
    if any(rank.out_of_memory for rank in run.ranks):
        return None
    crashes = [(rank.crash, rank) for rank in run.ranks if rank.crash]
    if not crashes:
        return None
    first, rank = min(crashes, key=lambda each: each[0].is_about_another_rank)
    has_ranks = run.rank_count > 1
    when = f"after {count(run.steps, 'step')}" if run.steps else "before its first step"
    if first.is_about_another_rank:
        words = Message(
            f"Rank {rank.rank} lost its connection to another rank, {when}.",
            "Read the other ranks' logs: the first error is in one of them.",
        )
        return Claim(words, step=first.step)
    words = Message(
        f"{rank.error} ended {f'rank {rank.rank}' if has_ranks else 'the run'} {when}.",
        "Read the error's message in the job's own log. It is not stored here, since it may hold a secret.",
    )
    where = (first.place,) if first.place else ()
    return Claim(words, rank=rank.rank if has_ranks else None, step=first.step, where=where)
