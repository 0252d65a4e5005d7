"""A comparison of two runs as text."""

import textwrap

from lightning_gpustats._analysis.compare import Comparison, TimeChange
from lightning_gpustats._base.units import WIDTH, millis, plain


def render(result: Comparison) -> str:
    ratio = result.b_step_ms / result.a_step_ms
    factor = f", {max(ratio, 1 / ratio):.1f} times {'slower' if ratio > 1 else 'faster'}"
    lines = [
        f"Step: {millis(result.a_step_ms)} in A, {millis(result.b_step_ms)} in B "
        f"({result.change_pct:+.0f}%{factor if abs(result.change_pct) >= 25 else ''})",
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
    return [
        f"  {c.name:<12}{millis(c.a_ms):>12}{millis(c.b_ms):>12}"
        f"{('+' if c.change_ms >= 0 else '') + millis(c.change_ms):>12}"
        for c in changes
        if c.a_ms or c.b_ms
    ]
