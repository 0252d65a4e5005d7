"""The finding that the job has stopped moving."""

from lightning_gpustats._records.hangs import Hang
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import blame, rule
from lightning_gpustats._topics.hangs import grouping
from lightning_gpustats._topics.rule import Diagnosis, Known, Words
from lightning_gpustats._util.units import duration

_CURES = {
    grouping.SILENT: "That process is dead or frozen: read its log, and dmesg for OOM kills and Xid errors.",
    grouping.WORKER_DIED: "Check dmesg for OOM kills, and the size of /dev/shm. num_workers=0 shows a crash.",
    grouping.WORKER: (
        "Look at what the worker waits for: a lock, a disk or a server. Give that call a timeout."
    ),
    grouping.BUSY: "Look at what that line waits for. gpustats.json has the whole stack.",
}
_CURE_WHERE_ALL_WAIT = (
    "Every rank waits: check the network, with NCCL_DEBUG=INFO, and the collectives' order."
)
_MOST_LENGTHS = 3


@rule.grave("hang", turn=40)
def hang(run: Summary, known: Known) -> Diagnosis | None:
    found = run.hang
    if not (found and found.groups):
        return None
    return Diagnosis(
        _words(found),
        found.still_s,
        rank=found.odd_rank,
        phase=found.groups[0].phase,
        step=found.step,
        where=found.places[: blame.MOST_PLACES],
    )


def _words(hang: Hang) -> Words:
    first, *others = hang.groups
    at_step = "" if hang.step is None else f" at step {hang.step}"
    evidence = f"No progress for {duration(hang.still_s)}{at_step}."
    has_died = first.doing in (grouping.SILENT, grouping.WORKER_DIED)
    if hang.batches and not has_died:
        lengths = [f"{batches:,} on rank {ranks}" for ranks, batches in hang.batches.items()]
        evidence += f" Ranks have different numbers of batches: {'; '.join(lengths[:_MOST_LENGTHS])}."
        return Words(evidence, "Give every rank the same number.")
    if others and first.doing in (grouping.SYNC_DIST, grouping.COLLECTIVE):
        advice = "Make that call on every rank, or on none."
        if first.doing == grouping.SYNC_DIST:
            advice += " For one rank's value, drop sync_dist."
        return Words(f"{evidence} Rank {first.ranks} is in a collective that the others skipped.", advice)
    if first.doing == grouping.SILENT:
        evidence += f" Rank {first.ranks} {first.doing}."
    elif first.doing == grouping.WORKER_DIED:
        evidence += f" Rank {first.ranks}: {first.doing}."
    return Words(evidence, _CURES.get(first.doing, _CURE_WHERE_ALL_WAIT))
