"""Rank zero. It merges on its own thread, so the training thread's work is the same for any size of job."""

import json
import time
import uuid
from collections import defaultdict
from typing import Any

from lightning_gpustats._core.job import JobInfo
from lightning_gpustats._core.output import Point
from lightning_gpustats._core.ranks.channel import RankBeat, RankSummary
from lightning_gpustats._core.ranks.labels import GpuLabels, RankInfo
from lightning_gpustats._core.ranks.merge import Merger
from lightning_gpustats._core.ranks.store import LEAST_LEAD_S, NO_MESSAGE, StoreChannel
from lightning_gpustats._records import codec
from lightning_gpustats._records.asking import RankAnswer
from lightning_gpustats._util.notices import Notices

_POLL_S = 0.01
_ANSWERS_POLL_S = 0.2
_MOST_LEAD_S = 2.0


class Receiver(StoreChannel):
    def __init__(
        self, labels: GpuLabels, info: RankInfo, job: JobInfo, notices: Notices, beat_s: float
    ) -> None:
        super().__init__(labels, info, job, notices, beat_s)
        self._token = uuid.uuid4().hex
        self._peers = range(1, job.world_size)
        self._mergers: defaultdict[str, Merger] = defaultdict(Merger)
        self._last_hashes: dict[str, int] = {}

    def missing_ranks(self) -> tuple[int, ...]:
        heard = {rank for rank, summary in self.summaries.items() if summary.final or not self._closing}
        return tuple(rank for rank in self._peers if rank not in heard)

    def connect(self) -> None:
        super().connect()
        self._announce()
        for rank in self._peers:
            for kind in ("news", "summary", "answers"):
                self._store.compare_set(f"{kind}/{rank}", "", NO_MESSAGE)

    def exchange(self) -> float | None:
        closing = self._closing
        self.labels.register([self.info])
        for source, step, cards in self._take_outbox():
            self._mergers[source].add(0, step, cards)

        awaited: set[int] = set()
        if self._store:
            if closing or self._summaries_due.is_due():
                self._read_summaries()  # Before the news, since a final summary follows its rank's last news.
            self._read_news()
            if self.questions:
                self._read_answers()
            awaited = set(self._peers) - {rank for rank, summary in self.summaries.items() if summary.final}

        is_last = closing is not None and not (awaited and closing.left_s)
        for merger in self._mergers.values():
            for step, readings in merger.take(set() if is_last else awaited | {0}):
                self.points.append(Point(step, self.labels.chart(readings)))
        delay_s = max((merger.delay_s for merger in self._mergers.values()), default=0.0)
        self.lead_s = min(LEAST_LEAD_S + 2 * delay_s, _MOST_LEAD_S)
        if self._store:
            self._announce()

        if closing:
            return None if is_last else 2 * _POLL_S
        if any(merger.waiting for merger in self._mergers.values()):
            return min(max(_POLL_S, delay_s / 2), self.beat_s)
        return min(_ANSWERS_POLL_S, self.beat_s) if self.questions else self.beat_s

    def _announce(self) -> None:
        self._write(
            "zero",
            last_token=self.last_token,
            merged={source: merger.merged_step for source, merger in self._mergers.items()},
            lead_s=self.lead_s,
            left_s=self._closing.left_s if self._closing else None,
            status=self.status,
            questions=[vars(question) for question in self.questions],
        )

    def _read(self, kind: str) -> dict[int, dict[str, Any]]:
        """Returns this run's messages of one kind that have changed, by rank."""
        keys = [f"{kind}/{rank}" for rank in self._peers]
        messages = {}
        for rank, key, raw in zip(self._peers, keys, self._store.multi_get(keys), strict=True):
            if self._last_hashes.get(key) == hash(raw):
                continue
            message = json.loads(raw)
            if message.get("token") == self._token:
                self._last_hashes[key] = hash(raw)
                messages[rank] = message
        return messages

    def _read_summaries(self) -> None:
        messages = self._read("summary")
        latest = {
            rank: codec.from_plain(RankSummary, message["summary"]) for rank, message in messages.items()
        }
        self.summaries = self.summaries | latest  # A new dict, since other threads read it.

    def _read_answers(self) -> None:
        for message in self._read("answers").values():
            for question_id, answer in message["answers"].items():
                self.answer(question_id, codec.from_plain(RankAnswer, answer))

    def _read_news(self) -> None:
        messages = self._read("news")
        self.labels.register(RankInfo(**message["info"]) for message in messages.values())
        beats = {rank: RankBeat(time.monotonic(), message["status"]) for rank, message in messages.items()}
        self.heard = self.heard | beats
        for rank, message in messages.items():
            self.energy_j.update(message["energy_j"])
            for source, step, cards in message["readings"]:
                self._mergers[source].add(rank, step, cards)
