"""Runs and traces as pages, from templates/. A page has no script, and nothing to fetch."""

import functools
import re
from importlib import resources
from typing import Any

from lightning_gpustats._outputs import (
    account_rows,
    call_paths,
    comparison_text,
    plots,
    rank_table,
    rows,
    sweep,
    trace_rows,
)
from lightning_gpustats._outputs.comparison import Comparison
from lightning_gpustats._records.findings import names_a_finding
from lightning_gpustats._records.labels import BUDGET
from lightning_gpustats._records.report import Summary
from lightning_gpustats._records.trace import Trace
from lightning_gpustats._topics import phrases
from lightning_gpustats._topics.hangs import table as hang_table
from lightning_gpustats._util import units


def render(run: Summary, name: str = "") -> str:
    """`name` is the run's folder."""
    return _whole_page(run.verdict or run.stage, for_notebook(run, name))


def for_notebook(run: Summary, name: str = "") -> str:
    """One element, whose styles reach nothing outside it."""
    settings = {key: value for key, value in run.settings.items() if value is not None}
    settings |= {f"{job.kind} job": job.id for job in run.jobs}
    settings |= {f"{tracker} run": run_id for tracker, run_id in run.tracker_runs.items()}
    return _fill("run.html", run=run, name=name, settings=settings)


def render_comparison(result: Comparison, a: Summary, b: Summary) -> str:
    lead, *figures = comparison_text.headlines(result)
    times_ms = [ms for change in (*result.phases, *result.between_steps) for ms in (change.a_ms, change.b_ms)]
    body = _fill(
        "comparison.html",
        result=result,
        lead=lead,
        figures=figures,
        a=a,
        b=b,
        longest_ms=max(1e-6, *times_ms),
    )
    return _whole_page(lead, body)


def render_sweep(result: sweep.Sweep) -> str:
    highest = max(entry.rate or 0.0 for entry in result.runs)
    return _whole_page(
        units.count(len(result.runs), "run"), _fill("sweep.html", result=result, highest=highest, sweep=sweep)
    )


def render_trace(trace: Trace) -> str:
    return _whole_page(trace.verdict, _fill("trace.html", trace=trace))


def _whole_page(title: str, body: str) -> str:
    return f"<!doctype html>\n{_fill('page.html', title=title, body=body)}\n"


def _fill(template: str, **values: object) -> str:
    return str(_environment().get_template(template).render(values))


def _read(name: str) -> str:
    return resources.files(__package__).joinpath("templates").joinpath(name).read_text("utf-8")


def _load_template(name: str) -> str:
    """Without its line breaks and indents, which would show as gaps between tags."""
    return re.sub(r"\n\s*", "", _read(name))


def _colour(name: str) -> str:
    """The style sheet has one for each line of the budget, and for stalls."""
    return f"var(--gs-{name if name in (*BUDGET, 'stalls') else 'backward'})"


@functools.cache
def _environment() -> Any:
    import jinja2  # Only now, since most runs and commands make no page.
    from markupsafe import Markup

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_load_template),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # Escaping leaves control and bidi characters alone, and a name could mislead with those.
        finalize=lambda value: value if isinstance(value, Markup) else units.plain(value),
    )
    environment.globals.update(
        style_sheet=Markup(_read("report.css")),
        account_rows=account_rows,
        call_paths=call_paths,
        names_a_finding=names_a_finding,
        colour=_colour,
        comparison_text=comparison_text,
        hang_table=hang_table,
        phrases=phrases,
        plots=plots,
        rank_table=rank_table,
        rows=rows,
        trace_rows=trace_rows,
        units=units,
    )
    return environment
