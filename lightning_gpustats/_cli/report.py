"""``lightning-gpustats report``."""

import argparse
import os

from lightning_gpustats._cli import common, inputs
from lightning_gpustats._outputs import call_paths, files, page, runs, text
from lightning_gpustats._records.report import Summary
from lightning_gpustats._records.report_json import to_json
from lightning_gpustats._util.errors import BadInput
from lightning_gpustats._util.units import count, plain


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("path", metavar="PATH", help=common.RUN_HELP)
    common.add_json(command)
    common.add_html(command)
    command.add_argument("--speedscope", metavar="FILE", help="also write the call paths, for speedscope")


def run(options: argparse.Namespace) -> int:
    with inputs.pointing_to_trace(options.path):
        (name, summary), others = runs.latest(options.path)
    if options.html is not None:
        common.save_page(page.render(summary, name), options.html)
    if options.speedscope is not None:
        _save_call_paths(summary, name, options.speedscope)
    choice = (
        f"{plain(name)} is the latest {summary.stage} here. `status` lists the {count(others, 'other run')}."
    )
    if options.json:
        common.show(to_json(summary).rstrip())
        if others:
            common.complain(choice)
    else:
        shown = text.render(summary, path=name)
        common.show(f"{choice}\n{shown}" if others else shown)
    return 0


def _save_call_paths(summary: Summary, name: str, path: str) -> None:
    if not summary.call_paths:
        raise BadInput(f"{name} has no call paths: it ran with stacks=False, too briefly, or before 0.4.0")
    if _is_a_report(os.path.expanduser(path)):
        raise BadInput(f"{path} is a report, which this would replace; name another file")
    common.save_page(call_paths.as_speedscope(summary.call_paths, name), path)


def _is_a_report(path: str) -> bool:
    try:
        return os.path.isfile(path) and bool(files.read(path))
    except BadInput:
        return False
