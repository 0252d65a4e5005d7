"""``lightning-gpustats report``."""

import argparse

from lightning_gpustats._cli import common
from lightning_gpustats._outputs import files, page, text
from lightning_gpustats._records.report_json import to_json

HELP = "print a saved run"


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("path", metavar="PATH", help=common.RUN_HELP)
    common.add_json(command)
    common.add_html(command)


def run(options: argparse.Namespace) -> int:
    summary = files.read(options.path)
    if options.html is not None:
        common.save_page(page.render(summary), options.html)
    print(to_json(summary).rstrip() if options.json else text.render(summary))
    return 0
