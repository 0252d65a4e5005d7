"""Says what changed from one profiler trace to another: by part, phase, operator and kernel."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from lightning_gpustats._outputs import comparison_text, trace_rows
from lightning_gpustats._outputs.comparison import MeasuredChange, NotComparable, TimeChange, largest_first
from lightning_gpustats._records.findings import UNDECIDED
from lightning_gpustats._records.trace import Trace, TraceRank

_MOST_ROWS = 100
_MOST_ROWS_IN_TEXT = 8

Rows = Iterable[tuple[str, float]]
"""Names, each with its ms in the whole of one file."""


@dataclass(frozen=True)
class TraceComparison:
    """Two traces, compared.

    Each time is for one "step" or for the whole "trace", as `total.name` says, and is the ranks' mean.
    """

    a_path: str
    b_path: str
    a_verdict: str
    b_verdict: str
    total: MeasuredChange
    """The GPU's time in ms. Where there is no GPU work, that of the operators on the host."""
    is_on_gpu: bool
    parts: tuple[TimeChange, ...]
    """These add up to the total. Like the tables below, they have the largest change first."""
    phases: tuple[TimeChange, ...]
    operators: tuple[TimeChange, ...]
    kernels: tuple[TimeChange, ...]
    warnings: tuple[str, ...]


def compare(a: Trace, b: Trace, a_path: str, b_path: str) -> TraceComparison:
    """Compares traces whose tables are whole, so that a name one lacks took no time. Raises NotComparable."""
    ranks = (*a.ranks, *b.ranks)
    is_on_gpu = all(rank.total_ms for rank in ranks)
    if not is_on_gpu and any(rank.kernels for rank in ranks):
        raise NotComparable("cannot compare: one trace has GPU work, and another has none")
    has_steps = all(rank.steps for rank in ranks)

    def changes(read: Callable[[TraceRank], Rows]) -> tuple[TimeChange, ...]:
        return tuple(largest_first(_mean(a, read, has_steps), _mean(b, read, has_steps)))

    parts = changes(_parts) if is_on_gpu else ()
    operators = changes(_operators if is_on_gpu else _cpu_operators)
    a_ms = sum(change.a_ms for change in parts or operators)
    b_ms = sum(change.b_ms for change in parts or operators)
    if not (a_ms and b_ms):
        raise NotComparable(f"cannot compare: {b_path if a_ms else a_path} has no kernel and no operator")
    return TraceComparison(
        a_path=a_path,
        b_path=b_path,
        a_verdict=a.verdict,
        b_verdict=b.verdict,
        total=MeasuredChange.of("step" if has_steps else "trace", a_ms, b_ms),
        is_on_gpu=is_on_gpu,
        parts=parts,
        phases=changes(_phases) if all(any(_phases(rank)) for rank in ranks) else (),
        operators=operators[:_MOST_ROWS],
        kernels=changes(_kernels)[:_MOST_ROWS],
        warnings=tuple(_warnings(a, b, has_steps=has_steps, is_on_gpu=is_on_gpu)),
    )


def _mean(trace: Trace, read: Callable[[TraceRank], Rows], has_steps: bool) -> dict[str, float]:
    times = defaultdict[str, float](float)
    for rank in trace.ranks:
        steps = (rank.steps or 1) if has_steps else 1
        for name, ms in read(rank):
            times[name] += ms / steps / trace.rank_count
    return times


def _parts(rank: TraceRank) -> Rows:
    busy = [(part.name, part.ms) for part in trace_rows.time_parts(rank) if part.name != "idle"]
    idle = [(f"idle: {trace_rows.cause(name)}", ms) for name, ms in rank.idle_by_cause_ms.items()]
    return [*busy, *idle]


def _phases(rank: TraceRank) -> Rows:
    return [(phase.name, phase.gpu_ms) for phase in rank.phases if phase.gpu_ms is not None]


def _operators(rank: TraceRank) -> Rows:
    named = [(each.name, each.gpu_ms) for each in rank.operators]
    return [*named, ("(no operator)", rank.without_operator_ms or 0.0)]


def _cpu_operators(rank: TraceRank) -> Rows:
    return [(each.name, each.cpu_ms) for each in rank.cpu_operators]


def _kernels(rank: TraceRank) -> Rows:
    return [(each.name, each.gpu_ms) for each in rank.kernels]


def _warnings(a: Trace, b: Trace, *, has_steps: bool, is_on_gpu: bool) -> Iterator[str]:
    if not has_steps:
        yield "Not every trace marks its steps, so the totals may cover other amounts of work."
    in_a, in_b = (" and ".join(sorted({rank.gpu for rank in each.ranks if rank.gpu})) for each in (a, b))
    if in_a and in_b and in_a != in_b:
        yield f"A and B ran on other hardware: the GPU is {in_a} in A and {in_b} in B."
    if a.rank_count != b.rank_count:
        yield f"The number of files is {a.rank_count} in A and {b.rank_count} in B. Times are their means."
    for name, trace in (("A", a), ("B", b)):
        if is_on_gpu and trace.verdict.startswith(UNDECIDED):
            yield f"{name}: {trace.verdict}."


def headlines(result: TraceComparison) -> list[str]:
    total = result.total
    what = "GPU time" if result.is_on_gpu else "Operators' time on the CPU"
    span = "for each step" if total.name == "step" else "in the whole trace"
    times = comparison_text.both(comparison_text.time(total.a), comparison_text.time(total.b))
    verdicts = [verdict.partition(":")[0] for verdict in (result.a_verdict, result.b_verdict)]
    return [
        f"{what}, {span}: {times} ({total.change_pct:+.0f}%)",
        f"Verdict: {comparison_text.both(*verdicts)}",
    ]


def tables(result: TraceComparison, most_rows: int) -> dict[str, list[TimeChange]]:
    """Returns the tables that have rows, by title. The parts are never cut, so that they add up."""
    kernels = [
        TimeChange(trace_rows.kernel_name(each.name), each.a_ms, each.b_ms, each.change_ms)
        for each in result.kernels[:most_rows]
    ]
    found = {
        "by part": list(result.parts),
        "by the phase that launched it": list(result.phases),
        "by operator": list(result.operators[:most_rows]),
        "by kernel": kernels,
    }
    with_time = {title: [each for each in rows if each.a_ms or each.b_ms] for title, rows in found.items()}
    return {title: rows for title, rows in with_time.items() if rows}


def as_text(result: TraceComparison) -> str:
    lines = [*headlines(result), *(f"Warning: {warning}" for warning in result.warnings)]
    for title, changes in tables(result, _MOST_ROWS_IN_TEXT).items():
        lines += ["", *comparison_text.table(title, changes)]
    return comparison_text.under_paths(result.a_path, result.b_path, lines)
