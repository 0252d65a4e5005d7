"""Findings about getting batches to the model. A slow validation is here too: often its loader is why."""

from lightning_gpustats._account.claims import Claim, Inconclusive, Message, Seconds, spread
from lightning_gpustats._records.cures import Advice, Change, Cure
from lightning_gpustats._records.labels import OTHER, VALIDATION, hook_of
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, blame, headroom, phrases
from lightning_gpustats._topics.loading import advice, causes
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import duration


def starved_loader(run: Summary, context: RuleContext) -> Inconclusive | None:
    """Returns the part of the wait for batches that may be the machine's doing."""
    seconds = context.left_under("data")
    lost_s = sum(seconds.values())
    starved_s = causes.starved_s(run, causes.slow_loader(run, "data", seconds), lost_s)
    text = (
        f"waiting for batches took {accounting.share(run, lost_s):.0%} of the time, but the workers keep up, "
        f"and the machine had no core free for up to {duration(starved_s)} of it"
    )
    return Inconclusive(text, spread(starved_s, seconds))


def input_bound(run: Summary, context: RuleContext) -> Claim | None:
    seconds = context.left_under("data")
    if not seconds:
        return None
    lost_s = sum(seconds.values())
    slow = causes.slow_loader(run, "data", seconds)
    where = blame.lines_under(run.rank_zero, "data")
    if slow and slow.cause is causes.LoadingCause.HANDING_OVER:  # Nobody waits for what the workers run.
        where = tuple(place for place in where if not place.workers)
    waiter = "The GPU" if run.clock == "device" else "The model"
    evidence = (
        f"{waiter} waited for batches for {phrases.of_each_step(run, lost_s)}: {phrases.cost(run, lost_s)}."
    )
    cause = advice.explain(run, slow)
    sync = blame.about_gpu_sync(run, seconds)
    message = Message(evidence + cause.evidence + sync.evidence, cause.advice + sync.advice)
    return Claim(message, seconds, phase="data", where=where)


def transfer_bound(run: Summary, context: RuleContext) -> Claim | None:
    seconds = context.left_under("transfer")
    if not seconds:
        return None
    lost_s = sum(seconds.values())
    cure: Advice
    evidence = (
        f"Moving batches to the device took {phrases.of_each_step(run, lost_s)}: {phrases.cost(run, lost_s)}."
    )
    send_less = "send less (uint8 images, converted on the device), in fewer tensors"
    if run.clock != "device":
        cure = "Look at the code that moves the batch, since nothing needs copying on the CPU."
    elif run.settings.get("pin_memory") is False:
        cure = Cure("Set ", Change("pin_memory", True, now=False), f", and {send_less}.")
    else:
        cure = f"{send_less.capitalize()}{'' if run.settings.get('pin_memory') else ', from pinned memory'}."
    where = blame.lines_under(run.rank_zero, "transfer")
    return Claim(Message(evidence, cure), seconds, phase="transfer", where=where)


def validation_heavy(run: Summary, context: RuleContext) -> Claim | None:
    seconds = context.left_under(VALIDATION)
    if not seconds:
        return None
    lost_s = sum(seconds.values())
    cause = _cause_of_slow_validation(run, seconds, context)
    message = Message(f"Validation took {phrases.cost(run, lost_s)}.{cause.evidence}", cause.advice)
    return Claim(message, seconds, phase=VALIDATION, where=blame.lines_under(run.rank_zero, VALIDATION))


def _cause_of_slow_validation(run: Summary, seconds: Seconds, context: RuleContext) -> Message:
    half_s = sum(seconds.values()) / 2
    loading = {label: span for label, span in seconds.items() if label.startswith(f"{VALIDATION}/data")}
    loading_s = sum(loading.values())
    if loading_s > half_s:
        cause = advice.explain(run, causes.slow_loader(run, VALIDATION, loading))
        return Message(cause.evidence or f" It waited for batches for {duration(loading_s)}.", cause.advice)
    for label, span in seconds.items():
        if label.startswith(f"{VALIDATION}/{OTHER}/") and span > half_s:
            hook = hook_of(label)
            return Message(
                f" Most of it was in {hook}.", f"Run {hook}'s work less often, or make it cheaper."
            )
    if small_size := headroom.small_validation_batch(run):
        size = run.settings["batch_size"]
        return Message(
            f" Its batches hold {small_size}, though training's hold {size}.",
            f"Raise the validation batch size to {size} or more, or validate less often.",
        )
    settings = phrases.quote(run, *context.framework.validation_settings)
    return Message("", f"Validate less often, or on fewer batches{phrases.now(settings)}.")
