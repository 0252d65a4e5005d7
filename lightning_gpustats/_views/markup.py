"""The pieces of a page: tags, tables and SVG plots. Any string but a `Markup` is escaped."""

import html
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby

from lightning_gpustats._base.units import plain
from lightning_gpustats._records.summary import BUDGET

Span = tuple[float, float]
"""A stretch of the horizontal axis, which runs from 0 to 1."""


class Markup(str):
    """HTML that is safe as it stands."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    """Empty children are passed over. `css` is the class."""
    named = "".join(f' {"class" if k == "css" else k}="{_escape(v)}"' for k, v in attributes.items())
    inner = "".join(c if isinstance(c, Markup) else _escape(c) for c in children if c)
    return Markup(f"<{name}{named}>{inner}</{name}>")


def table(head: Sequence[str], body: Iterable[Sequence[str]], css: str = "") -> Markup:
    lines = [tag("tr", *(tag("td", cell) for cell in line)) for line in body]
    titles = head and tag("tr", *(tag("th", title) for title in head))
    return tag("div", tag("table", titles, *lines, css=css), css="gs-scroll") if lines else Markup()


def colour(name: str) -> str:
    return f"var(--gs-{name if name in (*BUDGET, 'stalls') else 'backward'})"


def bar(name: str, share: float) -> Markup:
    return tag("span", css="gs-bar", style=f"width:{min(max(share, 0), 1):.1%};background:{colour(name)}")


def stacked(spans: Sequence[Span], columns: Sequence[Mapping[str, float]], top: float) -> list[Markup]:
    """An area for each name, the first at the bottom. An empty column is a gap."""
    floors, areas = [0.0] * len(spans), []
    for name in _names(columns):
        roofs = [floor + column.get(name, 0.0) for floor, column in zip(floors, columns, strict=True)]
        outline = _corners(zip(spans, roofs, strict=True), top)
        outline += reversed(_corners(zip(spans, floors, strict=True), top))
        areas.append(
            tag("path", tag("title", name), d=f"M{' '.join(outline)}Z", style=f"fill:{colour(name)}")
        )
        floors = roofs
    return areas


def legend(columns: Sequence[Mapping[str, float]]) -> Markup:
    keys = (tag("span", tag("i", style=f"background:{colour(name)}"), name) for name in _names(columns))
    return tag("div", *keys, css="gs-legend")


def line(spans: Sequence[Span], values: Sequence[float | None], top: float) -> list[Markup]:
    """A line over a light area, broken where a value is None."""
    marks = []
    for known, pairs in groupby(zip(spans, values, strict=True), lambda pair: pair[1] is not None):
        if known:
            corners = _corners(((span, value or 0.0) for span, value in pairs), top)
            path, left = f"M{' '.join(corners)}", corners[0].partition(",")[0]
            marks += [tag("path", d=f"{path}V100H{left}Z", css="gs-area"), tag("path", d=path, css="gs-line")]
    return marks


def ticks(places: Iterable[float], css: str = "gs-line") -> Markup:
    return tag("path", d="".join(f"M{1000 * x:.1f},0V100" for x in places), css=css)


def lane(name: str, places: Iterable[float]) -> Markup:
    return tag("div", tag("span", name), _svg(name, [ticks(places)]), css="gs-lane")


def plot(
    title: str, marks: list[Markup], top: float, unit: Callable[[float], str], axis: list[str], *notes: str
) -> Markup:
    """The labels are HTML around a stretched SVG, so that they keep their size on any screen."""
    scale = tag("div", *(tag("span", unit(y)) for y in (top, top / 2)), tag("span", "0"), css="gs-scale")
    grid = tag("path", d="M0,0H1000M0,50H1000M0,100H1000", css="gs-grid")
    drawing = tag("div", scale, _svg(title, [grid, *marks]), css="gs-plot")
    labels = tag("div", *(tag("span", label) for label in axis), css="gs-axis")
    return tag("figure", tag("figcaption", title), drawing, labels, *notes)


def round_up(value: float) -> float:
    """The top of a scale, whose half is a round number too."""
    size = 10.0 ** math.floor(math.log10(max(value, 1e-3)))
    return size * next((n for n in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8) if n * size >= value), 10)


def _escape(text: object) -> str:
    return html.escape(plain(text))


def _names(columns: Sequence[Mapping[str, float]]) -> list[str]:
    names = dict.fromkeys(name for column in columns for name in column)
    return [name for name in names if any(column.get(name) for column in columns)]


def _svg(title: str, marks: list[Markup]) -> Markup:
    stretched = {"viewBox": "0 0 1000 100", "preserveAspectRatio": "none"}
    return tag("svg", tag("title", title), *marks, role="img", **stretched)


def _corners(levels: Iterable[tuple[Span, float]], top: float) -> list[str]:
    return [f"{1000 * x:.1f},{100 - 100 * min(max(y / top, 0), 1):.1f}" for span, y in levels for x in span]
