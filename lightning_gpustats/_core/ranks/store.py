"""What all ranks share in talking through the process group's store, on a thread of their own.

Each rank overwrites three keys of its own, so the store does not grow. Nothing here is a collective. No key
is read before it exists, so no rank ever waits for another. The store outlives a run, and under torchrun even
a restart. So rank zero names each run with a token, and messages without it are ignored.

    key            written by   holds
    zero           rank zero    the token, what it has merged, its status, and when it will leave
    news/RANK      that rank    its cards, its readings that rank zero has not merged, and its status
    answers/RANK   that rank    its answers to the user's questions, which the key zero holds
    summary/RANK   that rank    its part of the report
"""

import dataclasses
import json
import time
from collections import deque
from collections.abc import Callable

from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from lightning_gpustats._core.job import JobInfo
from lightning_gpustats._core.ranks.channel import RankChannel, RankSummary
from lightning_gpustats._core.ranks.labels import CardValues, GpuLabels, RankInfo
from lightning_gpustats._records.asking import Question
from lightning_gpustats._util.background import BackgroundLoop
from lightning_gpustats._util.backoff import Backoff
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.notices import Notices

LEAST_LEAD_S = 0.05
NO_MESSAGE = "{}"
_MOST_UNSENT = 1024
_LEAST_HEARING_S = 0.8
_MOST_READS_PER_S = 1000

Readings = tuple[str, int, CardValues]
"""A source, a step, and that source's values there."""


class StoreChannel(RankChannel):
    last_token: str | None = None
    """Of this process's last run."""

    def __init__(
        self, labels: GpuLabels, info: RankInfo, job: JobInfo, notices: Notices, beat_s: float
    ) -> None:
        super().__init__(labels, info)
        self.lead_s = LEAST_LEAD_S
        self.beat_s = beat_s
        self.hearing_s = min(beat_s, max(_LEAST_HEARING_S, job.world_size / _MOST_READS_PER_S))
        self._store = job.store
        self._is_connected = False
        self._guard = notices.guard("the exchange between ranks")
        self._token: str | None = None
        self._outbox: deque[Readings] = deque(maxlen=_MOST_UNSENT)
        self._summaries_due = Backoff(*job.refresh_s)
        self._final: RankSummary | None = None
        self._closing: Deadline | None = None
        self._loop = BackgroundLoop("ranks", self._take_turn, at_end=self._disconnect)

    def start(self, summarize: Callable[[], RankSummary]) -> None:
        self.summarize = summarize
        self._loop.start()

    def register(self, cards: dict[str, int]) -> None:
        self.info = dataclasses.replace(self.info, cards=cards)

    def send(self, source: str, step: int, cards: CardValues) -> None:
        self._outbox.append((source, step, cards))
        self._loop.wake()

    def ask(self, questions: tuple[Question, ...]) -> None:
        super().ask(questions)
        self._loop.wake()

    def close(self, final: RankSummary, deadline: Deadline) -> None:
        self._final = final
        self._closing = Deadline(deadline.left_s - 0.1)
        self._loop.wake()
        self._loop.join(deadline.left_s)
        type(self).last_token = self._token or self.last_token

    def connect(self) -> None:
        """Takes a connection of our own, where torch can give one, so that we never hold up the user's."""
        own = self._store.clone() if hasattr(self._store, "clone") else self._store
        self._store = PrefixStore("lightning_gpustats", own)
        self._store.compare_set("zero", "", NO_MESSAGE)  # Reading a key that nobody has set would block.
        self._is_connected = True

    def exchange(self) -> float | None:
        """Exchanges one round of messages. Returns the seconds until the next, or None after the last."""
        raise NotImplementedError

    def _take_turn(self) -> float | None:
        with self._guard:
            if not self._is_connected:
                self.connect()
            return self.exchange()
        had_store = self._store is not None
        self._disconnect()
        # Without the store, rank zero goes on charting its own card.
        return 0.0 if had_store and self.info.rank == 0 else None

    def _disconnect(self) -> None:
        self._store = None  # This closes our connection.
        self._is_connected = True

    def _take_outbox(self) -> list[Readings]:
        return [self._outbox.popleft() for _ in range(len(self._outbox))]

    def _write(self, key: str, **message: object) -> None:
        self._store.set(key, json.dumps({"token": self._token, "sent_at": time.monotonic(), **message}))
