"""The finding that metrics take much of the time. Only sampled stacks show that."""

from collections import defaultdict

from lightning_gpustats._records import stacks
from lightning_gpustats._records.labels import line_of
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.stacks import Hotspot
from lightning_gpustats._topics import accounting, blame, phrases, rule
from lightning_gpustats._topics.rule import Diagnosis, Known, Words


@rule.costly("metrics_heavy", turn=30)
def metrics_heavy(run: Summary, known: Known) -> Diagnosis | None:
    own = run.rank_zero
    spots = _in_metrics(own)
    seconds = accounting.not_hidden_by_gpu(run, own, spots)
    # A rank may stand in a reduction only because another is late. What all of them spend there is its cost.
    others_s = [accounting.total_s(_in_metrics(rank)) for rank in run.ranks[1:] if rank.hotspots]
    lost_s = min([sum(seconds.values()), *others_s])
    if not (spots and accounting.is_large(run, lost_s)):
        return None
    by_call = defaultdict[str, float](float)
    for spot in spots:
        by_call[spot.activity.removeprefix(stacks.METRIC)] += spot.seconds
    return Diagnosis(
        _words(run, accounting.largest(by_call), lost_s),
        lost_s,
        phase=line_of(accounting.largest(seconds)),
        where=blame.places(own, spots),
        explains=seconds,
    )


def _in_metrics(rank: Rank) -> list[Hotspot]:
    return accounting.doing(rank, stacks.METRIC, stacks.SYNC_DIST)


def _words(run: Summary, call: str, lost_s: float) -> Words:
    cost = phrases.cost(run, lost_s)
    if call == stacks.SYNC_DIST:
        return Words(
            f"Reductions across ranks for self.log(sync_dist=True) took {cost}.",
            "Log those values with on_step=False, on_epoch=True, or without sync_dist.",
        )
    metric, _, method = call.rpartition(".")
    costly_options = run.rank_zero.metric_options.get(metric, ())
    if method == "compute()":
        advice = "Compute it less often, or on fewer samples."
        if "thresholds" in costly_options:
            advice += " thresholds=100 moves work to update(), and may cost less."
    else:
        advice = "Update it only every few steps, or only in validation."
        if "validate_args" in costly_options:
            advice += " validate_args=False spares its checks."
    return Words(f"Metrics took {cost}, most of it in {call}.", advice)
