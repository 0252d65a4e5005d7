"""Sampled time by line, in bounded memory."""

from collections import defaultdict
from collections.abc import Mapping

from lightning_gpustats._base import frames
from lightning_gpustats._records.evidence import Hotspot

Key = tuple[str, str, frames.Line | None]
"""The label, the activity and the line."""
_MAX_KEYS = 1000


class Hotspots:
    """One thread adds, and any may take a `copy`."""

    def __init__(self, sums: dict[Key, tuple[float, int]] | None = None) -> None:
        self.sums = sums or {}

    def add(self, key: Key, seconds: float, samples: int) -> None:
        if key not in self.sums and len(self.sums) >= _MAX_KEYS:
            # The lesser half gives up its lines, so that one that turns slow late still finds room.
            self.sums = self._merged(_MAX_KEYS // 2)
        before_s, before = self.sums.get(key, (0.0, 0))
        self.sums[key] = before_s + seconds, before + samples

    def copy(self) -> "Hotspots":
        return Hotspots(self.sums.copy())

    def since(self, earlier: "Hotspots") -> "Hotspots":
        change = self.copy()
        for key, (seconds, samples) in earlier.sums.items():
            if key in change.sums:
                change.sums[key] = (
                    max(0.0, change.sums[key][0] - seconds),
                    max(0, change.sums[key][1] - samples),
                )
        return change

    def scaled(self, measured_s: Mapping[str, float]) -> "Hotspots":
        """Samples give only the shares within a label. Its time is the timer's."""
        sums, sampled_s = self.sums.copy(), defaultdict[str, float](float)
        for (label, _, _), (seconds, _) in sums.items():
            sampled_s[label] += seconds
        return Hotspots(
            {k: (s * measured_s.get(k[0], 0.0) / sampled_s[k[0]], n) for k, (s, n) in sums.items() if s > 0}
        )

    def _merged(self, most: int) -> dict[Key, tuple[float, int]]:
        merged: dict[Key, tuple[float, int]] = {}
        for place, (key, (seconds, samples)) in enumerate(
            sorted(self.sums.copy().items(), key=lambda e: -e[1][0])
        ):
            key = key if place < most else (key[0], key[1], None)
            before_s, before = merged.get(key, (0.0, 0))
            merged[key] = before_s + seconds, before + samples
        return merged

    def records(self, most: int) -> tuple[Hotspot, ...]:
        """The largest with their lines, and the rest without."""
        merged = self._merged(most)
        least_s = 1e-3 * sum(seconds for seconds, _ in merged.values())
        return tuple(
            Hotspot(
                label,
                activity,
                frames.shown(file) if file else "",
                number,
                function,
                round(seconds, 4),
                samples,
            )
            for (label, activity, line), (seconds, samples) in merged.items()
            for file, number, function in [line or ("", 0, "")]
            if seconds > least_s
        )
