"""What a reader must know before trusting a comparison of two sides, each of one or more runs."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from lightning_gpustats._outputs import differences, work
from lightning_gpustats._records.endings import NO_LAST_REPORT
from lightning_gpustats._records.findings import UNDECIDED
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting
from lightning_gpustats._util.units import count, number

OTHER_WORK_SHARE = 0.1
"""Amounts of work that differ by this much get a warning."""

_UNFINISHED = {
    "failed": "failed",
    "interrupted": "was interrupted",
    "running": "is still running",
    "dead": "was killed",
}

Side = Sequence[Summary]


def fault(run: Summary) -> str:
    """Says why the run's speed counts for nothing, in words that follow its name. Empty for a sound run."""
    if run.status == "dead" and not run.is_status_sure:
        return "was killed or suspended"
    if run.status != "finished":
        error = f" ({run.rank_zero.error})" if run.rank_zero.error else ""
        return _UNFINISHED.get(run.status, "did not finish") + error
    if any(NO_LAST_REPORT in what for what in run.not_measured):
        return "could not write its last report"
    return "had a loss that was NaN" if work.has_nan_loss(run) else ""


def of_run(run: Summary, name: str) -> Iterator[str]:
    if run.status != "finished":
        yield f"{name} {fault(run)}: its figures cover {count(run.steps, 'step')}."
    elif fault(run):
        yield f"{name} {fault(run)}."
    elif not run.is_status_sure:
        yield f"{name} may have failed: it raised SystemExit itself, which hides its exit code."
    steps = work.steady_steps(run)
    has_enough = accounting.has_enough_steps(run) if run.ranks else steps >= accounting.MIN_BATCHES
    if not has_enough:
        yield f"{name} has only {count(steps, 'steady step')}, too few to rely on."
    elif run.verdict.startswith(UNDECIDED):
        yield f"{name}: {run.verdict}."


def of_repeats(side: Side, name: str) -> Iterator[str]:
    """Warns where a side's runs are no repeats. A seed, which does not move speed, may differ."""
    varying = [setting for setting in differences.among(side)[0] if setting in differences.EFFECTS]
    if varying:
        yield f"The repeats of {name} differ in {', '.join(varying)}, which counts as noise."


def of_measure(a: Side, b: Side, unit: str) -> Iterator[str]:
    """Says where a run's tokens were not read from a mask."""
    maskless = [
        name
        for name, side in (("A", a), ("B", b))
        if any(work.tokens_per_step(run) and not work.has_mask(run) for run in side)
    ]
    if not maskless:
        return
    subject = f"The batches of {' and '.join(maskless)} have no attention_mask"
    if unit == work.TOKEN:
        yield f"{subject}. They are packed, so each position counts as a token."
    else:
        yield f"{subject}, so padding cannot be told from text, and the measure is the {unit}."


def other_work(a: Side, b: Side, unit: str) -> Iterator[str]:
    signs = [
        _unlike("the stage", a, b, lambda run: run.stage),
        _unlike("the model", a, b, lambda run: run.settings.get("model")),
        _unlike("the number of parameters", a, b, lambda run: run.settings.get("parameters")),
        _unlike("the number that train", a, b, lambda run: run.settings.get("trainable_parameters")),
        _apart(f"the number of {unit}s", a, b, lambda run: run.steps * (work.per_step(run, unit) or 0.0)),
    ]
    if unit in (work.SAMPLE, work.STEP):
        signs.append(_apart(f"the input's size for each {unit}", a, b, lambda run: _input_size(run, unit)))
    if unit == work.STEP:
        signs.append(_unlike("the batch size", a, b, lambda run: run.settings.get("batch_size")))
        signs.append(_unlike("accumulation", a, b, lambda run: run.settings.get("accumulate_grad_batches")))
    if any(signs):
        yield f"A and B did other work: {'; '.join(filter(None, signs))}."


def other_hardware(a: Side, b: Side) -> Iterator[str]:
    signs = [
        _unlike("the device", a, b, lambda run: run.settings.get("accelerator")),
        _unlike("the GPU", a, b, _cards),
        _unlike("the number of ranks", a, b, lambda run: run.rank_count or None),
        _unlike("the number of nodes", a, b, lambda run: run.settings.get("nodes")),
        _unlike("the CPU", a, b, lambda run: run.settings.get("cpu")),
        _unlike("the number of cores", a, b, lambda run: run.settings.get("cpu_cores")),
    ]
    if any(signs):
        yield f"A and B ran on other hardware: {'; '.join(filter(None, signs))}."


def _cards(run: Summary) -> object:
    names = sorted({rank.gpu_name for rank in run.ranks if rank.gpu_name})
    return " and ".join(names) or run.settings.get("gpu")


def _input_size(run: Summary, unit: str) -> float:
    """Returns the elements of the batches' first field for each unit, or 0 where that is not known."""
    points = [point for point in run.timeline if point.batch_elements and work.in_point(point, unit)]
    elements = sum(point.steps * (point.batch_elements or 0.0) for point in points)
    return elements / max(1.0, sum(work.in_point(point, unit) for point in points))


def _unlike(what: str, a: Side, b: Side, read: Callable[[Summary], object]) -> str:
    """Words a difference in a fact that both sides have recorded. Empty where there is none."""
    in_a, in_b = (sorted({_worded(fact) for run in side if (fact := read(run))}) for side in (a, b))
    if not in_a or not in_b or in_a == in_b:
        return ""
    return f"{what} is {' or '.join(in_a)} in A and {' or '.join(in_b)} in B"


def _worded(fact: object) -> str:
    return f"{fact:,}" if type(fact) is int else str(fact)


def _apart(what: str, a: Side, b: Side, read: Callable[[Summary], float]) -> str:
    """Words a large difference in an amount. Empty where there is none."""
    in_a, in_b = (fmean(map(read, side)) for side in (a, b))
    if min(in_a, in_b) <= 0 or max(in_a, in_b) < (1 + OTHER_WORK_SHARE) * min(in_a, in_b):
        return ""
    return f"{what} is {amount(in_a)} in A and {amount(in_b)} in B"


def amount(value: float) -> str:
    """Words a count that may be a mean, as in "4", "4.5" and "1,200"."""
    return number(value).removesuffix(".0")
