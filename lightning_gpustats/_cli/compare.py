"""``lightning-gpustats compare``."""

import argparse
import dataclasses
import json
import math
from pathlib import PurePath

from lightning_gpustats._cli import common
from lightning_gpustats._outputs import comparison, comparison_text, files, life, page, runs, sweep
from lightning_gpustats._outputs.locations import OWN_FOLDER
from lightning_gpustats._util.errors import BadInput


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "paths",
        nargs="+",
        metavar="RUN",
        help=f"{common.RUN_HELP}. Two are compared in detail. More, or one folder of runs, are ranked",
    )
    command.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PCT",
        help="of two runs: exit with 1 if the second takes over PCT percent longer for each sample",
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
    # `runs/*` also matches the folder that holds those runs' reports.
    options.paths = [path for path in options.paths if PurePath(path).name != OWN_FOLDER] or options.paths
    if len(options.paths) == 2 and not options.csv:
        return _compare_two(options)
    if options.fail_above is not None:
        raise BadInput("--fail-above takes exactly two runs, and no --csv")
    paths = options.paths
    result = _rank_folder(paths[0]) if len(paths) == 1 else _rank_each(paths)
    if options.html is not None:
        common.save_page(page.render_sweep(result), options.html)
    if options.json:
        common.show(json.dumps(dataclasses.asdict(result), indent=1))
    elif options.csv:
        common.show(sweep.as_csv(result))
        for line in result.unreadable:
            common.complain(line)
    else:
        common.show(sweep.as_text(result))
    return 0


def _rank_each(locations: list[str]) -> sweep.Sweep:
    saved = []
    unreadable = []
    for location in locations:
        try:
            saved.append(runs.latest(location)[0])
        except BadInput as error:
            unreadable.append(str(error))
    if len(saved) < 2:
        raise BadInput(unreadable[0])
    return sweep.rank(saved, unreadable)


def _rank_folder(location: str) -> sweep.Sweep:
    """Its fits, or all its runs where it has no fit."""
    reports = sorted(files.find(location, is_deep=True), key=files.natural_order)
    observer = life.Observer()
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
        raise BadInput(unreadable[0])
    if len(reports) == 1:
        raise BadInput(f"{location} holds only one run. Name a second, or a folder with several")
    return sweep.rank([run for run in saved if run.summary.stage == "fit"] or saved, unreadable)


def _compare_two(options: argparse.Namespace) -> int:
    a, b = (runs.latest(path)[0] for path in options.paths)
    result = comparison.compare(a.summary, b.summary, a.name, b.name)
    if options.html is not None:
        common.save_page(page.render_comparison(result, a.summary, b.summary), options.html)
    common.show(
        json.dumps(dataclasses.asdict(result), indent=1) if options.json else comparison_text.render(result)
    )
    whole = result.whole_run
    if options.fail_above is not None and b.summary.status in sweep.ENDED_BADLY:
        common.complain(f"{b.name} did not finish: its verdict is {b.summary.verdict}")
        return common.FAILED
    if options.fail_above is None or round(whole.change_pct, 6) <= options.fail_above:
        return 0
    common.complain(
        f"the time for each {whole.name} changed by {whole.change_pct:+.1f}%, above {options.fail_above:g}%"
    )
    return common.FAILED
