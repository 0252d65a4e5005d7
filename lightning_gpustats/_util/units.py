"""Numbers and names as the report prints them."""

from collections.abc import Iterable
from datetime import datetime, timezone

MIB = 2**20
WIDTH = 80
"""Of a line of text, in columns."""


def duration(seconds: float) -> str:
    if abs(seconds) < 1:
        return f"{number(seconds / 1e-3)} ms"
    if abs(seconds) < 600:
        return f"{number(seconds)} s"
    if abs(seconds) < 7200:
        return f"{number(seconds / 60)} min"
    return f"{number(seconds / 3600)} h"


def millis(milliseconds: float) -> str:
    return duration(milliseconds / 1000)


def roughly(seconds: float) -> str:
    """Words a time roughly, as in "2 s" and "6 h"."""
    for size_s, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size_s:
            return f"{seconds / size_s:,.0f} {unit}"
    return f"{seconds:.0f} s"


def clock_time(moment: str) -> str:
    """Converts from ISO 8601 to "2026-01-05 03:12:09 UTC". Empty for anything else."""
    try:
        return f"{datetime.fromisoformat(moment).astimezone(timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    except (ValueError, OverflowError, OSError):
        return ""


def memory(mib: float) -> str:
    if abs(mib) < 1024:
        return f"{mib:.0f} MiB"
    return f"{mib / 1024:.1f} GiB"


def energy(joules: float) -> str:
    if joules < 3.6e6:
        return f"{number(joules / 3600)} Wh"
    return f"{number(joules / 3.6e6)} kWh"


def number(value: float) -> str:
    """Words a number with two or three significant digits, as in 0.25, 12.5 and 1,250."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    if abs(value) >= 1:
        return f"{value:.1f}"
    return f"{value:.2f}"


def count(amount: int, noun: str) -> str:
    """Words a count, as in "1 step" and "1,200 steps"."""
    plural = "" if amount == 1 else "s"
    return f"{amount:,} {noun}{plural}"


def ranges(numbers: Iterable[int], separator: str = ",") -> str:
    """Words numbers as ranges, as in "0-4,6-63"."""
    runs: list[list[int]] = []
    for each in sorted(numbers):
        if runs and each == runs[-1][-1] + 1:
            runs[-1].append(each)
        else:
            runs.append([each])
    return separator.join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def plain(text: object) -> str:
    """Returns one line that cannot steer a terminal. Control, bidi and undecodable characters are escaped."""
    return "".join(map(_printable, str(text)))


def _printable(character: str) -> str:
    if character.isprintable() and character != "\N{REPLACEMENT CHARACTER}":
        return character
    return character.encode("unicode_escape").decode()
