"""Numbers as in "0-4,6-63"."""

from collections.abc import Iterable
from itertools import groupby


def ranges(numbers: Iterable[int], separator: str = ",") -> str:
    runs = (
        [n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    )
    return separator.join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
