"""The geometry of a plot, as SVG paths in a box that is 1,000 wide and 100 high."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

Span = tuple[float, float]
"""A stretch of the horizontal axis, which runs from 0 to 1."""

_ROUND_TOPS = (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8)


class Path(NamedTuple):
    outline: str
    css: str


@dataclass
class Plot:
    title: str
    scale: list[str]
    """The labels of the vertical axis, from the top."""
    axis: list[str]
    areas: dict[str, str] = field(default_factory=dict)
    """Stacked outlines, by the name that gives each its colour and its place in the legend."""
    paths: list[Path] = field(default_factory=list)
    lanes: dict[str, str] = field(default_factory=dict)
    """Rows of ticks below the plot, by name."""
    notes: list[str] = field(default_factory=list)


def even_spans(columns: int) -> list[Span]:
    return list(pairwise(edge / columns for edge in range(columns + 1)))


def round_up(value: float) -> float:
    """Returns the top of a scale, whose half is a round number too."""
    size = 10.0 ** math.floor(math.log10(max(value, 1e-3)))
    return size * next((top for top in _ROUND_TOPS if top * size >= value), 10)


def stacked(spans: Sequence[Span], columns: Sequence[Mapping[str, float]], top: float) -> dict[str, str]:
    """Returns an area for each name, the first at the bottom. An empty column is a gap."""
    areas = {}
    floors = [0.0] * len(spans)
    for name in dict.fromkeys(name for column in columns for name in column):
        heights = [column.get(name, 0.0) for column in columns]
        if not any(heights):
            continue
        roofs = [floor + height for floor, height in zip(floors, heights, strict=True)]
        along_roof = _corners(zip(spans, roofs, strict=True), top)
        along_floor = _corners(zip(spans, floors, strict=True), top)
        areas[name] = f"M{' '.join([*along_roof, *reversed(along_floor)])}Z"
        floors = roofs
    return areas


def line(spans: Sequence[Span], values: Sequence[float | None], top: float) -> list[Path]:
    """Returns a line over a light area, broken where a value is None."""
    paths = []
    for is_known, pairs in groupby(zip(spans, values, strict=True), lambda pair: pair[1] is not None):
        if is_known:
            corners = _corners(((span, value or 0.0) for span, value in pairs), top)
            outline = f"M{' '.join(corners)}"
            left = corners[0].partition(",")[0]
            paths += [Path(f"{outline}V100H{left}Z", "gs-area"), Path(outline, "gs-line")]
    return paths


def ticks(places: Iterable[float]) -> str:
    """Draws upright strokes over the whole height."""
    return "".join(f"M{1000 * x:.1f},0V100" for x in places)


def _corners(levels: Iterable[tuple[Span, float]], top: float) -> list[str]:
    corners = []
    for span, level in levels:
        y = 100 - 100 * min(max(level / top, 0), 1)
        corners += [f"{1000 * x:.1f},{y:.1f}" for x in span]
    return corners
