"""What runs inside a DataLoader worker, and the shared memory through which it tells its parent.

A worker may be ended at any moment, so it writes its sums as it goes.
"""

import ctypes
import json
import multiprocessing
import operator
import random
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import fetch

from lightning_gpustats._base import frames, snapshot
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._base.patch import Patch
from lightning_gpustats._probes import sampling
from lightning_gpustats._timing.sections import SectionRecorder

SUMS, LINES, STUCK = range(3)
_PAGE_BYTES, _MAX_LINES, _REST_S = 32768, 60, 0.25


class Board:
    """Three pages for each worker. It reaches them by fork, or by pickle as they are spawned."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.period_s = multiprocessing.RawValue("d", 0.0)
        """How often each worker is to sample. 0: not at all."""
        self._pages = multiprocessing.RawArray("c", 3 * workers * _PAGE_BYTES)

    def _address(self, worker: int, page: int) -> int:
        return ctypes.addressof(self._pages) + (3 * worker + page) * _PAGE_BYTES

    def write(self, worker: int, page: int, value: object) -> None:
        if len(data := json.dumps(value).encode() + b"\0") < _PAGE_BYTES:
            ctypes.memmove(self._address(worker, page), data, len(data))

    def read(self, worker: int, page: int) -> Any:
        """None where the page is empty, or is being written."""
        data = ctypes.string_at(self._address(worker, page))
        try:
            return (
                json.loads(data) if data and data == ctypes.string_at(self._address(worker, page)) else None
            )
        except ValueError:
            return None


class WorkerInit:
    """Stands in for a loader's worker_init_fn, and calls that in turn."""

    def __init__(self, users: Callable[[int], object] | None, board: Board) -> None:
        self.users, self.board = users, board

    def __call__(self, worker: int) -> None:
        agent = None
        with Notices().guard("watching a DataLoader worker"):
            agent = _Agent(self.board, worker)
        if self.users is not None:
            self.users(worker)
        if agent:
            agent.doing = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a spawned worker gets the board. A copy of the loader gets the user's function."""
        if multiprocessing.context.get_spawning_popen() is None:
            return operator.getitem, ([self.users], 0)
        return WorkerInit, (self.users, self.board)


class _Agent:
    def __init__(self, board: Board, worker: int) -> None:
        self.doing: str | None = "start"
        self._board, self._worker = board, worker
        self._watched = threading.get_ident()
        self._entry = sys.modules["torch.utils.data._utils.worker"]._worker_loop.__code__
        self._guard = Notices().guard("watching a DataLoader worker")
        self._sections = SectionRecorder(Notices(), None)
        self._sums = defaultdict[str, float](float)
        self._lines = defaultdict[str, float](float)
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            Patch(fetcher, "fetch", self._counting(fetcher.fetch))
        threading.Thread(target=self._serve, name="gpustats-worker", daemon=True).start()

    def _counting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def fetch(*arguments: Any) -> Any:
            self.doing = "fetch" if self._sums else "start"  # The loader's restart holds the first.
            began, began_cpu = time.perf_counter(), time.process_time()
            try:
                batch = original(*arguments)
            finally:
                self.doing = None
            with self._guard:
                spent = {"fetch_s": time.perf_counter() - began, "cpu_s": time.process_time() - began_cpu}
                if batches := self._sums["batches"]:
                    spent["burst_s"] = max(0.0, spent["fetch_s"] - 1.5 * self._sums["fetch_s"] / batches)
                for name, amount in {"batches": 1, **spent, **self._sections.take_host_seconds()}.items():
                    self._sums[name] += amount
                self._sums["threads"] = torch.get_num_threads()
                self._board.write(self._worker, SUMS, self._sums)
            return batch

        return fetch

    def _line(self) -> frames.Line | None:
        return frames.blame(snapshot.of_thread(self._watched, self._entry))

    def _look(self, seconds: float, samples: int) -> None:
        doing = self.doing
        line = self._line() if doing or not self._sums else None
        if doing := doing or (line and "start"):  # torch opens a stream between our two places.
            key = json.dumps([doing, line])
            if key not in self._lines and len(self._lines) >= _MAX_LINES:
                key = json.dumps([doing, None])
            self._lines[key] += samples
            self._has_news = True

    def _serve(self) -> None:
        draw, never, last_batches = random.Random(), threading.Event(), None
        with self._guard:
            while True:
                self._has_news = False
                if period_s := self._board.period_s.value:
                    sampling.burst(self._look, period_s, never, draw)
                else:
                    time.sleep(_REST_S)
                if self._has_news:
                    self._board.write(self._worker, LINES, self._lines)
                batches = self._sums.get("batches", 0)
                is_stuck = self.doing and batches == last_batches
                self._board.write(self._worker, STUCK, self._line() if is_stuck else None)
                last_batches = batches
