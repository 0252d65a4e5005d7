"""Carries windows and summaries to rank zero through the process group's store, on a thread of its own.

Each rank overwrites two keys of its own, so the store does not grow. Nothing here is a collective, and
no key is read before it exists, so no rank ever waits for another.
"""

import dataclasses
import json
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from lightning_gpustats._base.clock import Deadline
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._ranks.exchange import Exchange, Share
from lightning_gpustats._ranks.roster import CardValues, Roster, Seat
from lightning_gpustats._records import decode

# A rank holds a window back for up to 10 s while its driver is slow.
PATIENCE_S = 12.0
_MAX_UNREAD = 64
_MAX_PENDING = 1024
_POLL_S, _MAX_POLL_S = 0.02, 1.0
_EMPTY = "{}"


class _StoreExchange(Exchange):
    def __init__(self, roster: Roster, store: Any, seat: Seat, notices: Notices) -> None:
        super().__init__(roster)
        self._seat = seat
        self._notices = notices
        self._own_energy_j: dict[str, float] = {}
        self._windows: deque[tuple[int, CardValues]] = deque(maxlen=_MAX_PENDING)
        self._share: Share | None = None
        self._closing: Deadline | None = None
        self._store: Any = None
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._serve, args=(store,), name="gpustats-ranks", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def sit(self, seat: Seat) -> None:
        self._seat = seat
        self._woken.set()

    def send(self, x: int, cards: CardValues, energy_j: dict[str, float]) -> None:
        self._own_energy_j = energy_j
        self._windows.append((x, cards))
        self._woken.set()

    def share(self, share: Share) -> None:
        self._share = share
        self._woken.set()

    def close(self, wait_s: float) -> None:
        self._closing = Deadline(max(0.0, wait_s - 0.1))
        self._woken.set()
        self._thread.join(wait_s)
        if not self._thread.is_alive():
            self._store = None  # This closes our connection.

    def _serve(self, store: Any) -> None:
        with self._notices.guard("the exchange between ranks"):
            # A connection of our own, where torch can give one, so that we never hold up the user's.
            self._store = PrefixStore(
                "lightning_gpustats", store.clone() if hasattr(store, "clone") else store
            )
            # The group may outlive a run. Each rank counts its runs, and older messages are ignored.
            self._run = self._store.add(f"runs/{self._seat.rank}", 1)
            self._work()
            return
        self._go_on_alone()

    def _go_on_alone(self) -> None:
        """After the store has failed."""

    def _work(self) -> None:
        raise NotImplementedError

    def _sleep(self, seconds: float | None) -> bool:
        """Until there is news. Tells whether the run has ended."""
        self._woken.wait(seconds)
        self._woken.clear()
        return self._closing is not None

    def _write(self, key: str, **message: object) -> None:
        self._store.set(key, json.dumps({"run": self._run, **message}))

    def _decode(self, raw: bytes) -> dict[str, Any]:
        message = json.loads(raw)
        return message if message.get("run") == self._run else {}


class Sender(_StoreExchange):
    """Every rank but zero."""

    def _work(self) -> None:
        self._store.compare_set("logged", "", _EMPTY)
        unread: list[tuple[int, CardValues]] = []
        shared, last_x = None, -1
        while True:
            ended = self._sleep(None)
            share = self._share  # Taken first: a final share must follow the last window.
            while self._windows:
                unread.append(self._windows.popleft())
                last_x = unread[-1][0]
            logged = self._decode(self._store.get("logged")).get("x", -1)
            unread = [window for window in unread[-_MAX_UNREAD:] if window[0] > logged]
            self._write(
                f"windows/{self._seat.rank}",
                seat=vars(self._seat),
                windows=unread,
                last_x=last_x,
                energy_j=self._own_energy_j,
            )
            if share is not None and share is not shared:
                self._write(f"share/{self._seat.rank}", share=dataclasses.asdict(share))
                shared = share
            if ended or (shared and shared.final):  # Rank zero may exit now, and the store with it.
                return


@dataclass
class _Point:
    windows: dict[int, CardValues] = field(default_factory=dict)
    since: float | None = None
    """When rank zero's own window came."""


class Collector(_StoreExchange):
    """Rank zero. It merges on its own thread, so the training thread's work is the same for any job size."""

    def __init__(self, roster: Roster, store: Any, seat: Seat, notices: Notices, world_size: int) -> None:
        super().__init__(roster, store, seat, notices)
        self._peers = range(1, world_size)
        self._points: dict[int, _Point] = {}
        self._logged_x = -1
        self._reached: dict[int, int] = {}
        self._seen: dict[str, int] = {}
        self._silent: set[int] = set()
        self._missed: frozenset[int] = frozenset()

    def missing_ranks(self) -> tuple[int, ...]:
        heard = {rank for rank, share in self.shares.items() if share.final or self._closing is None}
        return tuple(rank for rank in self._peers if rank in self._missed or rank not in heard)

    def _work(self) -> None:
        for rank in self._peers:  # Reading a key that nobody has set would block.
            for kind in ("windows", "share"):
                self._store.compare_set(f"{kind}/{rank}", "", _EMPTY)
        poll_s: float | None = None
        while True:
            ended = self._sleep(poll_s)
            self.roster.learn([self._seat])
            while self._windows:
                x, cards = self._windows.popleft()
                point = self._points.setdefault(x, _Point())
                point.windows[0], point.since = cards, time.monotonic()
                poll_s = None
            if ended or self._share:
                self._share = None
                self._read_shares()
            self._read_windows()
            done = self._closing is not None and ended and (not self._closing.left_s or self._all_final())
            waiting = self._log_points(everything=done)
            if done:
                return
            poll_s = _POLL_S if ended else min(2 * (poll_s or _POLL_S), _MAX_POLL_S) if waiting else None

    def _go_on_alone(self) -> None:
        self._missed = frozenset(self._peers)
        self._windows.extendleft(
            (x, p.windows[0]) for x, p in sorted(self._points.items())[::-1] if 0 in p.windows
        )
        while True:
            ended = self._closing is not None
            self.roster.learn([self._seat])
            while self._windows:
                x, cards = self._windows.popleft()
                self.charts.append((x, self.roster.chart([cards])))
            if ended:
                return
            self._sleep(None)

    def _all_final(self) -> bool:
        return sum(share.final for share in self.shares.values()) == len(self._peers)

    def _news(self, kind: str) -> dict[int, dict[str, Any]]:
        keys = [f"{kind}/{rank}" for rank in self._peers]
        news = {}
        for rank, key, raw in zip(self._peers, keys, self._store.multi_get(keys), strict=True):
            if self._seen.get(key) != hash(raw) and (message := self._decode(raw)):
                self._seen[key] = hash(raw)
                news[rank] = message
        return news

    def _read_shares(self) -> None:
        news = {rank: decode.load(Share, message["share"]) for rank, message in self._news("share").items()}
        self.shares = {**self.shares, **news}

    def _read_windows(self) -> None:
        news = self._news("windows")
        self.roster.learn(Seat(**message["seat"]) for message in news.values())
        energy_j = dict(self.energy_j)
        for rank, message in news.items():
            energy_j.update(message["energy_j"])
            if message["last_x"] > self._reached.get(rank, -1):
                self._reached[rank] = message["last_x"]
                self._silent.discard(rank)
            for x, cards in message["windows"]:
                if x > self._logged_x and (x in self._points or len(self._points) < _MAX_PENDING):
                    self._points.setdefault(x, _Point()).windows[rank] = cards
        self.energy_j = energy_j

    def _log_points(self, *, everything: bool) -> bool:
        """Chart the points that nobody more is awaited for. Tells whether one of our own still waits."""
        logged_before, waiting = self._logged_x, False
        for x in sorted(x for x, point in self._points.items() if point.since is not None):
            point = self._points[x]
            # A rank that has passed x, or has ended, had no point there: ranks may disagree on stopping.
            behind = {
                rank
                for rank in self._peers
                if self._reached.get(rank, -1) < x and not (rank in self.shares and self.shares[rank].final)
            }
            is_overdue = (
                time.monotonic() - (point.since or 0.0) > PATIENCE_S or len(self._points) >= _MAX_PENDING
            )
            if behind - self._silent and not (everything or is_overdue):
                waiting = True
                break
            self._silent |= behind
            self._missed |= behind
            self.charts.append((x, self.roster.chart(point.windows[rank] for rank in sorted(point.windows))))
            self._logged_x = x
        if self._logged_x != logged_before:
            self._points = {x: point for x, point in self._points.items() if x > self._logged_x}
            self._write("logged", x=self._logged_x)
        return waiting


def connect(roster: Roster, store: Any, seat: Seat, notices: Notices, world_size: int) -> Exchange:
    exchange = (
        Sender(roster, store, seat, notices)
        if seat.rank
        else Collector(roster, store, seat, notices, world_size)
    )
    exchange.start()
    return exchange
