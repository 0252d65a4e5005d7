"""What a run hands to rank zero, and how that goes where there is one process."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_gpustats._core.output import Point
from lightning_gpustats._core.ranks.labels import CardValues, GpuLabels, RankInfo
from lightning_gpustats._records.asking import Question, RankAnswer
from lightning_gpustats._records.gpu import Gpu
from lightning_gpustats._records.report import Rank
from lightning_gpustats._util.clock import Deadline

_MOST_UNPUBLISHED = 1024


@dataclass(frozen=True)
class RankSummary:
    """One rank's part of the summary."""

    rank: Rank
    gpus: tuple[Gpu, ...] = ()
    final: bool = False


class RankBeat(NamedTuple):
    heard_at: float
    """By time.monotonic."""
    status: Any


class RankChannel:
    """Carries each rank's values to rank zero. Safe on any thread, and only `close` blocks."""

    def __init__(self, labels: GpuLabels, info: RankInfo) -> None:
        self.labels = labels
        self.info = info
        self.points: deque[Point] = deque(maxlen=_MOST_UNPUBLISHED)
        """On rank zero: values that are ready to chart, for the training thread to take."""
        self.summaries: dict[int, RankSummary] = {}
        """On rank zero: the other ranks' latest."""
        self.energy_j: dict[str, float] = {}
        """By board. Rank zero's gains the other ranks'."""
        self.lead_s = 0.0
        """How long before a log point values must be sent, to be merged in time."""
        self.beat_s = 0.0
        """The longest time between two heartbeats."""
        self.status: Any = None
        """Plain data that goes out with every heartbeat."""
        self.heard: dict[int, RankBeat] = {}
        """The last from each rank. Rank zero hears all, and the others hear only rank zero."""
        self.hearing_s = 0.0
        """The longest time until every rank has heard of a question."""
        self.questions: tuple[Question, ...] = ()
        """The user's that are open."""
        self.answers: dict[str, dict[int, RankAnswer]] = {}
        """By question and rank. It is replaced whole. Rank zero's gains the other ranks'."""
        self._answering = threading.Lock()

    def start(self, summarize: Callable[[], RankSummary]) -> None:
        """Opens the channel. `summarize` is called now and then, on another thread."""

    def register(self, cards: dict[str, int]) -> None:
        """Says which cards this rank reads, and its number for each."""
        self.info = replace(self.info, cards=cards)
        self.labels.register([self.info])

    def send(self, source: str, step: int, cards: CardValues) -> None:
        """Charts values of cards. Each source's are merged apart, so that a slow one holds up no other."""
        self.points.append(Point(step, self.labels.chart([cards])))

    def ask(self, questions: tuple[Question, ...]) -> None:
        """Sets the questions that are open, on rank zero."""
        self.questions = questions

    def answer(self, question_id: str, answer: RankAnswer) -> None:
        """Takes the place of that rank's earlier answer. Not for the training thread."""
        with self._answering:
            answers = {each.id: self.answers.get(each.id, {}) for each in self.questions}
            if question_id in answers:
                answers[question_id] = answers[question_id] | {answer.rank: answer}
            self.answers = answers

    def missing_ranks(self) -> tuple[int, ...]:
        return ()

    def close(self, final: RankSummary, deadline: Deadline) -> None:
        """Does nothing, since one process has nobody to wait for."""
