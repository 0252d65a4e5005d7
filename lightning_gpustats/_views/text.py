"""A summary as plain text, 80 columns wide but for long paths, which are never broken."""

import textwrap

from lightning_gpustats._base.units import WIDTH, count, plain
from lightning_gpustats._records.summary import Finding, Hang, Hint, Place, Summary
from lightning_gpustats._views import rows

END_OF_RUN_LINES = 24
_GLUE = "\0"  # A space that does not break. `plain` lets no real one through.
_MOST_LINES = {"gpustats": 1, "Sections": 1, "GPU": 3, "GPUs": 3, "Spent": 1, "Lineage": 1}
_MOST_PLACES, _MOST_GROUPS = 3, 5


def render(run: Summary, *, saved_as: str | None = None, max_lines: int | None = None) -> str:
    """With `max_lines`, long rows are cut, and the findings and hints that do not fit are only named."""

    def row(title: str, parts: list[str]) -> list[str]:
        text = ", ".join(plain(part).replace(" ", _GLUE if len(part) < 40 else " ") for part in parts)
        return _wrap(title, text, _MOST_LINES.get(title, 2) if max_lines else None)

    head = row("gpustats", rows.totals(run))
    if not run.findings:
        verdict = ". ".join(filter(None, (run.verdict or "no findings", run.seen)))
        head += _wrap("Verdict", plain(verdict), 4 if max_lines else None)
        head += _where(run, run.seen_where[: _MOST_PLACES if max_lines else None])
    tail = row("Time", [f"{line} {share}%" for line, share in rows.budget(run).items()])
    tail += [line for title, parts in rows.figures(run).items() for line in row(title, parts)]
    saved = [f"Saved as   {plain(saved_as)}"] if saved_as else []
    body: list[str] = []
    hints: list[str] = []
    notes: list[Finding | Hint] = [*run.findings, *run.hints]
    for position, note in enumerate(notes):
        room = None
        if max_lines:  # One line is kept to name those that follow.
            room = max_lines - len(head + body + tail + hints + saved) - (position < len(notes) - 1)
        if isinstance(note, Finding):
            lines, into = _finding(run, note, "Also" if position else "Verdict", room), body
        else:
            lines, into = _wrap("Hint", plain(f"{note.evidence} {note.advice}"), None), hints
        if room is not None and len(lines) > room and (position or into is hints):
            title = "Also" if into is body else "Hint"
            into += _wrap(title, plain(", ".join(later.code for later in notes[position:])), 1)
            break
        into += lines[:room]
    return "\n".join(head + body + tail + hints + saved)


def hang_rows(hang: Hang) -> list[str]:
    """An indented line for each group of ranks. Of many groups, the smallest ones and the largest."""
    groups, left_out = hang.groups, hang.groups[_MOST_GROUPS - 2 : -1]
    if many := len(groups) > _MOST_GROUPS:
        groups = (*groups[: _MOST_GROUPS - 2], groups[-1])
    cells = [[plain(cell) for cell in rows.stuck(group)] for group in groups]
    who_width, phase_width = (max((len(line[column]) for line in cells), default=0) for column in (0, 1))
    lines = [
        f"  {who:<{who_width}}   {phase:<{phase_width}}   {doing}".rstrip() for who, phase, doing in cells
    ]
    if many:
        others = count(sum(group.count for group in left_out), "more rank")
        lines.append(f"  and {others} at {len(left_out):,} other places")
    return lines


def _wrap(title: str, text: str, most: int | None) -> list[str]:
    lines = textwrap.wrap(
        text,
        WIDTH,
        initial_indent=f"{title:<11}",
        subsequent_indent=" " * 11,
        break_on_hyphens=False,
        max_lines=most,
        placeholder=" ...",
    )
    return [line.replace(_GLUE, " ") for line in lines]


def _where(run: Summary, places: tuple[Place, ...]) -> list[str]:
    several = run.rank_count > 1
    return [
        f"{'' if position else '  Where':<11}{'' if at.share is None else f'{at.share:.0%} '}"
        + plain(rows.place(at, with_rank=several))
        for position, at in enumerate(places)
    ]


def _finding(run: Summary, finding: Finding, title: str, room: int | None) -> list[str]:
    """Where room is short, the lesser places give way to the advice."""
    name = ", ".join(filter(None, (finding.code, rows.loss(finding))))
    evidence = _wrap(title, plain(f"{name}. {finding.evidence}"), None)
    advice = _wrap("  Try", plain(finding.advice), None)
    if finding.code == "hang" and run.hang and run.hang.groups:
        return evidence + hang_rows(run.hang) + advice
    most = None if room is None else min(_MOST_PLACES, max(1, room - len(evidence + advice)))
    return evidence + _where(run, finding.where[:most]) + advice
