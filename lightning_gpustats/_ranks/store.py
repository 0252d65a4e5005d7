"""Carries readings and summaries to rank zero through the process group's store, on a thread of its own.

Each rank overwrites two keys of its own, so the store does not grow. Nothing here is a collective, and
no key is read before it exists, so no rank ever waits for another. The store outlives a run, and under
torchrun even a restart, so rank zero names each run with a token, and messages without it are ignored.
"""

import dataclasses
import json
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from lightning_gpustats._base.clock import Backoff, Deadline
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._ranks.channel import RankChannel, RankSummary
from lightning_gpustats._ranks.labels import CardValues, GpuLabels, RankInfo
from lightning_gpustats._ranks.merge import Merger
from lightning_gpustats._records import decode
from lightning_gpustats._records.job import JobInfo, Point

_MAX_UNREAD = 64
_POLL_S, _LEAST_LEAD_S, _MOST_LEAD_S = 0.01, 0.05, 2.0
_EMPTY = "{}"


class _StoreChannel(RankChannel):
    last_token: str | None = None
    """Of this process's last run."""

    def __init__(
        self, labels: GpuLabels, info: RankInfo, job: JobInfo, notices: Notices, beat_s: float
    ) -> None:
        super().__init__(labels, info)
        self.lead_s = _LEAST_LEAD_S
        self._store = job.store
        self._peers = range(1, job.world_size)
        self._notices = notices
        self.beat_s = beat_s
        self._token: str | None = None
        self._sent: deque[tuple[str, int, CardValues]] = deque(maxlen=1024)
        self._summaries_due = Backoff(*job.refresh_s)
        self._starting = Deadline(2.0)
        self._final: RankSummary | None = None
        self._closing: Deadline | None = None
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="gpustats-ranks", daemon=True)

    def start(self, summarize: Callable[[], RankSummary]) -> None:
        self.summarize = summarize
        self._thread.start()

    def register(self, cards: dict[str, int]) -> None:
        self.info = dataclasses.replace(self.info, cards=cards)

    def send(self, source: str, step: int, cards: CardValues) -> None:
        self._sent.append((source, step, cards))
        self._woken.set()

    def close(self, final: RankSummary, deadline: Deadline) -> None:
        self._final, self._closing = final, Deadline(deadline.left_s - 0.1)
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join(deadline.left_s)
        type(self).last_token = self._token or self.last_token

    def _serve(self) -> None:
        with self._notices.guard("the exchange between ranks"):
            self.connect()
            self._repeat()
        self._store = None  # This closes our connection.

    def _repeat(self) -> None:
        while (pause_s := self.exchange()) is not None:
            self._woken.wait(pause_s)
            self._woken.clear()

    def connect(self) -> None:
        """A connection of our own, where torch can give one, so that we never hold up the user's."""
        own = self._store.clone() if hasattr(self._store, "clone") else self._store
        self._store = PrefixStore("lightning_gpustats", own)
        self._store.compare_set("zero", "", _EMPTY)  # Reading a key that nobody has set would block.

    def exchange(self) -> float | None:
        """One round of messages. Returns the seconds until the next, or None after the last."""
        raise NotImplementedError

    def _write(self, key: str, **message: object) -> None:
        self._store.set(key, json.dumps({"token": self._token, "sent_at": time.monotonic(), **message}))


class Sender(_StoreChannel):
    """Every rank but zero."""

    _unread: tuple[tuple[str, int, CardValues], ...] = ()
    _zero_sent_at: float | None = None
    _saw_zero_open = False

    def exchange(self) -> float | None:
        closing, zero = self._closing, json.loads(self._store.get("zero"))
        if zero.get("token") != self._token or not self._token:
            if self._token and zero["last_token"] == self._token:  # It has gone on to its next run.
                return None
            if zero.get("token") in (None, self.last_token):  # It has not begun this one.
                return (
                    None if closing and not closing.left_s else 0.02 if self._starting.left_s else self.beat_s
                )
            self._token, self._saw_zero_open = zero["token"], False
        if zero["sent_at"] != self._zero_sent_at:
            self._zero_sent_at, self.heard = zero["sent_at"], {0: (time.monotonic(), zero["status"])}
        self.lead_s = zero["lead_s"]
        sent = (*self._unread, *(self._sent.popleft() for _ in range(len(self._sent))))
        self._unread = tuple(
            item for item in sent[-_MAX_UNREAD:] if item[1] > zero["merged"].get(item[0], -1)
        )
        news = {"readings": self._unread, "energy_j": self.energy_j.copy(), "status": self.status}
        self._write(f"news/{self.info.rank}", info=vars(self.info), **news)
        # A token that was closed when we first saw it may be left from before a restart.
        self._saw_zero_open |= zero["left_s"] is None
        zero_is_closing = self._saw_zero_open and zero["left_s"] is not None
        if closing or zero_is_closing or self._summaries_due.is_due():
            summary = self._final if closing and self._final else self.summarize()
            self._write(f"summary/{self.info.rank}", summary=decode.dump(summary))
        # Rank zero's process takes the store with it, and a call after that prints a C++ trace.
        if closing or (zero_is_closing and zero["left_s"] < 0.5):
            return None
        return 0.2 if zero_is_closing else self.beat_s


class Collector(_StoreChannel):
    """Rank zero. It merges on its own thread, so the training thread's work is the same for any job size."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._token = uuid.uuid4().hex
        self._mergers: defaultdict[str, Merger] = defaultdict(Merger)
        self._seen: dict[str, int] = {}

    def missing_ranks(self) -> tuple[int, ...]:
        heard = {rank for rank, summary in self.summaries.items() if summary.final or not self._closing}
        return tuple(rank for rank in self._peers if rank not in heard)

    def _serve(self) -> None:
        super()._serve()
        self._repeat()  # Where the store has failed, our own card is still charted.

    def connect(self) -> None:
        super().connect()
        self._announce()
        for rank in self._peers:
            for kind in ("news", "summary"):
                self._store.compare_set(f"{kind}/{rank}", "", _EMPTY)

    def exchange(self) -> float | None:
        closing = self._closing
        self.labels.register([self.info])
        while self._sent:
            source, step, cards = self._sent.popleft()
            self._mergers[source].add(0, step, cards)
        awaited: set[int] = set()
        if self._store:
            if closing or self._summaries_due.is_due():  # Before the news: a final summary follows the last.
                news = self._read("summary").items()
                self.summaries = self.summaries | {r: decode.load(RankSummary, m["summary"]) for r, m in news}
            self._read_news()
            awaited = {r for r in self._peers if not (r in self.summaries and self.summaries[r].final)}
        is_last = closing is not None and not (awaited and closing.left_s)
        for merger in self._mergers.values():
            for step, readings in merger.take(set() if is_last else awaited | {0}):
                self.points.append(Point(step, self.labels.chart(readings)))
        delay_s = max((merger.delay_s for merger in self._mergers.values()), default=0.0)
        self.lead_s = min(_LEAST_LEAD_S + 2 * delay_s, _MOST_LEAD_S)
        if self._store:
            self._announce()
        if closing:
            return None if is_last else 2 * _POLL_S
        is_waiting = any(merger.waiting for merger in self._mergers.values())
        return min(max(_POLL_S, delay_s / 2), self.beat_s) if is_waiting else self.beat_s

    def _announce(self) -> None:
        self._write(
            "zero",
            last_token=self.last_token,
            merged={source: merger.merged_step for source, merger in self._mergers.items()},
            lead_s=self.lead_s,
            left_s=self._closing.left_s if self._closing else None,
            status=self.status,
        )

    def _read(self, kind: str) -> dict[int, dict[str, Any]]:
        """What has changed, by rank."""
        keys = [f"{kind}/{rank}" for rank in self._peers]
        news = {}
        for rank, key, raw in zip(self._peers, keys, self._store.multi_get(keys), strict=True):
            if self._seen.get(key) != hash(raw) and (message := json.loads(raw)).get("token") == self._token:
                self._seen[key] = hash(raw)
                news[rank] = message
        return news

    def _read_news(self) -> None:
        news = self._read("news")
        self.labels.register(RankInfo(**message["info"]) for message in news.values())
        self.heard = self.heard | {
            rank: (time.monotonic(), message["status"]) for rank, message in news.items()
        }
        for rank, message in news.items():
            self.energy_j.update(message["energy_j"])
            for source, step, cards in message["readings"]:
                self._mergers[source].add(rank, step, cards)
