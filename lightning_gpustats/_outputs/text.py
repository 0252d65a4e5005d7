"""A summary as plain text. It is 80 columns wide, but for long paths, which are never broken."""

import math
import shlex
from collections.abc import Sequence

from lightning_gpustats._outputs import account_rows, layout, rows
from lightning_gpustats._records.findings import Finding, Hint, Place, names_a_finding
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import phrases
from lightning_gpustats._topics.hangs import table
from lightning_gpustats._util.units import plain

END_OF_RUN_LINES = 24

_MOST_LINES_OF_ROW = {
    "gpustats": 1,
    "Verdict": 4,
    "Sections": 1,
    "GPU": 3,
    "GPUs": 3,
    "Resources": 4,
    "Trace": 4,
    "Spent": 1,
    "Lineage": 1,
}
"""Where lines are short. Any other row gets two."""
_MOST_PLACES = 3


def render(
    run: Summary, *, saved_as: str | None = None, max_lines: int | None = None, path: str = "RUN"
) -> str:
    """Returns the report's text.

    With `max_lines`, long rows are cut, and the faults and hints that do not fit are only named.

    The account then holds all losses but the verdict in short. Its lines do not count toward the limit.
    """
    is_brief = max_lines is not None
    head = _row("gpustats", rows.headline(run), is_brief)
    has_named_verdict = names_a_finding(run.verdict, run.findings)
    if not has_named_verdict:
        verdict = ". ".join(filter(None, (run.verdict or "no findings", run.seen)))
        head += layout.wrap("Verdict", plain(verdict), _MOST_LINES_OF_ROW["Verdict"] if is_brief else None)
        head += _where(run, run.seen_where[:_MOST_PLACES] if is_brief else run.seen_where)
        if run.needs_trace and not run.trace:
            head += _way_to_a_trace(run, saved_as or path)
    figures = _row("Time", _shares_of_time(run), is_brief)
    for title, parts in rows.figures(run).items():
        figures += _row(title, parts, is_brief)
    saved = layout.under("Saved as", [plain(path) for path in (saved_as, rows.trace_file(run)) if path])

    in_short = run.account.notable_losses if run.account and is_brief else ()
    told = [
        finding
        for place, finding in enumerate(run.findings)
        if finding not in in_short or (place == 0 and has_named_verdict)
    ]
    room = math.inf if max_lines is None else max_lines - len(head + figures + saved)
    findings, hints = _findings_and_hints(run, told, room, has_named_verdict=has_named_verdict)
    account = account_rows.lines(run.account, run.verdict, told, with_rank=run.rank_count > 1)
    return "\n".join(head + findings + account + _earlier(run) + figures + hints + saved)


def _way_to_a_trace(run: Summary, path: str) -> list[str]:
    """Words the way to a trace. The command has a line to itself, so that it can be copied."""
    if run.status == "running":
        lead_in = "A trace would tell:"
    else:
        lead_in = "A trace would tell. While such a run goes on, use its path in:"
    return layout.under("  Try", [lead_in, plain(f"lightning-gpustats ask {shlex.quote(path)} --trace 3")])


def _earlier(run: Summary) -> list[str]:
    """Returns the warnings that no longer stand.

    Like the account's, their lines do not count toward a limit.
    """
    lines = []
    for warning in run.warnings:
        said = f"{warning.evidence} {warning.advice}".strip()
        lines += layout.wrap(
            "Earlier", plain(f"{warning.code}, which no longer shows. The warning was: {said}")
        )
    return lines


def _shares_of_time(run: Summary) -> list[str]:
    """Words the budget's shares.

    They are rank zero's. Beside a straggler's figures they would seem wrong, unless that is said.
    """
    shares = [f"{line} {pct}%" for line, pct in rows.budget_pct(run).items()]
    if shares and run.rank_count > 1:
        shares[0] = f"on rank 0: {shares[0]}"
    return shares


def _findings_and_hints(
    run: Summary, told: list[Finding], room: float, *, has_named_verdict: bool
) -> tuple[list[str], list[str]]:
    """Returns the lines of each. The verdict always shows, if need be without its end."""
    findings: list[str] = []
    hints: list[str] = []
    notes: list[Finding | Hint] = [*told, *run.hints]
    for place, note in enumerate(notes):
        left = room - len(findings + hints)
        if place < len(notes) - 1:
            left -= 1  # One line is kept to name those that follow.
        if isinstance(note, Hint):
            title = "Hint"
            lines = layout.wrap(title, plain(f"{note.evidence} {note.advice}"))
        else:
            title = "Verdict" if has_named_verdict and not place else "Also"
            lines = _finding(run, note, title, left)
        into = hints if isinstance(note, Hint) else findings
        if len(lines) <= left:
            into += lines
        elif title == "Verdict":
            into += lines[: int(left)]
        else:
            into += layout.wrap(title, plain(", ".join(later.code for later in notes[place:])), 1)
            break
    return findings, hints


def _finding(run: Summary, finding: Finding, title: str, room: float) -> list[str]:
    """Returns a finding's lines. Where room is short, the lesser places give way to the advice."""
    name = ", ".join(filter(None, (finding.code, rows.loss(finding))))
    evidence = layout.wrap(title, plain(f"{name}. {finding.evidence}"))
    advice = layout.wrap("  Try", plain(finding.advice))
    if finding.code == "hang" and run.hang and run.hang.groups:
        return evidence + table.as_lines(run.hang) + advice
    places = finding.where
    if room < math.inf:
        places = places[: min(_MOST_PLACES, max(1, int(room) - len(evidence + advice)))]
    return evidence + _where(run, places) + advice


def _where(run: Summary, places: Sequence[Place]) -> list[str]:
    lines = []
    for at in places:
        share = "" if at.share is None else f"{at.share:.0%} "
        lines.append(share + plain(phrases.place(at, with_rank=run.rank_count > 1)))
    return layout.under("  Where", lines)


def _row(title: str, parts: list[str], is_brief: bool) -> list[str]:
    return layout.row(title, parts, _MOST_LINES_OF_ROW.get(title, 2) if is_brief else None)
