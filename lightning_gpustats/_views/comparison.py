"""A comparison of two runs as text."""

import textwrap

from lightning_gpustats._analysis.compare import Comparison, TimeChange
from lightning_gpustats._base.units import WIDTH, millis, number, plain


def headlines(result: Comparison) -> list[str]:
    """The change in the step, then in each rate."""
    ratio = result.b_step_ms / result.a_step_ms
    work = ratio * (1 + result.rates[0].change_pct / 100) if result.rates else 1.0
    remark = ""
    if abs(work - 1) >= 0.2:  # A step that does more is not slower for taking longer.
        remark = f", for {work:.{1 if work > 1 else 2}f} times the work"
    elif abs(result.change_pct) >= 25:
        remark = f", {max(ratio, 1 / ratio):.1f} times {'slower' if ratio > 1 else 'faster'}"
    return [
        f"Step: {millis(result.a_step_ms)} in A, {millis(result.b_step_ms)} in B "
        f"({result.change_pct:+.0f}%{remark})",
        *(f"{r.name}: {number(r.a)} in A, {number(r.b)} in B ({r.change_pct:+.0f}%)" for r in result.rates),
    ]


def cells(changes: tuple[TimeChange, ...]) -> list[tuple[str, str, str, str]]:
    return [
        (c.name, millis(c.a_ms), millis(c.b_ms), ("+" if c.change_ms >= 0 else "") + millis(c.change_ms))
        for c in changes
        if c.a_ms or c.b_ms
    ]


def render(result: Comparison) -> str:
    lines = [
        *headlines(result),
        *result.caveats,
        "",
        f"{'per step':<14}{'A':>12}{'B':>12}{'change':>12}",
        *_table(result.phases),
    ]
    if between := _table(result.between_steps):
        lines += ["not in the step:", *between]
    lines += [
        "",
        "Settings that differ, likeliest cause first:" if result.settings else "No setting differs.",
    ]
    for setting in result.settings:
        hint = f" (may explain {', '.join(setting.may_explain)})" if setting.may_explain else ""
        lines.append(f"  {setting.name}: {setting.a} -> {setting.b}{hint}")
    return "\n".join(textwrap.fill(plain(line), WIDTH, subsequent_indent="    ") for line in lines)


def _table(changes: tuple[TimeChange, ...]) -> list[str]:
    return [f"  {name:<12}{a:>12}{b:>12}{change:>12}" for name, a, b, change in cells(changes)]
