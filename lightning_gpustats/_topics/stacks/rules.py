"""The losses that only sampled stacks show: metrics, and work outside torch."""

from collections import defaultdict

from lightning_gpustats._account.claims import Claim, Inconclusive, Message, spread
from lightning_gpustats._records import stacks
from lightning_gpustats._records.labels import COMPUTE, OTHER, VALIDATION, line_of
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.stacks import Hotspot
from lightning_gpustats._topics import accounting, blame, phrases
from lightning_gpustats._topics.rule import RuleContext


def metrics_heavy(run: Summary, context: RuleContext) -> Claim | None:
    own = run.rank_zero
    spots = _in_metrics(own)
    seconds = accounting.not_hidden_by_gpu(run, own, spots, context.left)
    if "rank_wait" in seconds:
        # Without the reduction, a wait for a later rank would only move to backward.
        seconds["rank_wait"] = min(seconds["rank_wait"], accounting.rank_wait_of_last_s(run))
    lost_s = min(sum(seconds.values()), accounting.on_every_rank_s(run, _in_metrics))
    if lost_s <= 0:
        return None
    by_call = defaultdict[str, float](float)
    for spot in spots:
        by_call[spot.activity.removeprefix(stacks.METRIC)] += spot.seconds
    return Claim(
        _words(run, accounting.largest(by_call), lost_s, line_of(accounting.largest(seconds))),
        spread(lost_s, seconds),
        phase=line_of(accounting.largest(seconds)),
        where=blame.places(own, spots),
    )


def _in_metrics(rank: Rank) -> list[Hotspot]:
    """Returns the rank's time in metrics. Empty where too few samples show it.

    Only a training step's waits are known rank by rank. Any other reduction may be a wait for a later rank.
    """
    spots = [
        spot
        for spot in accounting.doing(rank, *stacks.IN_METRICS)
        if spot.activity != stacks.SYNC_DIST or spot.label == "rank_wait"
    ]
    return accounting.if_enough_samples(spots)


def _words(run: Summary, call: str, lost_s: float, phase: str) -> Message:
    cost = phrases.cost(run, lost_s)
    if call == stacks.SYNC_DIST:
        return Message(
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
        if phase == VALIDATION or run.stage != "fit":
            advice = "Update it on fewer samples, or choose a cheaper metric."
        if "validate_args" in costly_options:
            advice += " validate_args=False spares its checks."
    return Message(f"Metrics took {cost}, most of it in {call}.", advice)


def host_work(run: Summary, context: RuleContext) -> Claim | None:
    """Finds work outside torch in the step.

    On a GPU it costs only what it leaves idle, which is `gpu_underused`.
    """
    if run.clock == "device":
        return None
    spots = blame.outside_torch(run.rank_zero, *COMPUTE, OTHER)
    seconds = blame.unclaimed(run.rank_zero, spots, context)
    lost_s = sum(seconds.values())
    if lost_s <= 0:
        return None
    message = Message(
        f"Work outside torch took {phrases.of_each_step(run, lost_s)}: {phrases.cost(run, lost_s)}.",
        phrases.CURE_FOR_HOST_WORK,
    )
    where = blame.places(run.rank_zero, spots, least_samples=1)
    return Claim(message, seconds, phase=accounting.largest(seconds), where=where)


def work_outside_modules(run: Summary, context: RuleContext) -> Inconclusive | None:
    """Leaves work outside any module unexplained.

    An operation that no model has called may make a batch, log gradients, or be NumPy's.
    A GPU's kernels tell.
    """
    own = run.rank_zero
    spots = [
        spot for spot in own.hotspots if spot.activity == stacks.UNCALLED_BY_MODEL and spot.label in COMPUTE
    ]
    if run.clock == "device" or not spots:
        return None
    seconds = defaultdict[str, float](float)
    for spot in spots:
        seconds[spot.label] += spot.seconds
    where = "in backward's hooks" if accounting.largest(seconds) == "backward" else "outside any module"
    cost = phrases.cost(run, sum(seconds.values()))
    text = f"operations {where} took {cost}, and may not be the model's"
    return Inconclusive(text, seconds, blame.places(own, spots))


def stacks_were_off(run: Summary, context: RuleContext) -> Inconclusive | None:
    if run.clock == "device" or run.settings.get("stacks") is not False:
        return None
    return Inconclusive(
        "with stacks=False, the model's work on the CPU cannot be told from other work in the step"
    )
