"""Words about several ranks."""

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.wording.common import Words
from lightning_gpustats._base.units import millis
from lightning_gpustats._records.summary import Rank, Summary


def straggler(run: Summary, found: Diagnosis, rank: Rank | None, excess_ms: float) -> Words:
    if rank is None:
        return (
            f"Ranks wait for each other for {millis(excess_ms)} of each {millis(run.rank_zero.step_ms)} "
            f"step (seen in {found.phase}). All-reduce and other collectives hide which rank is slow.",
            "Compare the ranks' phases_ms in gpustats.json, their batch sizes and clocks, and the network.",
        )
    evidence = (
        f"Rank {rank.rank} on {rank.host} spends {millis(excess_ms)} more in {found.phase} than the others, "
        f"in each {millis(rank.step_ms)} step, and they wait for it."
    )
    if found.phase in ("data", "transfer"):
        return evidence, f"Check the disk, free cores and shard of data of rank {rank.rank}."
    if found.phase == "other" and rank.other_s:
        return evidence, f"Look at {max(rank.other_s, key=rank.other_s.__getitem__)} on rank {rank.rank}."
    return evidence, f"Check the batch sizes of rank {rank.rank}, and its GPU's clocks and other users."
