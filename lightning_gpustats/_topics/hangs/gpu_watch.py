"""Finds out how far the GPU has come while the host stands still. The host may be many steps ahead of it."""

import threading
import time
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_gpustats._core.clocks import CudaClock
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.marks import Position
from lightning_gpustats._topics.hangs.cuda_runtime import CudaFailure, CudaRuntime
from lightning_gpustats._util.background import UNTIL_WOKEN, BackgroundLoop

_ANSWER_S = 0.1
"""How long the hang watch waits for a look. After that it goes by the one before."""


class GpuState(NamedTuple):
    waits_at: Position | None
    """The stretch whose work it has not finished. None where it has done all that was queued."""
    since: float = 0.0
    """By time.monotonic, when it was first seen there."""
    is_where_host_is: bool = False


class _Mark(NamedTuple):
    position: Position
    events: list[torch.cuda.Event]


@dataclass
class _Question:
    """One for each standstill of the host."""

    marks: list[_Mark]
    hosts_position: Position
    device_index: int
    is_on_default_stream: bool
    state: GpuState | None = None
    has_own_event: bool = False
    is_answered: threading.Event = field(default_factory=threading.Event)


class GpuWatch:
    """Follows the GPU during a standstill.

    For the thread that ticks. Only a thread of its own calls CUDA, and only once the host stands still.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._question: _Question | None = None
        self._runtime: CudaRuntime | None = None
        self._loop: BackgroundLoop | None = None

    def look(self) -> GpuState | None:
        """Returns None where nothing is known, as on the CPU. Call `forget` once the host has moved."""
        tape = self._context.tape
        clock = tape.device_clock
        if not (isinstance(clock, CudaClock) and tape.is_running):
            return None
        if self._question is None:
            events = clock.pool.events.copy()
            *queued, (hosts_position, _) = tape.unread_stretches()
            marks = [
                _Mark(position, [events[index] for index in stamp or () if index < len(events)])
                for position, stamp in queued
            ]
            self._question = _Question(
                marks, hosts_position, clock.index, clock.knows_only_the_default_stream
            )
        question = self._question
        question.is_answered.clear()
        self._wake()
        question.is_answered.wait(_ANSWER_S)
        return question.state

    def forget(self) -> None:
        self._question = None

    def stop(self, wait_s: float) -> None:
        self.forget()
        if self._loop:
            self._loop.ask_to_stop()
            self._loop.join(min(wait_s, _ANSWER_S))

    def _wake(self) -> None:
        if self._loop:
            self._loop.wake()
            return
        guard = self._context.notices.guard("watching the GPU's queue")
        self._loop = BackgroundLoop("gpu-watch", self._take_turn, at_end=self._close, guard=guard)
        self._loop.start()

    # On its own thread.

    def _take_turn(self) -> float:
        if question := self._question:
            try:
                self._answer(question)
            except CudaFailure:  # The hang is then told from the host's side alone.
                question.state = None
            question.is_answered.set()
        return UNTIL_WOKEN

    def _answer(self, question: _Question) -> None:
        if self._runtime is None:
            self._runtime = CudaRuntime(question.device_index)
        runtime = self._runtime
        marks = question.marks
        passed = bisect_left(marks, True, key=lambda mark: not all(map(runtime.has_passed, mark.events)))
        if passed < len(marks):
            _note_waiting(question, marks[passed].position)
            return
        # No mark follows the work of the host's own stretch, so an event of ours has to.
        if question.has_own_event and not runtime.has_own_event_passed():
            return
        question.has_own_event = True
        # This is said beforehand, since the next call may block.
        question.state = GpuState(question.hosts_position, time.monotonic(), is_where_host_is=True)
        runtime.queue_own_event()
        time.sleep(_ANSWER_S / 10)
        if runtime.has_own_event_passed():
            # Our event is on the default stream, since another may be capturing a graph.
            question.state = GpuState(None) if question.is_on_default_stream else None

    def _close(self) -> None:
        if self._runtime:
            self._runtime.close()


def _note_waiting(question: _Question, position: Position) -> None:
    if question.state is None or question.state.waits_at is not position:
        question.state = GpuState(position, time.monotonic())
