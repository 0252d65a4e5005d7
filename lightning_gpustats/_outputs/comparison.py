"""Says how much longer B takes than A for the same work, and why. Each side is one run, or its repeats."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from lightning_gpustats._outputs import caveats, differences, noise, peak_memory, work
from lightning_gpustats._outputs.account_rows import OWN_WORK
from lightning_gpustats._outputs.caveats import Side
from lightning_gpustats._outputs.noise import Noise
from lightning_gpustats._records.host import Setting
from lightning_gpustats._records.labels import CHECKPOINT, PHASES, VALIDATION
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.errors import BadInput

_BETWEEN_STEPS = (VALIDATION, CHECKPOINT)
_REST = "the rest"
_MOST_MODULES = 5
_SAME_SAMPLES = 0.05
"""Samples whose tokens differ by more than this share are not the same thing, as after packing."""

Named = Sequence[tuple[str, Summary]]
"""A side's runs, each with its path."""
Times = Mapping[str, float]


class NotComparable(BadInput):
    pass


@dataclass(frozen=True)
class TimeChange:
    name: str
    a_ms: float
    b_ms: float
    change_ms: float


@dataclass(frozen=True)
class MeasuredChange:
    name: str
    a: float
    b: float
    change_pct: float

    @classmethod
    def of(cls, name: str, a: float, b: float) -> "MeasuredChange":
        return cls(name, a, b, 100 * (b / a - 1))


@dataclass(frozen=True)
class SettingChange:
    name: str
    a: Setting
    b: Setting
    may_explain: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    """Two sides of runs, compared. Each figure is the mean of a side's runs."""

    a_path: str
    b_path: str
    a_wall_s: float
    b_wall_s: float
    whole_run: MeasuredChange
    """The ms for each unit of work, which is its name: after warm-up, with validation and checkpoints."""
    noise: Noise
    account: tuple[TimeChange, ...]
    """For each unit of work. These add up to `whole_run`. Empty where a run has no account."""
    work_per_step: MeasuredChange
    a_step_ms: float
    b_step_ms: float
    change_pct: float
    """Of the step, whatever work it does."""
    phases: tuple[TimeChange, ...]
    """For the work of one of A's steps, as are the next two."""
    between_steps: tuple[TimeChange, ...]
    modules: tuple[TimeChange, ...]
    """The model's parts that all runs have timed, by how much they changed."""
    peak_memory_mib: tuple[MeasuredChange, ...]
    settings: tuple[SettingChange, ...]
    warnings: tuple[str, ...]
    """Where the sides did other work, or ran on other hardware."""
    caveats: tuple[str, ...]
    rates: tuple[MeasuredChange, ...]
    """Samples and tokens for each second of steady steps, where all runs have them."""


def compare_repeats(baseline: Named, candidate: Named) -> Comparison:
    """Compares the mean of A's runs with that of B's. Raises NotComparable."""
    labelled = [*_labelled("A", baseline), *_labelled("B", candidate)]
    for label, run in labelled:
        if not work.is_timed(run):
            raise NotComparable(f"cannot compare: run {label} has no steady steps")
    a, b = ([run for _, run in side] for side in (baseline, candidate))
    unit = work.shared_unit([*a, *b])

    def means(read: Callable[[Summary], float | None]) -> tuple[float, float]:
        return fmean(read(run) or 0.0 for run in a), fmean(read(run) or 0.0 for run in b)

    def for_work(amount: float, read_ms: Callable[[Summary], Times]) -> list[TimeChange]:
        return largest_first(*(_mean_for_work(side, unit, amount, read_ms) for side in (a, b)))

    per_step = MeasuredChange.of(unit, *means(lambda run: work.per_step(run, unit)))
    whole_run = MeasuredChange.of(
        unit, *means(lambda run: 1000 * work.after_warmup_s(run) / work.done(run, unit))
    )
    a_step_ms, b_step_ms = means(_step_ms)
    a_wall_s, b_wall_s = means(lambda run: run.wall_s)
    lines = for_work(per_step.a, _lines_ms) if all(map(_phases_ms, (*a, *b))) else []
    timed_by_all = set.intersection(*(set(_modules_ms(run)) for run in (*a, *b)))
    modules = [change for change in for_work(per_step.a, _modules_ms) if change.name in timed_by_all]
    return Comparison(
        a_path=", ".join(path for path, _ in baseline),
        b_path=", ".join(path for path, _ in candidate),
        a_wall_s=a_wall_s,
        b_wall_s=b_wall_s,
        whole_run=whole_run,
        noise=noise.between(a, b, unit),
        account=tuple(for_work(1.0, _account_ms)) if all(run.account for run in (*a, *b)) else (),
        work_per_step=per_step,
        a_step_ms=a_step_ms,
        b_step_ms=b_step_ms,
        change_pct=100 * (b_step_ms / a_step_ms - 1),
        phases=tuple(change for change in lines if change.name in PHASES),
        between_steps=tuple(change for change in lines if change.name not in PHASES),
        modules=tuple(modules[:_MOST_MODULES]),
        peak_memory_mib=_changes(a, b, {"GPU": peak_memory.on_gpu, "host": peak_memory.on_host}),
        settings=_changed_settings(a, b, _moved(lines, a_step_ms)),
        warnings=(*caveats.other_work(a, b, unit), *caveats.other_hardware(a, b)),
        caveats=_caveats(labelled, a, b, unit),
        rates=_rates(a, b, unit),
    )


def largest_first(a_ms: Times, b_ms: Times) -> list[TimeChange]:
    """Returns the change under each name. A name that one side lacks took no time there."""
    pairs = {name: (a_ms.get(name, 0.0), b_ms.get(name, 0.0)) for name in {**a_ms, **b_ms}}
    changes = [TimeChange(name, in_a, in_b, in_b - in_a) for name, (in_a, in_b) in pairs.items()]
    return sorted(changes, key=lambda change: -abs(change.change_ms))


def _labelled(letter: str, side: Named) -> list[tuple[str, Summary]]:
    return [(letter if len(side) == 1 else f"{letter} ({path})", run) for path, run in side]


def _caveats(labelled: Named, a: Side, b: Side, unit: str) -> tuple[str, ...]:
    found = [caveat for label, run in labelled for caveat in caveats.of_run(run, label)]
    found += [*caveats.of_repeats(a, "A"), *caveats.of_repeats(b, "B"), *caveats.of_measure(a, b, unit)]
    return tuple(filter(None, (*found, differences.about_texts([*a, *b]))))


def _mean_for_work(side: Side, unit: str, amount: float, read_ms: Callable[[Summary], Times]) -> Times:
    """Scales each run's times for a step to this amount of work, and takes their mean."""
    times = defaultdict[str, float](float)
    for run in side:
        steps = amount / (work.per_step(run, unit) or 1.0)
        for name, ms in read_ms(run).items():
            times[name] += steps * ms / len(side)
    return times


# The next five give times in ms, for one of the run's own steady steps.


def _step_ms(run: Summary) -> float:
    step_ms = sum(_phases_ms(run).values())
    return step_ms or 1000 * work.after_warmup_s(run) / work.steady_steps(run)


def _phases_ms(run: Summary) -> dict[str, float]:
    """Returns the mean step's phases.

    Is empty where no phase was timed. The budget serves where a file has no ranks.
    """
    if run.ranks:
        phases = {phase: run.rank_zero.phases_ms.get(phase, 0.0) for phase in PHASES}
    else:
        phases = {phase: 1000 * run.budget_s.get(phase, 0.0) / run.steps for phase in PHASES}
    return phases if sum(phases.values()) >= 1e-6 else {}


def _lines_ms(run: Summary) -> Times:
    """Adds to the phases all that came between the steps, so that the sum is the time after warm-up."""
    to_ms = 1000 / work.steady_steps(run)
    times = _phases_ms(run) | {line: to_ms * run.budget_s.get(line, 0.0) for line in _BETWEEN_STEPS}
    return times | {_REST: max(0.0, to_ms * work.after_warmup_s(run) - sum(times.values()))}


def _account_ms(run: Summary) -> Times:
    times = defaultdict[str, float](float)
    if account := run.account:
        losses = [(loss.code, loss.lost_s or 0.0) for loss in account.losses]
        for name, seconds in ((OWN_WORK, account.useful_s), *losses, ("unexplained", account.unexplained_s)):
            times[name] += 1000 * seconds / work.steady_steps(run)
    return times


def _modules_ms(run: Summary) -> Times:
    return {part.name or "outside modules": part.total_ms for part in run.modules}


def _moved(lines: Sequence[TimeChange], a_step_ms: float) -> list[TimeChange]:
    """Returns the lines whose change is large enough to look for its cause."""
    largest_ms = max((abs(change.change_ms) for change in lines), default=0.0)
    return [change for change in lines if abs(change.change_ms) >= max(0.1 * largest_ms, 0.02 * a_step_ms)]


def _changed_settings(a: Side, b: Side, moved: Sequence[TimeChange]) -> tuple[SettingChange, ...]:
    """Returns the settings that differ between the sides, the likeliest cause first."""
    values = differences.among([*a, *b])
    found = []
    for name in values[0]:
        in_a = differences.distinct([each[name] for each in values[: len(a)]])
        in_b = differences.distinct([each[name] for each in values[len(a) :]])
        if set(in_a) == set(in_b):
            continue
        explained = [change for change in moved if change.name in differences.EFFECTS.get(name, ())]
        explained_ms = sum(abs(change.change_ms) for change in explained)
        order = (-explained_ms, list(differences.EFFECTS).index(name) if explained_ms else 0)
        phases = tuple(change.name for change in explained)
        found.append((order, SettingChange(name, _as_one(in_a), _as_one(in_b), phases)))
    return tuple(setting for _, setting in sorted(found, key=lambda entry: entry[0]))


def _as_one(values: Sequence[Setting]) -> Setting:
    return values[0] if len(values) == 1 else " or ".join(map(str, values))


def _rates(a: Side, b: Side, unit: str) -> tuple[MeasuredChange, ...]:
    runs = (*a, *b)
    whose = " of the job" if any(run.rank_count > 1 for run in runs) else ""
    readers: dict[str, Callable[[Summary], float | None]] = {}
    if unit in (work.SAMPLE, work.STEP) or _have_like_samples(runs, unit):
        readers[f"Samples/s{whose}"] = lambda run: 1000 * (run.samples_per_step or 0.0) / _step_ms(run)
    if unit in (work.REAL_TOKEN, work.TOKEN):
        readers[f"Tokens/s{whose}"] = lambda run: run.job_tokens_per_s
    elif not any(map(work.has_mask, runs)):
        readers[f"Positions/s{whose}"] = lambda run: run.job_tokens_per_s
    return _changes(a, b, readers)


def _have_like_samples(runs: Iterable[Summary], unit: str) -> bool:
    samples = [(run.samples_per_step or 0.0) / (work.per_step(run, unit) or 1.0) for run in runs]
    return max(samples) <= (1 + _SAME_SAMPLES) * min(samples)


def _changes(
    a: Side, b: Side, readers: Mapping[str, Callable[[Summary], float | None]]
) -> tuple[MeasuredChange, ...]:
    """Returns the change in each figure that all runs have."""
    changes = []
    for name, read in readers.items():
        in_a, in_b = ([read(run) or 0.0 for run in side] for side in (a, b))
        if min(*in_a, *in_b) > 0:
            changes.append(MeasuredChange.of(name, fmean(in_a), fmean(in_b)))
    return tuple(changes)
