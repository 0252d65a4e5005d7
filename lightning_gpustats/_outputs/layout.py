"""The layout that all our texts share: a title, and beside it words that wrap at 80 columns."""

import textwrap

from lightning_gpustats._util.units import WIDTH, plain

TITLE_WIDTH = 11
_GLUE = "\0"
"""A space that does not break. `plain` lets no real one through."""
_LONGEST_UNBROKEN = 40


def row(title: str, parts: list[str], most_lines: int | None = None) -> list[str]:
    """Lays out one row. A line breaks between its parts, and inside only a long one."""
    glued = [
        plain(part).replace(" ", _GLUE) if len(part) < _LONGEST_UNBROKEN else plain(part) for part in parts
    ]
    return wrap(title, ", ".join(glued), most_lines)


def wrap(title: str, text: str, most_lines: int | None = None) -> list[str]:
    lines = textwrap.wrap(
        text,
        WIDTH,
        initial_indent=title.ljust(TITLE_WIDTH),
        subsequent_indent=" " * TITLE_WIDTH,
        break_on_hyphens=False,
        max_lines=most_lines,
        placeholder=" ...",
    )
    return [line.replace(_GLUE, " ") for line in lines]


def under(title: str, lines: list[str]) -> list[str]:
    """Returns lines that are never wrapped, with the title beside the first."""
    return [f"{'' if number else title:<{TITLE_WIDTH}}{line}" for number, line in enumerate(lines)]
