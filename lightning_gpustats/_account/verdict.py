"""The verdict that follows from an account."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpustats._account.books import Books
from lightning_gpustats._account.claims import Inconclusive
from lightning_gpustats._records.findings import (
    HEALTHY,
    HEALTHY_SHARE,
    UNDECIDED,
    Account,
    Finding,
    names_a_finding,
)


class Verdict(NamedTuple):
    text: str
    findings: tuple[Finding, ...] = ()
    inconclusive: Inconclusive | None = None
    """Why there is not enough to tell."""


def conclude(
    books: Books,
    *,
    faults: Sequence[Finding] = (),
    is_toy: bool = False,
    against_any_verdict: Inconclusive | None = None,
    against_health: Inconclusive | None = None,
) -> Verdict:
    """Gives the verdict that follows from the books.

    Faults come first. Of a toy, all that is not its own work is too little to matter.
    """
    account = books.account()
    shown = list(books.always_shown)
    inconclusive = against_any_verdict
    if not (inconclusive or is_toy or account.is_mostly_useful):
        largest_s = max((loss.lost_s or 0.0 for loss in account.losses), default=0.0)
        if largest_s >= account.unexplained_s:
            shown += account.notable_losses or account.losses[:1]
        else:
            inconclusive = books.largest_inconclusive() or _unexplained(account)
            # A loss that by itself rules out health stands, whatever the rest of the time is.
            shown += [loss for loss in account.losses if account.share(loss.lost_s) > 1 - HEALTHY_SHARE]

    findings = (*faults, *sorted(dict.fromkeys(shown), key=lambda finding: -(finding.lost_s or 0.0)))
    if faults or books.always_shown or (findings and not inconclusive):
        return Verdict(findings[0].code, findings)
    if inconclusive := inconclusive or against_health:
        return Verdict(f"{UNDECIDED}: {inconclusive.text}", findings, inconclusive)
    return Verdict(HEALTHY)


def with_consequences(verdict: Verdict, consequences: Sequence[Finding]) -> Verdict:
    """Adds findings that follow from others. They are the verdict only where no other finding is."""
    if names_a_finding(verdict.text, verdict.findings) or not consequences:
        return verdict._replace(findings=(*verdict.findings, *consequences))
    return Verdict(consequences[0].code, (*consequences, *verdict.findings))


def _unexplained(account: Account) -> Inconclusive:
    return Inconclusive(f"{account.share(account.unexplained_s):.0%} of the time is unexplained")
