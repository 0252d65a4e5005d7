"""The finding that memory keeps growing."""

from typing import NamedTuple

from lightning_gpustats._account.claims import Claim, Message
from lightning_gpustats._records.framework import Framework
from lightning_gpustats._records.labels import CHECKPOINT, OTHER, VALIDATION
from lightning_gpustats._records.memory import WorkersClimb
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._topics.memory import holder_words
from lightning_gpustats._topics.memory.climbs import OWNER_SHARE, PRESSING_S, Memory, MemoryClimb, is_gradual
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import count, duration, memory, number

# The workers must have gained this much in all, and this much each.
WORKERS_MIB = 192.0
EACH_WORKER_MIB = 64.0
_EPOCHS_TO_LEVEL_OFF = 1.8
"""By then they have been read twice since the first epoch's end."""

_NEVER_EMPTIED = ("cycle", "cache", "graph")
DURING = {
    "data": "while loading data",
    "transfer": "while copying a batch to the device",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    VALIDATION: "in validation",
    CHECKPOINT: "while saving a checkpoint",
    OTHER: "in a hook or callback",
}


class Growth(NamedTuple):
    is_on_gpu: bool
    claim: Claim


def memory_growth(run: Summary, context: RuleContext) -> Claim | None:
    for rank in run.ranks:
        if claim := _in_a_validation(rank, context.framework):
            return claim
        if growth := growth_of(run, rank):
            return growth.claim
    return None


def _in_a_validation(rank: Rank, framework: Framework) -> Claim | None:
    """Finds a fast climb in a validation.

    It will probably free it all again, so it counts only where memory may not last until then.
    """
    surge = rank.memory.surge
    room_mib = rank.memory.host.room_mib
    if surge is None or not surge.is_in_validation or room_mib is None:
        return None
    left_s = room_mib * surge.seconds / (surge.mib[-1] - surge.mib[0])
    if left_s >= PRESSING_S:
        return None
    evidence = (
        f"Host memory climbed from {memory(surge.mib[0])} to {memory(surge.mib[-1])} in "
        f"{duration(surge.seconds)}, in validation. If that goes on, it runs out in about {duration(left_s)}."
    )
    return Claim(Message(evidence, framework.keep_less_in_validation), rank=rank.rank, phase=VALIDATION)


def growth_of(run: Summary, rank: Rank) -> Growth | None:
    if run.stage != "fit":  # predict keeps its outputs on purpose.
        return None
    for place in ("gpu", "host"):
        if claim := _in_process(Memory(run, rank, place)):
            return Growth(place == "gpu", claim)
    claim = _in_workers(Memory(run, rank, "host"))
    return Growth(False, claim) if claim else None


def _in_process(held: Memory) -> Claim | None:
    run = held.run
    climb = held.climb()
    if climb is None:
        return None
    steps_left = None if held.room_mib is None else held.room_mib * climb.steps / climb.rise_mib
    if held.is_first_epoch and _can_wait(held, steps_left):
        return None
    owner = held.owner_of(climb)
    phase = owner.phase if owner else None
    if phase is None and held.is_in_validation(climb):
        phase = VALIDATION

    evidence = (
        f"{'Allocated GPU' if held.place == 'gpu' else 'Host'} memory {_climbed(climb.mib, climb.steps)}"
    )
    if climb.seconds is None:
        evidence += f" ({number(climb.rise_mib / climb.steps)} MiB a step)"
    else:
        evidence += f", in the last {duration(climb.seconds)}"
    evidence += f", {DURING[phase]}." if phase in DURING else "."
    if steps_left is not None and not held.rank.out_of_memory:
        rounded = count(int(float(f"{steps_left:.2g}")), "step")
        step_s = run.awake_s / max(1, run.steps) if climb.seconds is None else climb.seconds / climb.steps
        left_s = steps_left * step_s
        evidence += f" At this rate it runs out in about {rounded} ({duration(left_s)})."
    no_holder = holder_words.NO_HOLDER_ON_GPU if held.place == "gpu" else holder_words.NO_HOLDER
    who, advice = holder_words.about(owner, phase) if owner else no_holder
    evidence += who
    if owner and owner.kind != "graph" and held.held_by(owner) < OWNER_SHARE * climb.rise_mib:
        evidence += (
            f" What it holds weighs only {memory(held.held_by(owner))}, so it may not be the whole cause."
        )
    if held.is_first_epoch and not (owner and owner.kind in _NEVER_EMPTIED):
        evidence += " No second epoch has shown whether it is freed."
        advice += " If it is freed after each epoch, and fits until then, you need not act."
    return Claim(Message(evidence, advice), rank=held.rank.rank, phase=phase, step=_first_step(held, climb))


def _first_step(held: Memory, climb: MemoryClimb) -> int | None:
    first = held.evidence.first_step
    return None if first is None else first + round(climb.after_steps)


def _can_wait(held: Memory, steps_left: float | None) -> bool:
    """Tells whether memory will last until a second epoch shows what is freed at the end of the first."""
    to_epochs_end = held.evidence.steps_left_in_epoch
    has_second_epoch = held.run.status == "running" and held.run.settings.get("max_epochs") != 1
    if not has_second_epoch or to_epochs_end is None:
        return False
    return steps_left is None or steps_left > 1.5 * to_epochs_end


def _in_workers(held: Memory) -> Claim | None:
    """Finds memory that grows in the workers.

    Workers that start afresh in each epoch still cost all this in each.
    """
    rank = held.rank
    climb = rank.memory.workers
    if climb is None or climb.has_levelled_off:
        return None
    if not is_gradual(climb.mib, max(WORKERS_MIB, EACH_WORKER_MIB * climb.workers)):
        return None
    rise_mib = climb.mib[-1] - climb.mib[0]
    steps_left = None if held.room_mib is None else held.room_mib * climb.steps / rise_mib
    # Workers that live on may only be filling a cache, which the second epoch will show.
    if held.run.settings.get("persistent_workers") and _is_filling(held, climb, steps_left):
        return None
    message = Message(
        f"The own memory of {count(climb.workers, 'DataLoader worker')} {_climbed(climb.mib, climb.steps)}.",
        "Replace any large Python list or dict in the data set by a NumPy array or a tensor: a forked "
        "worker copies every object that it reads. Otherwise look for a cache in __getitem__.",
    )
    return Claim(message, rank=rank.rank, phase="data", step=climb.first_step)


def _is_filling(held: Memory, climb: WorkersClimb, steps_left: float | None) -> bool:
    if held.is_first_epoch:
        return _can_wait(held, steps_left)
    return climb.first_step + climb.steps < _EPOCHS_TO_LEVEL_OFF * held.evidence.steps_between_ends


def _climbed(mib: tuple[float, ...], steps: int) -> str:
    return f"climbed from {memory(mib[0])} to {memory(mib[-1])} over {count(steps, 'step')}"
