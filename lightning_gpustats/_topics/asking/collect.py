"""Answers the user's questions with this rank's stacks and readings. The training thread has no part."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._private_api import stack_copy
from lightning_gpustats._records import allowed
from lightning_gpustats._records.asking import Question, RankAnswer, ThreadStack, TraceState
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.labels import phase_of
from lightning_gpustats._records.stacks import TRAINING_THREAD
from lightning_gpustats._util import background, frames

_STAND_INS = ("lightning_gpustats._adapters", "lightning_gpustats._util", "lightning_gpustats._topics")
_MOST_THREADS = 16
_MOST_FRAMES = 48
_LARGE_JOB_RANKS = 64
"""Beyond so many, only the training thread is told of."""


def collectors(context: Context) -> list[Collector]:
    return [Answerer(context)] if context.options.report else []


class Answerer(Collector):
    name = "answering a question"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._training_thread = threading.current_thread()
        self._answers: dict[str, RankAnswer | None] = {}
        """By the id of an open question. None while the first is under way."""
        self._traces: dict[str, TraceState] = {}
        """The training thread writes here, and a tick passes it on."""

    def tick(self) -> None:
        questions = self.context.channel.questions
        for closed in self._answers.keys() - {question.id for question in questions}:
            del self._answers[closed]
            self._traces.pop(closed, None)
        for question in questions:
            if question.id not in self._answers:
                self._answers[question.id] = None
                background.BackgroundLoop("answer", partial(self._answer, question), guard=self.guard).start()
            elif (answer := self._answers[question.id]) and answer.trace != self._traces.get(question.id):
                self._send(question, answer)

    def _answer(self, question: Question) -> None:
        """Answers a question on a thread of its own, since the driver may be slow."""
        context = self.context
        tape = context.tape
        if question.trace_steps and (record_trace := context.shared.record_trace):
            record_trace(question, partial(self._traces.__setitem__, question.id))
        standstill = context.shared.standstill
        answer = RankAnswer(
            rank=context.job.rank,
            step=None if tape.step is None else tape.step + 1,
            phase=phase_of(tape.label),
            still_s=round(standstill.still_s, 1) if standstill else None,
            threads=allowed.only_allowed("threads", self._stacks()),
        )
        self._send(question, replace(answer, gpus=context.shared.read_cards()))

    def _send(self, question: Question, answer: RankAnswer) -> None:
        answer = replace(answer, trace=self._traces.get(question.id))
        self.context.channel.answer(question.id, answer)
        self._answers[question.id] = answer  # Only now, so that no tick sends a later one before it.

    def _stacks(self) -> tuple[ThreadStack, ...]:
        training = self._training_thread
        own = stack_copy.of_thread(training.ident) if training.ident and training.is_alive() else ()
        stacks = [_as_record(TRAINING_THREAD, own)]
        if self.context.job.world_size > _LARGE_JOB_RANKS:
            return tuple(stacks)
        for thread in threading.enumerate():
            is_another = thread is not training and not background.is_ours(thread)
            if is_another and thread.ident and len(stacks) < _MOST_THREADS:
                stacks.append(_as_record(thread.name, stack_copy.of_thread(thread.ident)))
        return (stacks[0], *(each for each in stacks[1:] if each.stack))


def _as_record(name: str, stack: Sequence[frames.Frame]) -> ThreadStack:
    theirs = [frame for frame in stack if not frame.module.startswith(_STAND_INS)]
    blamed = frames.blame(stack)
    return ThreadStack(
        name, tuple(_place(each.line) for each in theirs[:_MOST_FRAMES]), blamed and _place(blamed)
    )


def _place(line: frames.Line) -> Place:
    file, number, function = line
    return Place(frames.shown(file), number, function)
