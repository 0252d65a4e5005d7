"""Rules about memory."""

from itertools import pairwise
from typing import NamedTuple

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._records.memory import Failure, MemoryEvidence, Owner, Pool
from lightning_gpustats._records.phases import VALIDATION
from lightning_gpustats._records.summary import Place, Rank, Summary, Trend

MIN_TREND_STEPS = 48
GROWTH_MIB = {"gpu": 64.0, "host": 256.0}
WORKERS_MIB, EACH_WORKER_MIB = 192.0, 64.0
# Steady: the lowest value of each quarter of the span lies above the last by this share of the whole rise.
RISE_PER_QUARTER = 0.15
# With this many, the ends of epochs decide alone. Points between them fall anywhere in an epoch's own rise.
ENOUGH_EPOCHS = 8
OWNER_SHARE = 0.3
FRAGMENTED_SHARE, OTHERS_SHARE = 0.2, 0.2


class Climb(NamedTuple):
    mib: tuple[float, ...]
    every_n_steps: float
    after_steps: float
    """How long after the first reading of the run it began."""

    @property
    def rise_mib(self) -> float:
        return self.mib[-1] - self.mib[0]

    @property
    def steps(self) -> int:
        return max(1, round((len(self.mib) - 1) * self.every_n_steps))


def _steady_from(mib: tuple[float, ...], least_mib: float, first_epoch: Pool | None = None) -> int | None:
    """Where a steady climb to a new height starts. For a leak that began late, it tries the end alone."""
    for share in (1, 2, 3):
        if (size := len(mib) // share // 4) < 2:
            break
        start = len(mib) - 4 * size
        # Lows are compared, so that neither batches of varying size nor one jump look like a leak.
        lows = [min(mib[at : at + size]) for at in range(start, len(mib), size)]
        rise, height = lows[-1] - lows[0], max(mib[: start + 1]) if share > 1 else lows[0]
        if first_epoch:  # Every epoch may gather as much as the first did.
            gathered = first_epoch.first_high_mib - first_epoch.first_low_mib
            height = max(height + gathered * (share > 1), first_epoch.first_high_mib)
        if (
            rise >= 0.75 * least_mib
            and all(b - a >= RISE_PER_QUARTER * rise for a, b in pairwise(lows))
            and lows[-1] - height >= max(0.25 * least_mib, 0.2 * rise)
            and (size >= 4 or _never_falls(mib[start:], rise))  # So few would line up by chance.
        ):
            while start and mib[start] - mib[start - 1] >= RISE_PER_QUARTER * rise / size:
                start -= 1
            while start < len(mib) - 2 * size and mib[start + 1] <= mib[start]:
                start += 1
            return start
    return None


def _never_falls(mib: tuple[float, ...], rise: float) -> bool:
    return all(a - b <= 0.1 * rise for a, b in pairwise(mib))


def _is_gradual(mib: tuple[float, ...], least_mib: float) -> bool:
    """For a few readings."""
    if len(mib) < 3 or (rise := mib[-1] - mib[0]) < least_mib:
        return False
    return _never_falls(mib, rise) and all(b - a <= 0.7 * rise for a, b in pairwise(mib))


def _owner(evidence: MemoryEvidence, place: str, climb: Climb, *, emptied: bool = False) -> Owner | None:
    """The one whose gain explains the climb. A graph cannot be weighed, so one that holds any may."""
    owners = [owner for owner in evidence.owners if owner.was_emptied == emptied]
    for owner in owners:
        if (owner.gpu_mib if place == "gpu" else owner.host_mib) >= OWNER_SHARE * climb.rise_mib:
            return owner
    graph = Owner(evidence.graph_owner, "tensor") if evidence.graph_owner and not emptied else None
    return next((owner for owner in owners if owner.holds_graph), graph)


def _is_in_validation(run: Summary, evidence: MemoryEvidence, pool: Pool, climb: Climb) -> bool:
    left_mib = pool.validation_mib * evidence.validations * climb.steps / max(1, run.steps)
    return 0 < 0.6 * climb.rise_mib <= left_mib <= 2 * climb.rise_mib


def _is_first_epoch(run: Summary, evidence: MemoryEvidence) -> bool:
    if not (ends := evidence.host.epoch_ends_mib):
        return True
    return len(ends) == 1 and run.status != "running" and run.steps <= evidence.steps_between_ends


def _climb(run: Summary, evidence: MemoryEvidence, place: str, trend: Trend, pool: Pool) -> Climb | None:
    least_mib, ends, apart = GROWTH_MIB[place], pool.epoch_ends_mib, evidence.steps_between_ends
    if len(ends) >= ENOUGH_EPOCHS:
        start = _steady_from(ends, least_mib)
        return None if start is None else Climb(ends[start:], apart, start * apart)
    if _is_gradual(ends, 0.75 * least_mib):  # Too few to rule out chance, unless the cause is known.
        climb = Climb(ends, apart, 0.0)
        if _owner(evidence, place, climb) or _is_in_validation(run, evidence, pool, climb):
            return climb
    start = _steady_from(trend.mib, least_mib, None if _is_first_epoch(run, evidence) else pool)
    if start is None or len(trend.mib) * trend.every_n_steps < MIN_TREND_STEPS:
        return None
    climb = Climb(trend.mib[start:], trend.every_n_steps, start * trend.every_n_steps)
    is_cleared = _owner(evidence, place, climb, emptied=True) and not _owner(evidence, place, climb)
    return None if is_cleared else climb


def _room_mib(run: Summary, rank: Rank, place: str) -> float | None:
    if place == "host":
        return rank.memory.host.room_mib
    gpu = next((gpu for gpu in run.gpus if gpu.uuid == rank.gpu), None)
    if gpu is None or gpu.mem_usable_mib is None or gpu.mem_last_mib is None:
        return None
    return max(0.0, gpu.mem_usable_mib - gpu.mem_last_mib) + (rank.memory.gpu.room_mib or 0.0)


def _growth_of(run: Summary, rank: Rank) -> Diagnosis | None:
    if run.stage != "fit":  # predict keeps its outputs on purpose.
        return None
    evidence = rank.memory
    for place, trend, pool in (
        ("gpu", rank.gpu_memory, evidence.gpu),
        ("host", rank.host_memory, evidence.host),
    ):
        climb = _climb(run, evidence, place, trend, pool)
        if climb is None or climb.rise_mib <= 0:  # Its lows may rise, though it ends below its start.
            continue
        room_mib, owner = _room_mib(run, rank, place), _owner(evidence, place, climb)
        lasts_steps = None if room_mib is None else room_mib * climb.steps / climb.rise_mib
        is_first_epoch = _is_first_epoch(run, evidence)
        if is_first_epoch and _can_wait(run, evidence, lasts_steps):
            continue
        in_validation = _is_in_validation(run, evidence, pool, climb)
        facts = {
            "place": place,
            "mib": (climb.mib[0], climb.mib[-1]),
            "steps": climb.steps,
            "lasts_s": lasts_steps and lasts_steps * run.wall_s / max(1, run.steps),
            "lasts_steps": None if rank.out_of_memory else lasts_steps,
            "is_first_epoch": is_first_epoch,
            "owner": owner,
        }
        phase = (owner and owner.phase) or (VALIDATION if in_validation else None)
        step = None if evidence.first_step is None else evidence.first_step + round(climb.after_steps)
        return Diagnosis("memory_growth", facts, rank=rank.rank, phase=phase, step=step)
    # Workers that start afresh in each epoch still cost all this in each.
    if (own := evidence.workers) and _is_gradual(own.mib, max(WORKERS_MIB, EACH_WORKER_MIB * own.workers)):
        facts = {
            "place": "workers",
            "mib": (own.mib[0], own.mib[-1]),
            "steps": own.steps,
            "workers": own.workers,
        }
        return Diagnosis("memory_growth", facts, rank=rank.rank, phase="data", step=own.first_step)
    return None


def _can_wait(run: Summary, evidence: MemoryEvidence, lasts_steps: float | None) -> bool:
    """Whether memory will last until a second epoch shows what is freed at the end of the first."""
    left = evidence.steps_left_in_epoch
    has_second = run.status == "running" and run.settings.get("max_epochs") != 1
    return has_second and left is not None and (lasts_steps is None or lasts_steps > 1.5 * left)


def memory_growth(run: Summary) -> Diagnosis | None:
    return next(filter(None, (_growth_of(run, rank) for rank in run.ranks)), None)


def out_of_memory(run: Summary) -> Diagnosis | None:
    rank = next((rank for rank in run.ranks if rank.out_of_memory), None)
    if rank is None:
        return None
    failure, growth = rank.memory.failure or Failure(), _growth_of(run, rank)
    had_grown = growth is not None and (growth.facts["place"] == "gpu") == (rank.out_of_memory == "gpu")
    facts: dict[str, object] = {"place": rank.out_of_memory, "batch": failure.batch, "had_grown": had_grown}
    allocated, peak, reserved = (
        rank.allocator_mib.get(f"torch_{k}_mib") for k in ("allocated", "peak", "reserved")
    )
    if rank.out_of_memory == "gpu" and allocated is not None and peak is not None and reserved is not None:
        # Tensors are freed while the exception unwinds, so only the peak shows that the reserve went unused.
        is_fragmented = reserved - peak >= FRAGMENTED_SHARE * reserved > 0
        facts.update(torch_mib=(allocated, peak, reserved), is_fragmented=is_fragmented)
        gpu = next((gpu for gpu in run.gpus if gpu.uuid == rank.gpu), None)
        if gpu and gpu.mem_last_mib is not None and gpu.mem_usable_mib:
            others = max(0.0, gpu.mem_last_mib - reserved)
            facts.update(
                card_mib=(others, gpu.mem_usable_mib), is_crowded=others >= OTHERS_SHARE * gpu.mem_usable_mib
            )
    where = (Place(failure.file, failure.line, failure.function, rank=rank.rank),) if failure.file else ()
    return Diagnosis("out_of_memory", facts, None, rank.rank, failure.phase, failure.step, where)
