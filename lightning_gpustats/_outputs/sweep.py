"""Many runs in one table, the fastest first."""

import csv
import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_gpustats._outputs import differences, noise, peak_memory, short_names, work
from lightning_gpustats._outputs.rows import worded_status
from lightning_gpustats._records.host import Setting, Settings
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.units import WIDTH, duration, memory, number, plain

_ENDED_BADLY = ("failed", "dead")
_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r", "\n")
_LONGEST_WHOLE_PATH = 30


@dataclass(frozen=True)
class Entry:
    path: str
    place: int | None
    """1 for the best. Runs that tie share a place. None with no rate, a bad end or a NaN loss."""
    rate: float | None
    """In the sweep's unit."""
    samples_per_s: float | None
    tokens_per_s: float | None
    """None where neither a mask nor packing tells the tokens from padding."""
    wall_s: float
    peak_memory_mib: float | None
    """Of the fullest GPU, or else of the host."""
    status: str
    is_status_sure: bool
    verdict: str
    settings: Settings
    """Those in which the runs differ."""


@dataclass(frozen=True)
class Sweep:
    unit: str
    runs: tuple[Entry, ...]
    unreadable: tuple[str, ...] = ()
    """One line for each file that was left out."""
    caveats: tuple[str, ...] = ()

    @property
    def differing(self) -> list[str]:
        return list(self.runs[0].settings)

    def is_tied(self, entry: Entry) -> bool:
        return entry.place is not None and sum(each.place == entry.place for each in self.runs) > 1


def rank(saved: Sequence[tuple[str, Summary]], unreadable: Sequence[str] = ()) -> Sweep:
    """Takes each run's name and summary."""
    timed = [run for _, run in saved if work.is_timed(run)]
    # A run that gets no place must not force a coarser unit on the others.
    unit = work.shared_unit([run for run in timed if _may_be_ranked(run)] or timed) if timed else work.STEP
    best_first = sorted(
        saved, key=lambda each: (not _may_be_ranked(each[1]), -(work.rate(each[1], unit) or 0))
    )
    runs = [run for _, run in best_first]
    rows = zip(best_first, _places(runs, unit), differences.among(runs), strict=True)
    entries = [
        Entry(
            path=name,
            place=place,
            rate=work.rate(run, unit),
            samples_per_s=work.rate(run, work.SAMPLE),
            tokens_per_s=work.rate(run, work.TOKEN),
            wall_s=run.wall_s,
            peak_memory_mib=peak_memory.on_gpu(run) or peak_memory.on_host(run),
            status=run.status,
            is_status_sure=run.is_status_sure,
            verdict=_verdict(run),
            settings=settings,
        )
        for (name, run), place, settings in rows
    ]
    return Sweep(f"{unit}s/s", tuple(entries), tuple(unreadable), _caveats(runs, unit))


def _may_be_ranked(run: Summary) -> bool:
    return run.status not in _ENDED_BADLY and not work.has_nan_loss(run)


def _verdict(run: Summary) -> str:
    """Returns the verdict, or the NaN where that alone is why the run has no place."""
    return "nan_loss" if work.has_nan_loss(run) and run.status not in _ENDED_BADLY else run.verdict


def _caveats(runs: Sequence[Summary], unit: str) -> tuple[str, ...]:
    found = [differences.about_texts(runs)]
    if unit == work.TOKEN:
        found.append("Where batches are packed and have no attention_mask, each position counts as a token.")
    elif unit != work.REAL_TOKEN and any(map(work.tokens_per_step, runs)):
        found.append(f"Not every run has an attention_mask to count tokens by, so the measure is the {unit}.")
    return tuple(filter(None, found))


def _places(best_first: list[Summary], unit: str) -> list[int | None]:
    """Gives each run its place.

    A run ties with the first of the group above it, where the two are within their noise.
    """
    places: list[int | None] = []
    leader = None
    leaders_place = 0
    for index, run in enumerate(best_first):
        if work.rate(run, unit) is None or not _may_be_ranked(run):
            places.append(None)
            continue
        if leader is None or noise.between([leader], [run], unit).is_exceeded:
            leader = run
            leaders_place = index + 1
        places.append(leaders_place)
    return places


def short_paths(sweep: Sweep) -> list[str]:
    """Returns the runs' names for the page, without the folders that they all share."""
    return short_names.without_shared_folders([entry.path for entry in sweep.runs], _LONGEST_WHOLE_PATH)


def cells(sweep: Sweep, entry: Entry) -> list[str]:
    """Returns a run's cells under `titles`."""
    place = "" if entry.place is None else f"{'=' if sweep.is_tied(entry) else ''}{entry.place}"
    verdict = entry.verdict.partition(":")[0]
    status = worded_status(entry.status, is_sure=entry.is_status_sure)
    return [
        place,
        entry.path,
        "" if entry.rate is None else number(entry.rate),
        duration(entry.wall_s),
        "" if entry.peak_memory_mib is None else memory(entry.peak_memory_mib),
        verdict if status == "finished" else f"{verdict} ({status})",
    ]


def titles(sweep: Sweep) -> list[str]:
    return ["", "run", sweep.unit, "wall time", "peak memory", "verdict"]


def conclusion(sweep: Sweep) -> str:
    best = [entry.path for entry in sweep.runs if entry.place == 1]
    measure = f"{sweep.unit} of the whole job after warm-up, with validation and checkpoints"
    if len(best) > 1:
        return f"The first {len(best)} runs tie: they are within noise of each other, by {measure}."
    if not best:
        return "No run has both steady steps and a good end."
    remark = {"interrupted": " It was interrupted.", "running": " It is still running."}
    return f"{best[0]} is the fastest, by {measure}.{remark.get(sweep.runs[0].status, '')}"


def as_text(sweep: Sweep) -> str:
    table = [list(map(plain, row)) for row in (titles(sweep), *(cells(sweep, entry) for entry in sweep.runs))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligners = (str.rjust, str.ljust, str.rjust, str.rjust, str.rjust, str.ljust)
    header, *rows = [
        "  ".join(
            align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)
        ).rstrip()
        for row in table
    ]
    indent = " " * (widths[0] + 4)
    lines = [*textwrap.wrap(plain(conclusion(sweep)), WIDTH, break_long_words=False), "", header]
    for row, entry in zip(rows, sweep.runs, strict=True):
        settings = ", ".join(f"{name}={value}" for name, value in entry.settings.items() if value is not None)
        lines += [
            row,
            *textwrap.wrap(plain(settings), WIDTH, initial_indent=indent, subsequent_indent=indent),
        ]
    lines += [textwrap.fill(caveat, WIDTH) for caveat in sweep.caveats]
    return "\n".join([*lines, *map(plain, sweep.unreadable)])


def as_csv(sweep: Sweep) -> str:
    figures = (
        "place",
        "path",
        "samples_per_s",
        "tokens_per_s",
        "wall_s",
        "peak_memory_mib",
        "status",
        "verdict",
    )
    rows: list[list[Setting]] = [[*figures, f"ranked by {sweep.unit}", *sweep.differing]]
    for entry in sweep.runs:
        rows.append([*(getattr(entry, name) for name in figures), entry.rate, *entry.settings.values()])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(_harmless, row) for row in rows])
    return text.getvalue().removesuffix("\n")


def _harmless(value: Setting) -> Setting:
    """Makes a cell safe for a spreadsheet.

    A spreadsheet runs text that begins like a formula, unless an apostrophe comes first.
    """
    if not isinstance(value, str):
        return value
    return f"'{plain(value)}" if value.lstrip(" ").startswith(_FORMULA_SIGNS) else plain(value)
