"""A summary, or a comparison, as one page with no script and nothing to fetch."""

from importlib import resources

from lightning_gpustats._analysis.compare import Comparison, TimeChange
from lightning_gpustats._base.units import duration
from lightning_gpustats._records.summary import Finding, Hang, Place, Summary
from lightning_gpustats._views import comparison, plots, rows
from lightning_gpustats._views.markup import Markup, bar, table, tag

_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    "<style>html{color-scheme:light dark;background:#f5f6f8}body{margin:0}"
    "@media(prefers-color-scheme:dark){html{background:#14171c}}</style>"
)
_MOST_GROUPS = 8


def render(run: Summary) -> str:
    return _page(f"{run.verdict or run.stage} - lightning-gpustats", for_notebook(run))


def for_notebook(run: Summary) -> str:
    """One element, whose styles reach nothing outside it."""
    shares = rows.budget(run).items()
    budget = [(line, bar(line, pct / 100), f"{pct}%", duration(run.budget_s[line])) for line, pct in shares]
    figures = [(title, _listed(parts)) for title, parts in rows.figures(run).items() if parts]
    settings = {name: value for name, value in run.settings.items() if value is not None}
    settings |= {f"{job.kind} job": job.id for job in run.jobs}
    settings |= {f"{tracker} run": name for tracker, name in run.tracker_runs.items()}
    return _frame(
        tag(
            "header",
            tag("small", "lightning-gpustats"),
            tag("h1", _listed(rows.totals(run))),
            _identity(run),
        ),
        *_verdict(run),
        _section(
            "Worth trying", *(tag("p", f"{hint.evidence} ", tag("b", hint.advice)) for hint in run.hints)
        ),
        _section("Where the time went", table((), budget, "gs-budget"), table((), figures, "gs-pairs")),
        _section("Over time", *plots.over_time(run)),
        _section("Memory", *plots.memory_use(run)),
        _section("Ranks", *plots.side_by_side(run)),
        _section("Settings", settings and tag("dl", *map(_setting, settings.items()))),
    )


def render_comparison(result: Comparison, a: Summary, b: Summary) -> str:
    step, *rates = comparison.headlines(result)
    longest = max(
        1e-6, *(max(change.a_ms, change.b_ms) for change in (*result.phases, *result.between_steps))
    )

    def pairs(changes: tuple[TimeChange, ...]) -> Markup:
        lines = []
        for change in changes:
            for name, in_a, in_b, difference in comparison.cells((change,)):
                lines.append((name, bar(name, change.a_ms / longest), "A", in_a))
                lines.append((tag("small", difference), bar(name, change.b_ms / longest), "B", in_b))
        return table((), lines, "gs-budget gs-paired")

    settings = [(s.name, str(s.a), str(s.b), ", ".join(s.may_explain)) for s in result.settings]
    body = _frame(
        tag(
            "header", tag("small", "lightning-gpustats"), tag("h1", step), *(tag("p", rate) for rate in rates)
        ),
        _section("Read with care", *(tag("p", caveat) for caveat in result.caveats), css="gs-finding"),
        _section("Per step", pairs(result.phases)),
        _section("Not in the step", pairs(result.between_steps)),
        _section(
            "Settings that differ, likeliest cause first",
            table(("setting", "A", "B", "may explain"), settings, "gs-pairs") or tag("p", "None."),
        ),
        *_one_of_two("A", a),
        *_one_of_two("B", b),
    )
    return _page(f"{step} - lightning-gpustats", body)


def _one_of_two(name: str, run: Summary) -> list[Markup]:
    header = tag("header", tag("h1", f"{name}: ", _listed(rows.totals(run))), _identity(run))
    return [header, *_verdict(run), _section(f"{name} over time", *plots.over_time(run))]


def _page(title: str, body: str) -> str:
    head = _HEAD + tag("title", title)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{body}</body></html>\n'


def _frame(*parts: Markup) -> Markup:
    style = Markup(resources.files("lightning_gpustats._views").joinpath("report.css").read_text("utf-8"))
    # The other classes keep a notebook from reading "$" in a name as mathematics.
    return tag("div", tag("style", style), *parts, css="gpustats tex2jax_ignore mathjax_ignore")


def _section(title: str, *parts: object, css: str = "") -> Markup:
    return tag("section", tag("h2", title), *parts, css=css) if any(parts) else Markup()


def _listed(parts: list[str]) -> Markup:
    """With commas, where a narrow screen breaks the line."""
    return Markup(
        " ".join(tag("span", part, css="gs-part") for part in [*(f"{p}," for p in parts[:-1]), parts[-1]])
    )


def _identity(run: Summary) -> Markup:
    own = run.rank_zero
    return tag("small", " · ".join(filter(None, (own.gpu_name, own.host, run.run_id))))


def _setting(pair: tuple[str, object]) -> Markup:
    return tag("div", tag("dt", pair[0]), tag("dd", str(pair[1])))


def _verdict(run: Summary) -> list[Markup]:
    if run.findings:
        return [_finding(run, f, "Also" if n else "Verdict") for n, f in enumerate(run.findings)]
    verdict, _, reason = (run.verdict or "no findings").partition(": ")
    notes = (tag("p", note) for note in (reason, run.seen) if note)
    return [_section("Verdict", tag("h3", verdict), *notes, _places(run, run.seen_where), css="gs-calm")]


def _finding(run: Summary, finding: Finding, title: str) -> Markup:
    hang = run.hang if finding.code == "hang" and run.hang and run.hang.groups else None
    return _section(
        title,
        tag("h3", f"{finding.code} ", tag("small", rows.loss(finding))),
        tag("p", finding.evidence),
        _groups(hang) if hang else _places(run, finding.where),
        finding.advice and tag("p", tag("b", "Try: "), finding.advice, css="gs-advice"),
        css="gs-finding",
    )


def _places(run: Summary, places: tuple[Place, ...]) -> Markup:
    several = run.rank_count > 1
    shares = ("" if at.share is None else f"{at.share:.0%}" for at in places)
    lines = (tag("code", rows.place(at, with_rank=several)) for at in places)
    return table((), zip(shares, lines, strict=True), "gs-places")


def _groups(hang: Hang) -> Markup:
    blocks = []
    for group in hang.groups:
        who, phase, doing = rows.stuck(group)
        frames = (tag("div", tag("code", rows.place(at))) for at in group.stack)
        stack = group.stack and tag("details", tag("summary", "Stack, innermost first"), *frames)
        name = tag("div", tag("b", who), phase and f" in {phase}", title=group.ranks)
        blocks.append(tag("div", name, tag("code", doing), stack, css="gs-group"))
    rest = blocks[_MOST_GROUPS:]
    return tag("div", *blocks[:_MOST_GROUPS], rest and tag("details", tag("summary", "More groups"), *rest))
