"""``lightning-gpustats compare``."""

import argparse
import dataclasses
import json
import math
from pathlib import PurePath

from lightning_gpustats._cli import common, inputs
from lightning_gpustats._outputs import (
    comparison,
    comparison_text,
    files,
    gate,
    liveness,
    page,
    runs,
    sweep,
    trace_comparison,
)
from lightning_gpustats._outputs.locations import OWN_FOLDER
from lightning_gpustats._util.errors import BadInput


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "paths",
        nargs="*",
        metavar="RUN",
        help=f"{common.RUN_HELP}. Two runs, or two traces, are compared in detail. "
        "More runs, or one folder of them, are ranked",
    )
    for side, letter in (("baseline", "A"), ("candidate", "B")):
        command.add_argument(
            f"--{side}",
            nargs="+",
            action="extend",
            default=[],
            metavar="RUN",
            help=f"repeats of run {letter}",
        )
    command.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PCT",
        help="exit with 1 if B takes longer than A for the same work, by more than PCT percent and the "
        "noise, or if a run did not finish or its loss was NaN",
    )
    form = command.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--csv", action="store_true", help="print the ranking as CSV")
    common.add_html(command)


def _percent(typed: str) -> float:
    try:
        value = float(typed.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{typed!r} is not a percentage, such as 10 or 2.5")
    return value


def run(options: argparse.Namespace) -> int:
    paths = _without_own_folder(options.paths)
    if options.baseline or options.candidate:
        if paths or options.csv or not (options.baseline and options.candidate):
            raise BadInput("--baseline and --candidate go together, with no other run and no --csv")
        return _compare_runs(_all_fits(options.baseline), _all_fits(options.candidate), options)
    if not paths:
        raise BadInput("name two runs, two traces or a folder of runs, or give --baseline and --candidate")
    if len(paths) != 2 or options.csv:
        return _rank(paths, options)
    try:
        return _compare_runs(paths[:1], paths[1:], options)
    except inputs.TraceForRun:
        return _compare_traces(paths, options)


def _without_own_folder(paths: list[str]) -> list[str]:
    """Drops the folder that holds the runs' reports, which `runs/*` also matches."""
    return [path for path in paths if PurePath(path).name != OWN_FOLDER] or paths


def _rank(paths: list[str], options: argparse.Namespace) -> int:
    if options.fail_above is not None:
        raise BadInput("--fail-above takes exactly two runs, or --baseline and --candidate, and no --csv")
    result = _rank_folder(paths[0]) if len(paths) == 1 else _rank_each(paths)
    if options.html is not None:
        common.save_page(page.render_sweep(result), options.html)
    if options.json:
        common.show(json.dumps(dataclasses.asdict(result), indent=1))
    elif options.csv:
        common.show(sweep.as_csv(result))
        for line in (*result.caveats, *result.unreadable):
            common.complain(line)
    else:
        common.show(sweep.as_text(result))
    return 0


def _rank_each(locations: list[str]) -> sweep.Sweep:
    saved = []
    unreadable = []
    for location in locations:
        try:
            saved.append(_latest(location))
        except BadInput as error:
            unreadable.append(str(error))
    if len(saved) < 2:
        raise BadInput(unreadable[0])
    return sweep.rank(saved, unreadable)


def _rank_folder(location: str) -> sweep.Sweep:
    """Ranks its fits, or all its runs where it has no fit."""
    with inputs.pointing_to_trace(location):
        reports = sorted(files.find(location, is_deep=True), key=files.natural_order)
    observer = liveness.HeartbeatChecker()
    for report in reports:  # One wait for heartbeats then serves them all.
        observer.by_heartbeat(report)
    saved = []
    unreadable = []
    for report in reports:
        try:
            saved.append(runs.read(report, observer))
        except BadInput as error:
            unreadable.append(str(error))
    if not saved:
        with inputs.pointing_to_trace(location):
            raise BadInput(unreadable[0])
    if len(reports) == 1:
        raise BadInput(f"{location} holds only one run. Name a second, or a folder with several")
    return sweep.rank([run for run in saved if run.summary.stage == "fit"] or saved, unreadable)


def _latest(location: str) -> runs.SavedRun:
    with inputs.pointing_to_trace(location):
        return runs.latest(location)[0]


def _all_fits(locations: list[str]) -> list[str]:
    """Returns every fit at a location.

    A folder that holds several stands for them all. Its latest alone could hide one that crashed.
    """
    found = []
    for location in _without_own_folder(locations):
        with inputs.pointing_to_trace(location):
            reports = files.find(location)
            fits = [report.shown_path for report in reports if report.status_fields().stage == "fit"]
        found += fits if len(fits) > 1 else [location]
    return found


def _repeats(locations: list[str]) -> list[runs.SavedRun]:
    """Reads each run once. One that was named twice would pass for repeats with no noise."""
    saved: list[runs.SavedRun] = []
    for each in map(_latest, _without_own_folder(locations)):
        if all(each.summary != earlier.summary for earlier in saved):
            saved.append(each)
    return saved


def _compare_runs(baseline: list[str], candidate: list[str], options: argparse.Namespace) -> int:
    a = _repeats(baseline)
    b = _repeats(candidate)
    limit_pct = options.fail_above
    decision = None if limit_pct is None else gate.on_faults([*a, *b], limit_pct)
    try:
        result = comparison.compare_repeats(a, b)
    except comparison.NotComparable as error:
        if decision is None:
            raise
        common.complain(f"{decision.reason}; {error}")
        return common.FAILED
    if limit_pct is not None:
        decision = decision or gate.on_speed(result, limit_pct)

    if options.html is not None:
        common.save_page(page.render_comparison(result, a[0].summary, b[0].summary, decision), options.html)
    if options.json:
        of_gate = {"gate": decision and dataclasses.asdict(decision)}
        common.show(json.dumps(dataclasses.asdict(result) | of_gate, indent=1))
    else:
        common.show(comparison_text.render(result, decision))
    if decision is None:
        return 0
    for warning in result.warnings:  # A CI job may keep only stderr in its log.
        common.complain(f"warning: {warning}")
    if not decision.passed:
        common.complain(decision.reason)
    return 0 if decision.passed else common.FAILED


def _compare_traces(paths: list[str], options: argparse.Namespace) -> int:
    from lightning_gpustats._cli import trace  # Only now, since runs need none of the reader of traces.

    for path in paths:
        if not inputs.is_trace(path):
            files.read(path)  # It says what is wrong with a path that is neither.
            raise BadInput(f"{path} is a run, and the other is a trace. Name two runs, or two traces")
    if options.fail_above is not None:
        raise BadInput("--fail-above takes runs. A trace is too short to show its noise")
    a, b = (trace.read([path], most_rows=None) for path in paths)
    result = trace_comparison.compare(a, b, *paths)
    if options.html is not None:
        trace.refuse_to_overwrite(options.html, a, b)
        common.save_page(page.render_trace_comparison(result), options.html)
    if options.json:
        common.show(json.dumps(dataclasses.asdict(result), indent=1))
    else:
        common.show(trace_comparison.as_text(result))
    return 0
