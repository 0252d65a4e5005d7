"""Words about several ranks."""

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.wording.common import Words, cost, quote
from lightning_gpustats._base.units import duration, millis
from lightning_gpustats._records.summary import Rank, Summary


def straggler(run: Summary, found: Diagnosis, rank: Rank, excess_s: float, label: str) -> Words:
    who, hook = f"Rank {rank.rank} on {rank.host}", label.partition("other/")[2]
    effect = "and they wait for it" if run.stage == "fit" else "and ends after them"
    if found.phase == "validation" or hook:
        evidence = f"{who} spent {duration(excess_s)} more in {found.phase} than the others, {effect}."
    else:
        each = f"{millis(1000 * excess_s / max(run.rank_zero.steady_steps, 1))} more in {found.phase}"
        evidence = f"{who} spends {each} than the others, in each {millis(rank.step_ms)} step, {effect}."
    if hook:
        return (
            evidence,
            f"Spread {hook}'s work on rank {rank.rank} over the ranks, or move it off the training thread.",
        )
    if label.startswith(("data", "transfer", "validation/data")):
        return evidence, f"Check the disk, free cores and shard of data of rank {rank.rank}."
    return (
        evidence,
        f"Look at what rank {rank.rank} does differently: its batches, its code, or its GPU's clocks.",
    )


def communication_bound(run: Summary, found: Diagnosis, wait_ms: float) -> Words:
    evidence = (
        f"Even the last rank to arrive waits {millis(wait_ms)} of each {millis(run.rank_zero.step_ms)} step "
        f"for the gradients: {cost(run, found.lost_s)}."
    )
    accumulating = quote(run, "accumulate_grad_batches") if run.front_end == "trainer" else ""
    cures = [f"{accumulating}: raise it" if accumulating else "Accumulate gradients under no_sync()"]
    cures += [] if run.settings.get("ddp_comm_hook") else ["compress them with DDP's fp16_compress_hook"]
    link = "check that NCCL uses the fast network between nodes" if run.settings.get("nodes") != 1 else None
    return (
        evidence,
        f"{', '.join(cures)}, or {link or 'check the links between the cards (nvidia-smi topo -m)'}.",
    )


def uneven_ranks(run: Summary, found: Diagnosis, wait_ms: float, is_loading: bool) -> Words:
    evidence = (
        f"Ranks take turns being last, and on average each waits {millis(wait_ms)} of a "
        f"{millis(run.rank_zero.step_ms)} step for the others: {cost(run, found.lost_s)}."
    )
    if is_loading:
        return (
            f"{evidence} Their loaders stall in turn.",
            "Raise num_workers and prefetch_factor, to ride stalls out.",
        )
    return (
        evidence,
        "Give the ranks equal work in each step: group batches by length, or pack them to one size.",
    )
