"""An account in the words that the texts and the pages share. Nothing here is escaped."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpustats._outputs import layout
from lightning_gpustats._records.findings import HEALTHY, NOTABLE_SHARE, Account, Finding, Place
from lightning_gpustats._topics import phrases
from lightning_gpustats._util.units import plain

OWN_WORK = "own work"
_LEAST_SPEED_UP = 1.05
_MOST_SPEED_UP = 100


class AccountRow(NamedTuple):
    name: str
    seconds: float
    share: float
    where: tuple[Place, ...] = ()
    advice: str = ""


def rows(account: Account | None, verdict: str) -> list[AccountRow]:
    """Returns the model's own work, the notable losses, and the rest where that is notable."""
    if account is None:
        return []

    def row(name: str, seconds: float, where: tuple[Place, ...] = (), advice: str = "") -> AccountRow:
        if _is_toy(account, verdict):
            return AccountRow(name, seconds, account.share(seconds))
        return AccountRow(name, seconds, account.share(seconds), where, advice)

    losses = [row(loss.code, loss.lost_s or 0.0, loss.where, loss.advice) for loss in account.notable_losses]
    smaller_s = sum(loss.lost_s or 0.0 for loss in account.losses[len(losses) :])
    rest = [
        row("smaller losses", smaller_s),
        row("unexplained", account.unexplained_s, account.unexplained_where),
    ]
    return [row(OWN_WORK, account.useful_s), *losses, *(each for each in rest if each.share >= NOTABLE_SHARE)]


def _is_toy(account: Account, verdict: str) -> bool:
    return verdict == HEALTHY and not account.is_mostly_useful


def speed_up(account: Account | None, verdict: str) -> str:
    """Says what the run could gain if it did nothing but its own work. Empty where that is nothing."""
    if account is None or account.useful_s <= 0 or _is_toy(account, verdict):
        return ""
    times = account.total_s / account.useful_s
    return f"at most {times:.1f} times as fast" if _LEAST_SPEED_UP <= times <= _MOST_SPEED_UP else ""


def place_of(row: AccountRow, *, with_rank: bool) -> str:
    return phrases.place(row.where[0], with_rank=with_rank) if row.where else ""


def lines(
    account: Account | None, verdict: str, told: Sequence[Finding], *, with_rank: bool = False
) -> list[str]:
    """Returns the shares, and a short entry for each loss that is not among those `told` in full."""
    all_rows = rows(account, verdict)
    parts = [f"{row.name} {row.share:.0%}" for row in all_rows]
    if gain := speed_up(account, verdict):
        parts.append(f"so it could be {gain}")
    found = layout.row("Account", parts)
    told_in_full = {(finding.code, finding.advice) for finding in told}
    title = "Lost"
    for row in all_rows:
        if (row.where or row.advice) and (row.name, row.advice) not in told_in_full:
            at = f", at {place_of(row, with_rank=with_rank)}" if row.where else ""
            found += layout.wrap(title, plain(f"{row.share:.0%} {row.name}{at}. {row.advice}"))
            title = ""
    return found
