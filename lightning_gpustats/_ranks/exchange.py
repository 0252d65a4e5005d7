"""What a run hands to rank zero, and how that goes where there is one process."""

from collections import deque
from dataclasses import dataclass

from lightning_gpustats._ranks.roster import CardValues, Roster, Seat
from lightning_gpustats._records.summary import Gpu, Rank


@dataclass(frozen=True)
class Share:
    """One rank's part of the summary."""

    rank: Rank
    gpus: tuple[Gpu, ...] = ()
    final: bool = False


class Exchange:
    """No method blocks but `close`. The attributes are filled on rank zero alone."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.charts: deque[tuple[int, dict[str, float]]] = deque()
        """All ranks' keys for one x, for the training thread to take."""
        self.shares: dict[int, Share] = {}
        """The other ranks' latest."""
        self.energy_j: dict[str, float] = {}
        """The other ranks', by board."""

    def sit(self, seat: Seat) -> None:
        self.roster.learn([seat])

    def send(self, x: int, cards: CardValues, energy_j: dict[str, float]) -> None:
        """Call it in the order of x."""
        self.charts.append((x, self.roster.chart([cards])))

    def share(self, share: Share) -> None:
        """One process has nobody to tell."""

    def missing_ranks(self) -> tuple[int, ...]:
        return ()

    def close(self, wait_s: float) -> None:
        """One process has nobody to wait for."""
