"""An account in the words that the texts and the pages share. Nothing here is escaped."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpustats._outputs import layout
from lightning_gpustats._records.findings import NOTABLE_SHARE, Account, Finding
from lightning_gpustats._topics import phrases
from lightning_gpustats._util.units import plain

OWN_WORK = "the model's own work"
_LEAST_SPEED_UP = 1.05
_MOST_SPEED_UP = 100


class Row(NamedTuple):
    name: str
    seconds: float
    share: float
    loss: Finding | None = None


def rows(account: Account | None) -> list[Row]:
    """Returns the model's own work, the notable losses, and what is unexplained if that is notable."""
    if account is None:
        return []
    found = [Row(OWN_WORK, account.useful_s, account.share(account.useful_s))]
    found += [
        Row(loss.code, loss.lost_s or 0.0, account.share(loss.lost_s), loss)
        for loss in account.notable_losses
    ]
    if account.share(account.unexplained_s) >= NOTABLE_SHARE:
        found.append(Row("unexplained", account.unexplained_s, account.share(account.unexplained_s)))
    return found


def speed_up(account: Account | None) -> str:
    """Says what the run could gain if it did nothing but its own work. Empty where that is nothing."""
    if account is None or account.useful_s <= 0:
        return ""
    times = account.total_s / account.useful_s
    return f"at most {times:.1f} times as fast" if _LEAST_SPEED_UP <= times <= _MOST_SPEED_UP else ""


def place_of(loss: Finding, *, with_rank: bool) -> str:
    return phrases.place(loss.where[0], with_rank=with_rank) if loss.where else ""


def lines(account: Account | None, told: Sequence[Finding], *, with_rank: bool = False) -> list[str]:
    """Returns the shares, and a short entry for each loss that is not among those `told` in full."""
    all_rows = rows(account)
    parts = [f"{'own work' if row.name == OWN_WORK else row.name} {row.share:.0%}" for row in all_rows]
    if gain := speed_up(account):
        parts.append(f"so it could be {gain}")
    found = layout.row("Account", parts)
    told_in_full = {(finding.code, finding.advice) for finding in told}
    title = "Lost"
    for name, _, share, loss in all_rows:
        if loss and (loss.code, loss.advice) not in told_in_full:
            place = place_of(loss, with_rank=with_rank)
            at = f", at {place}" if place else ""
            found += layout.wrap(title, plain(f"{share:.0%} {name}{at}. {loss.advice}"))
            title = ""
    return found
