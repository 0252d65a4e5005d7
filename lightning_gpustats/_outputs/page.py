"""Runs and traces as pages, from templates/. A page has no script, and nothing to fetch."""

import functools
import re
from importlib import resources
from typing import Any

from lightning_gpustats._outputs import (
    account_rows,
    budget,
    call_paths,
    comparison_text,
    plots,
    rank_table,
    rows,
    short_names,
    sweep,
    trace_comparison,
    trace_rows,
)
from lightning_gpustats._outputs.comparison import Comparison
from lightning_gpustats._outputs.gate import Gate
from lightning_gpustats._records.findings import names_a_finding
from lightning_gpustats._records.labels import BUDGET
from lightning_gpustats._records.report import Summary
from lightning_gpustats._records.trace import Trace
from lightning_gpustats._topics import phrases
from lightning_gpustats._topics.hangs import table as hang_table
from lightning_gpustats._util import units


def render(run: Summary, name: str = "") -> str:
    """Returns a run's HTML page. `name` is the run's folder."""
    return _whole_page(run.verdict or run.stage, for_notebook(run, name))


def for_notebook(run: Summary, name: str = "") -> str:
    """Returns one element, whose styles reach nothing outside it."""
    settings = {key: value for key, value in run.settings.items() if value is not None}
    settings |= {f"{job.kind} job": job.id for job in run.jobs}
    settings |= {f"{tracker} run": run_id for tracker, run_id in run.tracker_runs.items()}
    return _fill("run.html", run=run, name=name, settings=settings)


def render_comparison(result: Comparison, a: Summary, b: Summary, gate: Gate | None = None) -> str:
    """Returns a comparison's HTML page. `a` and `b` are each side's first run."""
    lead, *figures = comparison_text.headlines(result)
    body = _fill("comparison.html", result=result, lead=lead, figures=figures, a=a, b=b, gate=gate)
    return _whole_page(lead, body)


def render_trace_comparison(result: trace_comparison.TraceComparison) -> str:
    lead, *figures = trace_comparison.headlines(result)
    return _whole_page(lead, _fill("trace_comparison.html", result=result, lead=lead, figures=figures))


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
    """Reads a template without its line breaks and indents, which would show as gaps between tags."""
    return re.sub(r"\n\s*", "", _read(name))


def _colour(name: str) -> str:
    """Returns the colour for a name.

    The style sheet has one for each line of the budget, for stalls, hangs and an epoch's start.
    """
    is_known = name in (*BUDGET, "stalls", budget.HANG, plots.EPOCH_START)
    return f"var(--gs-{name.replace(' ', '-') if is_known else 'backward'})"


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
        budget=budget,
        call_paths=call_paths,
        names_a_finding=names_a_finding,
        colour=_colour,
        comparison_text=comparison_text,
        hang_table=hang_table,
        phrases=phrases,
        plots=plots,
        rank_table=rank_table,
        rows=rows,
        short_names=short_names,
        trace_comparison=trace_comparison,
        trace_rows=trace_rows,
        units=units,
    )
    return environment
