"""Every rank but zero: it sends its readings and its summary."""

import json
import time
from typing import Any

from lightning_gpustats._core.job import JobInfo
from lightning_gpustats._core.ranks.channel import RankBeat
from lightning_gpustats._core.ranks.labels import GpuLabels, RankInfo
from lightning_gpustats._core.ranks.store import Readings, StoreChannel
from lightning_gpustats._records import codec
from lightning_gpustats._records.asking import Question, RankAnswer
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.notices import Notices

_MOST_UNMERGED = 64
_EAGER_S = 2.0
"""For this long, it looks often for rank zero's start."""
_EAGER_POLL_S = 0.02
_CLOSING_POLL_S = 0.2
_LAST_CALL_S = 0.5
"""Rank zero's process takes the store with it, and a call after that prints a C++ trace."""


class Sender(StoreChannel):
    def __init__(
        self, labels: GpuLabels, info: RankInfo, job: JobInfo, notices: Notices, beat_s: float
    ) -> None:
        super().__init__(labels, info, job, notices, beat_s)
        self._eager = Deadline(_EAGER_S)
        self._unmerged: list[Readings] = []
        self._zero_sent_at: float | None = None
        self._saw_zero_open = False
        self._next_news = Deadline(0.0)
        self._sent_answers: object = {}

    def answer(self, question_id: str, answer: RankAnswer) -> None:
        super().answer(question_id, answer)
        self._loop.wake()

    def exchange(self) -> float | None:
        closing = self._closing
        zero = json.loads(self._store.get("zero"))
        if not self._token or zero.get("token") != self._token:
            if self._token and zero["last_token"] == self._token:  # Rank zero has gone on to its next run.
                return None
            if zero.get("token") in (None, self.last_token):
                return self._until_zero_begins()
            self._token = zero["token"]
            self._saw_zero_open = False

        self._hear(zero)
        self._send_answers()
        if closing or self._outbox or not self._next_news.left_s:
            self._next_news = Deadline(self.beat_s - self.hearing_s / 2)
            self._send_news(zero["merged"])
        # A token that was closed when we first saw it may be left from before a restart.
        self._saw_zero_open |= zero["left_s"] is None
        zero_is_closing = self._saw_zero_open and zero["left_s"] is not None
        if closing or zero_is_closing or self._summaries_due.is_due():
            summary = self._final if closing and self._final else self.summarize()
            self._write(f"summary/{self.info.rank}", summary=codec.to_plain(summary))

        if closing or (zero_is_closing and zero["left_s"] < _LAST_CALL_S):
            return None
        return _CLOSING_POLL_S if zero_is_closing else self.hearing_s

    def _until_zero_begins(self) -> float | None:
        if self._closing and not self._closing.left_s:
            return None
        return _EAGER_POLL_S if self._eager.left_s else self.beat_s

    def _hear(self, zero: dict[str, Any]) -> None:
        self.lead_s = zero["lead_s"]
        self.questions = tuple(Question(**question) for question in zero.get("questions", ()))
        if zero["sent_at"] != self._zero_sent_at:
            self._zero_sent_at = zero["sent_at"]
            self.heard = {0: RankBeat(time.monotonic(), zero["status"])}

    def _send_answers(self) -> None:
        answers = self.answers
        if answers != self._sent_answers:
            self._sent_answers = answers
            own = {name: codec.to_plain(answer) for name, each in answers.items() for answer in each.values()}
            self._write(f"answers/{self.info.rank}", answers=own)

    def _send_news(self, merged_steps: dict[str, int]) -> None:
        """Sends this rank's message.

        Readings are sent again until rank zero has merged them, since each message replaces the last.
        """
        recent = [*self._unmerged, *self._take_outbox()][-_MOST_UNMERGED:]
        self._unmerged = [
            (source, step, cards) for source, step, cards in recent if step > merged_steps.get(source, -1)
        ]
        self._write(
            f"news/{self.info.rank}",
            info=vars(self.info),
            readings=self._unmerged,
            energy_j=self.energy_j.copy(),
            status=self.status,
        )
