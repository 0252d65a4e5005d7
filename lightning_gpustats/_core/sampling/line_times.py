"""Sampled time by line of code, in bounded memory."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

from lightning_gpustats._records.stacks import Hotspot
from lightning_gpustats._util import frames

_MOST_SPOTS = 1000
_LEAST_SHARE = 1e-3


class Spot(NamedTuple):
    label: str
    activity: str
    line: frames.Line | None
    call: str = ""


class Amount(NamedTuple):
    seconds: float = 0.0
    samples: int = 0


_NOTHING = Amount()


class LineTimes:
    """Sampled time by line. One thread adds, and any may take a `copy`."""

    def __init__(self, amounts: dict[Spot, Amount] | None = None) -> None:
        self.amounts = amounts or {}

    def add(self, spot: Spot, seconds: float, samples: int) -> None:
        if spot not in self.amounts and len(self.amounts) >= _MOST_SPOTS:
            # Merge the smaller half by label and activity, to make room for lines that turn slow later.
            self.amounts = self._with_lines_of_largest(_MOST_SPOTS // 2)
        before = self.amounts.get(spot, _NOTHING)
        self.amounts[spot] = Amount(before.seconds + seconds, before.samples + samples)

    def copy(self) -> "LineTimes":
        return LineTimes(self.amounts.copy())

    def less(self, other: "LineTimes") -> "LineTimes":
        """Returns the difference, which is never below 0."""
        change = {}
        for spot, amount in self.amounts.copy().items():
            before = other.amounts.get(spot, _NOTHING)
            change[spot] = Amount(
                max(0.0, amount.seconds - before.seconds), max(0, amount.samples - before.samples)
            )
        return LineTimes(change)

    def labels(self) -> set[str]:
        return {spot.label for spot in self.amounts.copy()}

    def sampled(self) -> "LineTimes":
        """Drops the lines that have no sample left, whose seconds are only a rounding error."""
        return LineTimes({spot: amount for spot, amount in self.amounts.items() if amount.samples})

    def without_samples(self) -> "LineTimes":
        return LineTimes({spot: Amount(amount.seconds) for spot, amount in self.amounts.items()})

    def scaled(self, measured_s: Mapping[str, float]) -> "LineTimes":
        """Samples give only the shares within a label. Its seconds are those measured on the tape."""
        amounts = self.amounts.copy()
        sampled_s = defaultdict[str, float](float)
        for spot, amount in amounts.items():
            sampled_s[spot.label] += amount.seconds
        scaled = {}
        for spot, (seconds, samples) in amounts.items():
            if seconds > 0:
                scaled[spot] = Amount(
                    seconds * measured_s.get(spot.label, 0.0) / sampled_s[spot.label], samples
                )
        return LineTimes(scaled)

    def records(self, most: int, approximate: Container[object] = ()) -> tuple[Hotspot, ...]:
        """Returns the `most` largest with their lines, and the rest without."""
        amounts = self._with_lines_of_largest(most)
        least_s = _LEAST_SHARE * sum(amount.seconds for amount in amounts.values())
        records = []
        for spot, (seconds, samples) in amounts.items():
            if seconds > least_s:
                file, number, function = spot.line or ("", 0, "")
                shown_file = frames.shown(file) if file else ""
                record = Hotspot(
                    spot.label,
                    spot.activity,
                    shown_file,
                    number,
                    function,
                    round(seconds, 4),
                    samples,
                    is_approximate=spot.line in approximate,
                    call=spot.call,
                )
                records.append(record)
        return tuple(records)

    def _with_lines_of_largest(self, most: int) -> dict[Spot, Amount]:
        largest_first = sorted(self.amounts.copy().items(), key=lambda entry: -entry[1].seconds)
        merged = LineTimes(dict(largest_first[:most]))
        for spot, amount in largest_first[most:]:
            lineless = spot._replace(line=None, call="")
            before = merged.amounts.get(lineless, _NOTHING)
            merged.amounts[lineless] = Amount(
                before.seconds + amount.seconds, before.samples + amount.samples
            )
        return merged.amounts
