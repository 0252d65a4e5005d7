"""The page's table of ranks."""

from typing import NamedTuple

from lightning_gpustats._records.gpu import Gpu
from lightning_gpustats._records.labels import PHASES
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._util.units import memory, millis

_TITLES = ("rank", "own work", "waiting", "GPU busy", "peak", "host")
_MOST_TO_SHOW_ALL = 8
_BUSIEST = 5


class Table(NamedTuple):
    titles: list[str]
    all: list[list[str]]
    busiest: list[list[str]]
    """Empty where the ranks are few enough to take in at once."""


def of(run: Summary) -> Table:
    ranks = every_rank(run)
    cards = {gpu.uuid: gpu for gpu in run.gpus}
    missing = set(run.missing_ranks)

    rows = {
        rank.rank: _cells(rank, cards.get(rank.gpu or ""), is_missing=rank.rank in missing) for rank in ranks
    }
    # A column that no rank has a figure for is left out.
    columns = [place for place in range(len(_TITLES)) if any(row[place] != "-" for row in rows.values())]

    def lines(some: list[Rank]) -> list[list[str]]:
        return [[rows[rank.rank][place] for place in columns] for rank in some]

    busiest = (
        sorted(ranks, key=own_work_ms, reverse=True)[:_BUSIEST] if len(ranks) > _MOST_TO_SHOW_ALL else []
    )
    return Table([_TITLES[place] for place in columns], lines(ranks), lines(busiest))


def every_rank(run: Summary) -> list[Rank]:
    """Returns the ranks in order, with an empty one for each that was never heard.

    None at all for a job of one.
    """
    ranks = {number: Rank(number) for number in run.missing_ranks} | {rank.rank: rank for rank in run.ranks}
    return [ranks[number] for number in sorted(ranks)] if len(ranks) > 1 else []


def phases_ms(rank: Rank) -> dict[str, float]:
    """Returns a rank's phases, with its waits last, so that the rank that the others wait for stands out."""
    if not rank.phases_ms:
        return {}
    phases = {phase: rank.phases_ms.get(phase, 0.0) for phase in PHASES}
    phases["backward"] -= rank.backward_wait_ms or 0.0
    phases["rank_wait"] = phases.pop("rank_wait") + (rank.backward_wait_ms or 0.0)
    return phases


def own_work_ms(rank: Rank) -> float:
    return rank.step_ms - phases_ms(rank).get("rank_wait", 0.0)


def _cells(rank: Rank, card: Gpu | None, *, is_missing: bool) -> list[str]:
    return [
        str(rank.rank),
        millis(own_work_ms(rank)) if rank.phases_ms else "-",
        millis(phases_ms(rank)["rank_wait"]) if rank.phases_ms else "-",
        f"{card.util_pct:.0f}%" if card and card.util_pct is not None else "-",
        memory(card.mem_peak_mib) if card and card.mem_peak_mib else "-",
        "not heard from" if is_missing else rank.host,
    ]
