"""Passes each request of `lightning-gpustats ask` from rank zero to all ranks, and writes their answers."""

import json
import math
from collections import deque
from dataclasses import dataclass

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.tape import WARMUP_STEPS
from lightning_gpustats._outputs.report_file import ReportFile
from lightning_gpustats._records import asking, codec
from lightning_gpustats._records.asking import Answer, Question, Request
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.units import duration

ON_DISK_S = 0.5
ON_REMOTE_STORE_S = 3.0
_WHILE_OPEN_S = 0.1
# Both come on top of the time in which every rank hears of a question.
_WAIT_FOR_RANKS_S = 2.2
_NOTICE_S = 1.7
_MOST_REMEMBERED = 64
_LEAST_STEPS = WARMUP_STEPS + 2


@dataclass
class _Open:
    question: Question
    refusal: str
    ranks_due: Deadline
    closes: Deadline
    written: Answer | None = None


class QuestionListener:
    """Serves the requests of `ask`. For the thread that writes files."""

    def __init__(self, context: Context, every_s: float) -> None:
        self._context = context
        self._every_s = every_s
        self._open: list[_Open] = []
        self._served: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        """A folder may refuse to remove a request."""
        self._next_look = Deadline(0.0)
        self._next_trace = Deadline(0.0)

    def take_turn(self, file: ReportFile) -> float:
        """Takes any request, and writes what has come. Returns the seconds until the next turn."""
        if not self._next_look.left_s:
            self._next_look = Deadline(self._every_s)
            request = file.take_request()
            if request and request.id not in self._served:
                self._next_look = Deadline(max(self._every_s, asking.LEAST_S_BETWEEN_REQUESTS))
                self._served.append(request.id)
                self._change_to([*self._open, self._accept(request, file.folder)])
        if self._open:
            self._change_to([each for each in self._open if self._stays_open(each, file)])
        return _WHILE_OPEN_S if self._open else self._next_look.left_s

    def _change_to(self, still_open: list[_Open]) -> None:
        if still_open != self._open:
            self._open = still_open
            self._context.channel.ask(tuple(each.question for each in still_open))

    def _accept(self, request: Request, folder: str) -> _Open:
        refusal = self._why_no_trace() if request.trace_steps else ""
        ranks_due = Deadline(_WAIT_FOR_RANKS_S + self._context.channel.hearing_s)
        if refusal or not request.trace_steps:
            return _Open(Question(request.id), refusal, ranks_due, ranks_due)
        self._next_trace = Deadline(asking.LEAST_S_BETWEEN_TRACES)
        question = Question(request.id, request.trace_steps, self._first_step_to_trace(), folder)
        return _Open(question, "", ranks_due, Deadline(asking.LONGEST_TRACE_S))

    def _why_no_trace(self) -> str:
        context = self._context
        if standstill := context.shared.standstill:
            return (
                f"it has made no step for {duration(standstill.still_s)}, as in a hang or while it compiles"
            )
        if context.tape.steps < _LEAST_STEPS:
            return "it is still starting or compiling, so ask again after its first steps"
        if any(each.question.trace_steps for each in self._open):
            return "it is recording another trace"
        if wait_s := self._next_trace.left_s:
            return f"it has just been asked for a trace, so ask again in {math.ceil(wait_s)} s"
        return ""

    def _first_step_to_trace(self) -> int:
        tape = self._context.tape
        if self._context.job.world_size == 1:
            return 0
        steady = self._context.ledger.steady.copy()
        step_s = steady.mean_step_s or _NOTICE_S
        return tape.steps + 1 + math.ceil((_NOTICE_S + self._context.channel.hearing_s) / step_s)

    def _stays_open(self, asked: _Open, file: ReportFile) -> bool:
        """Writes what has come. Stacks are written once, and a trace's state whenever it changes."""
        world_size = self._context.job.world_size
        by_rank = self._context.channel.answers.get(asked.question.id, {})
        ranks = tuple(answer for _, answer in sorted(by_rank.items()))
        has_all = len(ranks) == world_size
        answer = Answer(world_size, ranks, asked.refusal)
        if (has_all or not asked.ranks_due.left_s) and answer != asked.written:
            asked.written = answer
            file.write_answer(asked.question.id, json.dumps(codec.to_plain(answer)).encode())
        if asked.written is None:
            return True
        return asking.is_under_way(asked.written) and bool(asked.closes.left_s)
