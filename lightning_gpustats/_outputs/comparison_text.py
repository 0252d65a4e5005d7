"""A comparison of two runs in words."""

import textwrap
from collections.abc import Sequence

from lightning_gpustats._outputs import caveats, short_names, work
from lightning_gpustats._outputs.comparison import Comparison, TimeChange
from lightning_gpustats._outputs.gate import Gate
from lightning_gpustats._outputs.noise import REPEATS
from lightning_gpustats._util.units import WIDTH, duration, memory, millis, number, plain

_NAME_WIDTH = 42
_NOTABLE_WORK = 0.02
_NOTABLE_PCT = 25
_LEAST_SHOWN_SHARE = 0.001
"""Of the longer side's time. A row with less on both sides says nothing."""


def headlines(result: Comparison) -> list[str]:
    """Returns the change over the whole run and how sure it is, and then the other figures."""
    whole = result.whole_run
    lines = [
        f"Whole run, for each {whole.name}: {both(time(whole.a), time(whole.b))} ({whole.change_pct:+.0f}%)",
        _certainty(result),
        f"Wall time: {both(duration(result.a_wall_s), duration(result.b_wall_s))}",
        f"Step: {both(millis(result.a_step_ms), millis(result.b_step_ms))} "
        f"({result.change_pct:+.0f}%{_remark(result)})",
    ]
    for rate in result.rates:
        lines.append(f"{rate.name}: {both(number(rate.a), number(rate.b))} ({rate.change_pct:+.0f}%)")
    for peak in result.peak_memory_mib:
        sizes = both(memory(peak.a), memory(peak.b))
        lines.append(f"Peak {peak.name} memory: {sizes} ({peak.change_pct:+.0f}%)")
    return lines


def both(in_a: str, in_b: str) -> str:
    return f"{in_a} in A, {in_b} in B"


def _certainty(result: Comparison) -> str:
    noise = result.noise
    size = f"The noise is {noise.pct:.1f}%, by {noise.source}."
    if noise.source != REPEATS:
        size += " Only repeats show a machine that was slower for a whole run."
    direction = "slower" if result.whole_run.change_pct > 0 else "faster"
    sure = "over 99% sure" if noise.confidence > 0.99 else f"{noise.confidence:.0%} sure"
    if noise.is_exceeded:
        return f"B is {direction} ({sure}). {size}"
    if round(noise.confidence, 2) == 0.5:
        return f"The change is within the noise. {size}"
    return f"The change is within the noise (only {sure} that B is {direction}). {size}"


def time(ms: float) -> str:
    """Words a time that may be a few microseconds, as that of one token is."""
    if not ms:
        return "0"
    if abs(ms) < 1:
        return f"{number(1000 * ms)} us"
    return millis(ms)


def _remark(result: Comparison) -> str:
    more_work = result.work_per_step.b / result.work_per_step.a
    if abs(more_work - 1) >= _NOTABLE_WORK:  # A step that does more is not slower for taking longer.
        decimals = 1 if more_work > 1.5 else 2
        return f", for {more_work:.{decimals}f} times the work"
    if abs(result.change_pct) < _NOTABLE_PCT:
        return ""
    ratio = result.b_step_ms / result.a_step_ms
    return f", {ratio:.1f} times slower" if ratio > 1 else f", {1 / ratio:.1f} times faster"


def tables(result: Comparison) -> dict[str, list[TimeChange]]:
    """Returns the tables that have rows, by title. The first two each explain the whole change."""
    unit = result.whole_run.name
    longer_ms = max(result.whole_run.a, result.whole_run.b)
    each_step = result.work_per_step.a
    step = "each step" if unit == work.STEP else f"{caveats.amount(each_step)} {unit}s"
    found = {
        f"by cause, for each {unit}": _with_time(result.account, longer_ms),
        f"by phase, for {step}": _with_time((*result.phases, *result.between_steps), each_step * longer_ms),
        f"inside the model, for {step}": _with_time(result.modules, each_step * longer_ms),
    }
    return {title: changes for title, changes in found.items() if changes}


def _with_time(changes: Sequence[TimeChange], whole_ms: float) -> list[TimeChange]:
    shown = [change for change in changes if max(change.a_ms, change.b_ms) >= _LEAST_SHOWN_SHARE * whole_ms]
    return sorted(shown, key=lambda change: -abs(change.change_ms))


def signed(change: TimeChange) -> str:
    if abs(change.change_ms) < 1e-6 * max(change.a_ms, change.b_ms):  # What is left of rounding.
        return "0"
    return f"+{time(change.change_ms)}" if change.change_ms >= 0 else time(change.change_ms)


def outcome(gate: Gate) -> str:
    return f"The gate {'passes' if gate.passed else 'fails'}: {gate.reason}."


def render(result: Comparison, gate: Gate | None = None) -> str:
    warnings = [f"Warning: {warning}" for warning in result.warnings]
    lines = [*headlines(result), *warnings, *result.caveats]
    for title, changes in tables(result).items():
        lines += ["", *table(title, changes)]
    lines.append("")
    if result.settings:
        lines.append("Settings that differ, likeliest cause first:")
    else:
        lines.append("No setting differs, of those that both have recorded.")
    for setting in result.settings:
        hint = f" (may explain {', '.join(setting.may_explain)})" if setting.may_explain else ""
        lines.append(f"  {setting.name}: {setting.a} -> {setting.b}{hint}")
    if gate:
        lines += ["", outcome(gate)]
    return under_paths(result.a_path, result.b_path, lines)


def under_paths(a_path: str, b_path: str, lines: Sequence[str]) -> str:
    """Joins the lines, wrapped, below the two paths, which are never broken."""
    wrapped = [textwrap.fill(plain(line), WIDTH, subsequent_indent="    ") for line in lines]
    return "\n".join([plain(f"A: {a_path}"), plain(f"B: {b_path}"), *wrapped])


def table(title: str, changes: Sequence[TimeChange]) -> list[str]:
    names = short_names.shorten([plain(change.name) for change in changes], _NAME_WIDTH)
    lines = [f"{title:<{_NAME_WIDTH + 2}}{'A':>12}{'B':>12}{'change':>12}"]
    for name, change in zip(names, changes, strict=True):
        figures = f"{time(change.a_ms):>12}{time(change.b_ms):>12}{signed(change):>12}"
        lines.append(f"  {name:<{_NAME_WIDTH}}{figures}")
    return lines
