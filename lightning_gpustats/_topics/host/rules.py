"""Hints about how the job is set up."""

from lightning_gpustats._account.claims import Message
from lightning_gpustats._records.cures import Cure, Remedy
from lightning_gpustats._records.labels import VALIDATION
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, headroom
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import count

VALIDATION_SHARE = 0.05


def data_parallel(run: Summary, context: RuleContext) -> Message | None:
    gpus = run.settings.get("data_parallel_gpus")
    if not gpus:
        return None
    return Message(
        f"One process drives {gpus} GPUs through DataParallel, which copies the model to each in every step.",
        "Start one process for each GPU, with DistributedDataParallel.",
    )


def gloo_between_gpus(run: Summary, context: RuleContext) -> Message | None:
    settings = run.settings
    cards = {rank.gpu for rank in run.ranks}
    # NCCL cannot serve two ranks on one card.
    if settings.get("gpu_collectives") != "gloo" or len(cards) < max(2, len(run.ranks)):
        return None
    return Message(
        "The GPUs exchange their gradients through gloo, which copies them to the host and back.",
        "Use the nccl backend, unless this is Windows.",
    )


def unused_gpus(run: Summary, context: RuleContext) -> Message | None:
    """Hints at granted GPUs that the job does not use.

    Only a scheduler's grant shows that the cards are this job's, and not a neighbour's.
    """
    job = run.jobs[0] if run.jobs else None
    drives_several = run.settings.get("data_parallel_gpus") or run.settings.get("gpus_with_weights")
    if job is None or not job.gpus_requested or run.settings.get("accelerator") != "cuda":
        return None
    held = int(job.gpus_requested)
    if drives_several or run.rank_count >= held:
        return None
    return Message(
        f"The {job.kind} job holds {count(held, 'GPU')}, and this run trains on {run.rank_count}.",
        "Use the others, or ask for fewer, unless other runs share the job.",
    )


def small_validation_batch(run: Summary, context: RuleContext) -> Message | None:
    size = run.settings.get("batch_size")
    small = headroom.small_validation_batch(run)
    # Without its loader and its hooks, which a larger batch does not speed up.
    share = accounting.share(run, run.rank_zero.seconds.get(VALIDATION, 0.0))
    if small is None or share < VALIDATION_SHARE:
        return None
    return Message(
        f"Validation takes {share:.0%} of the time, in batches of {small}, though training's hold {size}.",
        Cure("Raise ", Remedy("the validation batch size", "the validation batch size"))
        + f" to {size} or more, since it keeps nothing for backward.",
    )
