"""``lightning-gpustats compare``."""

import argparse
import dataclasses
import json
import math
import sys

from lightning_gpustats._cli import common
from lightning_gpustats._outputs import comparison, comparison_text, files, page

HELP = "say why run B's step differs from run A's"


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("a", metavar="A", help=common.RUN_HELP)
    command.add_argument("b", metavar="B", help="the same, for the other run")
    command.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PCT",
        help="exit with 1 if B's step is over PCT percent slower",
    )
    common.add_json(command)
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
    a = files.read(options.a)
    b = files.read(options.b)
    result = comparison.compare(a, b)
    if options.html is not None:
        common.save_page(page.render_comparison(result, a, b), options.html)
    print(
        json.dumps(dataclasses.asdict(result), indent=1) if options.json else comparison_text.render(result)
    )
    if options.fail_above is None or round(result.change_pct, 6) <= options.fail_above:
        return 0
    change = f"{result.change_pct:+.1f}%"
    print(f"lightning-gpustats: the step changed by {change}, above {options.fail_above:g}%", file=sys.stderr)
    return common.FAILED
