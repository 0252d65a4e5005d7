"""What several commands share."""

import argparse
import os

FAILED = 1
BAD_INPUT = 2
RUN_HELP = "a gpustats.json, or a log folder for its latest fit"


class BadInput(Exception):
    """The message is one line for the user."""


def add_json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON")


def add_html(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--html", type=_page_name, metavar="FILE", help="also write a page that needs no network"
    )


def _page_name(typed: str) -> str:
    if typed.endswith(".json"):  # As in `report --html gpustats.json page.html`, which would lose the report.
        raise argparse.ArgumentTypeError(f"{typed!r} looks like a report; name the page, such as run.html")
    return typed


def save_page(page: str, path: str) -> None:
    try:
        with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
