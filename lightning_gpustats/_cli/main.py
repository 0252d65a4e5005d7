"""Parses the command line. Each command imports what it needs, so that most start without torch."""

import argparse
import dataclasses
import json
import math
import os
import sys
from collections.abc import Sequence

from lightning_gpustats import __version__
from lightning_gpustats._analysis import compare
from lightning_gpustats._base.units import encodable, plain
from lightning_gpustats._views import comparison, files, html, text

FAILED, BAD_INPUT = 1, 2
PLANTS = ("slow-loader", "hang", "leak", "slowdown", "recompile")


class _UnwritablePage(Exception):
    """The message is one line for the user."""


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.command(options))
    except (files.UnreadableReport, compare.NotComparable, _UnwritablePage) as error:
        return _refuse(error)


def _show(output: str) -> None:
    print(encodable(output, sys.stdout))


def _refuse(error: Exception) -> int:
    print(encodable(f"lightning-gpustats: {plain(error)}", sys.stderr), file=sys.stderr)
    return BAD_INPUT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning-gpustats", description="A GPU monitor for PyTorch Lightning.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{demo,doctor,report,compare}")
    run_help = "a gpustats.json, or a log folder for its latest fit"

    demo = commands.add_parser("demo", help="train a small model with the monitor on")
    trouble = demo.add_mutually_exclusive_group()
    trouble.add_argument("--plant", choices=PLANTS, help="plant this trouble, to see it named")
    trouble.add_argument(
        "--slow-loader",
        dest="plant",
        action="store_const",
        const=PLANTS[0],
        help="the same as --plant slow-loader",
    )
    demo.add_argument("--steps", type=_steps, default=300, help="steps to train (default: %(default)s)")
    demo.add_argument("--log-dir", default="gpustats_demo", help="where the logs go (default: %(default)s)")
    demo.set_defaults(command=_demo)

    doctor = commands.add_parser("doctor", help="say whether training can use a GPU here, and why not")
    doctor.add_argument("--nvidia-smi-path", metavar="PATH", help="where to look for nvidia-smi first")
    doctor.set_defaults(command=_doctor)

    report = commands.add_parser("report", help="print a saved run")
    report.add_argument("path", metavar="PATH", help=run_help)
    report.set_defaults(command=_report)

    versus = commands.add_parser("compare", help="say why run B's step differs from run A's")
    versus.add_argument("a", metavar="A", help=run_help)
    versus.add_argument("b", metavar="B", help="the same, for the other run")
    versus.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PCT",
        help="exit with 1 if B's step is over PCT percent slower",
    )
    versus.set_defaults(command=_compare)

    for command in (doctor, report, versus):
        command.add_argument("--json", action="store_true", help="print JSON")
    for command in (report, versus):
        command.add_argument(
            "--html", type=_page, metavar="FILE", help="also write a page that needs no network"
        )
    return parser


def _page(typed: str) -> str:
    if typed.endswith(".json"):  # As in `report --html gpustats.json page.html`, which would lose the report.
        raise argparse.ArgumentTypeError(f"{typed!r} looks like a report; name the page, such as run.html")
    return typed


def _steps(typed: str) -> int:
    if not typed.isdecimal() or int(typed) < 1:
        raise argparse.ArgumentTypeError(f"{typed!r} is not a whole number of 1 or more")
    return int(typed)


def _percent(typed: str) -> float:
    try:
        value = float(typed.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{typed!r} is not a percentage, such as 10 or 2.5")
    return value


def _demo(options: argparse.Namespace) -> int:
    from lightning_gpustats._cli import demo

    try:
        demo.run(options.steps, options.log_dir or ".", options.plant)
    except demo.BadLogDir as error:
        return _refuse(error)
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from lightning_gpustats._cli import doctor

    checkup = doctor.examine(options.nvidia_smi_path)
    _show(json.dumps(dataclasses.asdict(checkup), indent=1) if options.json else doctor.render(checkup))
    return 0 if checkup.can_train_on_gpu else FAILED


def _save(page: str, path: str) -> None:
    try:
        with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise _UnwritablePage(f"cannot write {path}: {error.strerror}") from None


def _report(options: argparse.Namespace) -> int:
    summary = files.read(options.path)
    if options.html is not None:
        _save(html.render(summary), options.html)
    _show(files.to_json(summary).rstrip() if options.json else text.render(summary))
    return 0


def _compare(options: argparse.Namespace) -> int:
    a, b = files.read(options.a), files.read(options.b)
    result = compare.compare(a, b)
    if options.html is not None:
        _save(html.render_comparison(result, a, b), options.html)
    _show(json.dumps(dataclasses.asdict(result), indent=1) if options.json else comparison.render(result))
    if options.fail_above is None or round(result.change_pct, 6) <= options.fail_above:
        return 0
    change = f"{result.change_pct:+.1f}%"
    print(f"lightning-gpustats: the step changed by {change}, above {options.fail_above:g}%", file=sys.stderr)
    return FAILED
