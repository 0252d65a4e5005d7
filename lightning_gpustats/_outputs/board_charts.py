"""The charts of TensorBoard's Custom Scalars tab.

TensorBoard merges the layouts of all runs, and shows a chart once only if they all describe it alike. So a
chart's pattern never depends on the run, its GPUs or its framework.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from lightning_gpustats._records.metrics import METRICS, Metric

Layout = dict[str, dict[str, list[Any]]]
"""As `add_custom_scalars` takes it: by category and title, a chart's kind and its patterns."""

OVERVIEW = "Overview"
_ANY_PREFIX = "(.*-)?"
"""A logger joins its own prefix on with a dash. Our patterns are also known by this beginning."""
_LOSS = "(?!(.*/)?section/).*([Ll]oss|LOSS|nll|NLL).*"


class _Chart(NamedTuple):
    category: str
    title: str
    pattern: str


def _of_each_gpu(metric: Metric) -> str:
    legacy = rf"|device_id: \d+/{re.escape(metric.legacy)}" if metric.legacy else ""
    return rf"(node\d+_)?(gpu\d+/{metric.key}{legacy})"


def _all_charts() -> Iterator[_Chart]:
    """Lists them in the order of the layout."""
    yield _Chart(OVERVIEW, "Samples per second, of the whole job", "time/job_samples_per_s")
    in_overview = {"util_pct": "GPU utilization (%)", "mem_used_mib": "GPU memory used (MiB)"}
    for metric in METRICS:
        if metric.key in in_overview:
            yield _Chart(OVERVIEW, in_overview[metric.key], f"{_of_each_gpu(metric)}|gpus/{metric.key}_mean")
    # TensorBoard colours lines by run, so phases in one chart could not be told apart.
    yield _Chart(OVERVIEW, "Step (ms)", "time/step_ms")
    yield _Chart(OVERVIEW, "Waiting for data (ms)", "time/data_ms")
    for phase in ("forward", "backward", "optimizer"):
        yield _Chart(OVERVIEW, f"{phase.capitalize()} (ms)", f"time/{phase}_ms")
    yield _Chart(OVERVIEW, "Host memory, of rank 0 (MiB)", "host/rss_mib")

    yield _Chart("Other phases", "Transfer (ms)", "time/transfer_ms")
    yield _Chart("Other phases", "Waiting for other ranks (ms)", "time/rank_wait_ms")
    yield _Chart("Other phases", "Waiting for gradients, within backward (ms)", "time/backward_wait_ms")
    yield _Chart("Other phases", "Other (ms)", "time/other_ms")

    yield _Chart("Rank 0", "Samples per second, of one rank", "time/samples_per_s")
    yield _Chart("Rank 0", "Tokens per second, of one rank", "throughput/tokens_per_s")
    yield _Chart("Rank 0", "Padding (%)", "throughput/padding_pct")
    yield _Chart("Rank 0", "TFLOP per second, of one rank", "throughput/tflops")
    yield _Chart("Rank 0", "MFU (%)", "throughput/mfu_pct")
    yield _Chart("Rank 0", "CPU (% of its cores)", "host/cpu_pct")
    yield _Chart("Rank 0", "Memory of its DataLoader workers (MiB)", "host/workers_rss_mib")

    for metric in METRICS:
        if metric.key not in in_overview:
            yield _Chart("GPUs", metric.title, _of_each_gpu(metric))
    for metric in METRICS:
        yield _Chart("All GPUs", metric.title, f"gpus/{metric.key}_(min|mean|max)")


_CHARTS = tuple(_all_charts())


def layout_for(keys: Iterable[str], stage: str) -> Layout:
    """Returns a chart for each quantity among the keys. A fit's layout begins with the user's loss."""
    lines = "\n".join(keys)
    is_fit = stage == "fit"
    prefix = "(train/)?" if is_fit else f"{stage}/"  # transformers puts that before every key.
    layout: Layout = {OVERVIEW: {"Loss": _multiline(_LOSS)}} if is_fit else {}
    for chart in _CHARTS:
        if re.search(f"^({chart.pattern})$", lines, re.MULTILINE):
            category = chart.category if is_fit else f"{chart.category} ({stage})"
            layout.setdefault(category, {})[chart.title] = _multiline(f"{prefix}({chart.pattern})")
    return layout


def _multiline(pattern: str) -> list[Any]:
    return ["Multiline", [f"{_ANY_PREFIX}{pattern}$"]]


def users_part(layout: Layout) -> Layout:
    """Returns the layout without the charts that this or an earlier release made."""
    kept = {
        category: {title: chart for title, chart in charts.items() if not _is_ours(chart)}
        for category, charts in layout.items()
    }
    return {category: charts for category, charts in kept.items() if charts}


def _is_ours(chart: list[Any]) -> bool:
    patterns = chart[1]
    return len(patterns) == 1 and patterns[0].startswith(_ANY_PREFIX) and patterns[0].endswith("$")


def merged(users: Layout, ours: Layout) -> Layout:
    """Returns the user's categories, and then ours. Of two charts with one title, the user's stays."""
    layout = {category: dict(charts) for category, charts in users.items()}
    for category, charts in ours.items():
        for title, chart in charts.items():
            layout.setdefault(category, {}).setdefault(title, chart)
    return layout
