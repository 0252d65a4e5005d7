"""Trainers in processes of their own that run one at a time, so that the machine's noise meets all alike."""

import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import rig
from lightning_gpustats._core.clocks import CudaClock
from lightning_gpustats._core.events import EventPool
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._util import clock

_START_TURNS = 2  # These hold the Trainer's start, and are dropped.


@dataclass(frozen=True)
class Seat:
    """A place in the ring. The baton goes through named pipes, so that any process can take part."""

    folder: str
    number: int
    seats: int
    turns: int
    steps: int

    @property
    def result(self) -> Path:
        return Path(self.folder, f"{self.number}.json")

    def pipe(self, offset: int = 0) -> str:
        return f"{self.folder}/{(self.number + offset) % self.seats}.pipe"


class Baton:
    """Times one player's turns. A turn ends half its length away from a log point, or further."""

    def __init__(self, seat: Seat) -> None:
        """Blocks until the first turn."""
        self.total_steps = (seat.turns + _START_TURNS) * seat.steps
        self._seat = seat
        self._own, self._following = (os.open(seat.pipe(offset), os.O_RDWR) for offset in (0, 1))
        self._times: list[float] = []
        self._began = 0.0
        self._pool: EventPool | None = None
        self._pauses_s: dict[int, float] = {}
        """By the event that is recorded next."""
        clock.now = rig.CLOCK.now
        if torch.cuda.Event.__module__.startswith("torch"):
            self._hide_pauses_from_cuda()
        os.read(self._own, 1)

    def _hide_pauses_from_cuda(self) -> None:
        """A real GPU's clock cannot be stopped, so each pause is taken out of the span that holds it."""
        make_tape = Tape.__init__
        spans_of = CudaClock.spans
        pauses_s = self._pauses_s

        def make_tape_and_note_its_pool(tape: Tape, device_clock: Any) -> None:
            make_tape(tape, device_clock)
            self._pool = getattr(device_clock, "pool", None)
            pauses_s.clear()

        def spans_without_pauses(device_clock: CudaClock, stamps: Any) -> list[float]:
            spans = spans_of(device_clock, stamps)
            if device_clock.pool is not self._pool:
                return spans
            ends = stamps[1:]
            return [max(0.0, span - pauses_s.pop(end[0], 0.0)) for span, end in zip(spans, ends, strict=True)]

        Tape.__init__ = make_tape_and_note_its_pool
        CudaClock.spans = spans_without_pauses

    def end_turn(self) -> None:
        """The monitor's clock stands still, so that it sees one unbroken run."""
        self._times.append(1e6 * (time.perf_counter() - self._began) / self._seat.steps)
        stopped_before_s = rig.CLOCK.stopped_s
        with rig.CLOCK.stopped():
            os.write(self._following, b".")
            os.read(self._own, 1)
        if pool := self._pool:
            next_event = pool._free[-1] if pool._free else len(pool.events)
            # Both clocks must lose exactly the same, or the errors add up to a queue that the GPU never had.
            self._pauses_s[next_event] = rig.CLOCK.stopped_s - stopped_before_s
        self._began = time.perf_counter()

    def finish(self) -> None:
        self._seat.result.write_text(json.dumps(self._times[_START_TURNS:]))


def train(seat: Seat, kernel_s: float = 0.0, **options: Any) -> None:
    baton = Baton(seat)
    model = rig.Empty(seat.steps, baton.end_turn)
    model.offset = seat.steps // 2
    model.kernel_s = kernel_s
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        rig.fit(model, baton.total_steps, **options)
    baton.finish()


Player = Callable[[Seat], None]


def take(players: Sequence[Player], turns: int, steps: int) -> list[list[float]]:
    """For each player, who sees to it that `train` runs, the mean step of each turn in microseconds."""

    def play(seat: Seat) -> None:
        try:
            players[seat.number](seat)
        finally:  # After an error, the others must not wait for us.
            with open(seat.pipe(1), "wb") as following:
                following.write(b"." * (turns + _START_TURNS + 1))

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        seats = [Seat(folder, number, len(players), turns, steps) for number in range(len(players))]
        for seat in seats:
            os.mkfifo(seat.pipe())
        # Held open, so that a baton waits for a player who is still starting.
        pipes = [stack.enter_context(open(seat.pipe(), "r+b", buffering=0)) for seat in seats]
        processes = [multiprocessing.get_context("fork").Process(target=play, args=(s,)) for s in seats]
        for process in processes:
            process.start()
        pipes[0].write(b".")
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            raise RuntimeError("a Trainer failed")
        return [json.loads(seat.result.read_text()) for seat in seats]


def fastest_tenth(times: Sequence[float]) -> float:
    """A figure that holds steady on a noisy machine."""
    return statistics.mean(sorted(times)[: max(1, len(times) // 10)])
