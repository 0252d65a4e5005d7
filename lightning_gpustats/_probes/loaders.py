"""Every DataLoader that the run starts, and what its workers report."""

import json
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from traceback import walk_stack
from typing import Any

import psutil
from torch.utils.data import DataLoader, IterableDataset

from lightning_gpustats._base import frames, passive
from lightning_gpustats._base.clock import Backoff, Deadline
from lightning_gpustats._base.patch import FunctionWrapper, Patch
from lightning_gpustats._base.signals import ignoring
from lightning_gpustats._probes import worker
from lightning_gpustats._probes.batches import BATCHES
from lightning_gpustats._probes.hotspots import Hotspots
from lightning_gpustats._probes.loader_info import describe_loader
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.evidence import Loader
from lightning_gpustats._records.phases import VALIDATION
from lightning_gpustats._timing import sections
from lightning_gpustats._timing.totals import StepTotals, Sums, new_sums

_MAX_LOADERS, _ENOUGH_SAMPLES, _ALL_WORKERS_PERIOD_S = 16, 400, 0.016
_OTHER_THREADS = 2  # A worker also has one that feeds its queue, and ours.


@dataclass
class _Known:
    """Loaders that a run makes anew for each epoch count as one."""

    name: str
    line: str
    settings: dict[str, Any]
    is_stream: bool
    sums: Sums = field(default_factory=new_sums)
    charted: Sums = field(default_factory=new_sums)
    lines: Hotspots = field(default_factory=Hotspots)
    batches_by_worker: Sums = field(default_factory=new_sums)
    samples: int = 0
    threads: int | None = None

    def record(self) -> Loader:
        sums = self.sums.copy()
        loader = Loader(self.name, self.line, self.settings, self.lines.records(6), is_stream=self.is_stream)
        if not (sums["fetch_s"] and sums["batches"]):
            return loader
        return replace(
            loader,
            fetch_ms=1000 * sums["fetch_s"] / sums["batches"],
            burst_s=sums["burst_s"],
            worker_cores=sums["cpu_s"] / sums["fetch_s"],
            worker_threads=self.threads,
            busiest_share=max(self.batches_by_worker.copy().values(), default=0.0) / sums["batches"],
        )


@dataclass
class _Workers:
    """Of one iterator."""

    known: _Known
    board: worker.Board
    iterator: Any
    """A weak proxy. A reference held on our own thread could be the last, and shut the workers down there."""
    pids: list[int]
    seen: dict[tuple[int, int], dict[str, float]] = field(default_factory=dict)

    @property
    def have_ended(self) -> bool:
        return bool(self._of_iterator("_shutdown", default=True))

    @property
    def pids_at_work(self) -> list[int]:
        """A worker whose share of an iterable data set has run out ends by itself."""
        return list(compress(self.pids, self._of_iterator("_workers_status", default=())))

    def _of_iterator(self, name: str, *, default: Any) -> Any:
        try:
            return getattr(self.iterator, name, default)
        except ReferenceError:
            return default


# Persistent workers outlive a run, and the next one takes them over.
_started: "weakref.WeakKeyDictionary[Any, _Workers]" = weakref.WeakKeyDictionary()


class LoaderProbe(Probe):
    name = "the DataLoaders' workers"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._guard = context.notices.guard(self.name, self.name)
        self._known: list[_Known] = []
        self._indices: dict[int, str] = {}
        self._watching: dict[int, object] = {}
        self._live: dict[worker.Board, _Workers] = {}
        self._large: Set[str] = frozenset()
        self._collecting = threading.Lock()
        self._count_threads = Backoff(0.0)
        self._patch: Patch | None = None

    def open(self) -> None:
        """We step in as workers start, since Lightning seeds them only where worker_init_fn is None."""
        self._patch = FunctionWrapper(DataLoader, "__iter__", self._start)

    def _start(self, start: Callable[[Any], Any], loader: Any) -> Any:
        known = init = None
        # Not setattr: inside train_dataloader(), Lightning records each one on the loader for good.
        own = vars(loader)
        with self._guard:
            known = self._know(loader)
            if known and _is_starting_workers(own):
                init = worker.WorkerInit(own["worker_init_fn"], worker.Board(own["num_workers"]))
                self._set_period(known, init.board)
        try:
            if init:
                own["worker_init_fn"] = init
            iterator = start(loader)
        finally:
            if init and own.get("worker_init_fn") is init:
                own["worker_init_fn"] = init.users
        with self._guard:
            if known:
                self._follow(iterator, known, init.board if init else None)
        return iterator

    def _know(self, loader: Any) -> _Known | None:
        dataset = passive.stored(loader, "dataset")
        info = describe_loader(loader)
        siblings = self.context.job.loop.loaders()
        place = next((n for n, sibling in enumerate(siblings, 1) if sibling.address == info.address), None)
        name = type(dataset).__name__
        name += f", {place} of {len(siblings)}" if place and len(siblings) > 1 else ""
        is_validating = self.context.timer.label.startswith(VALIDATION) or _in_sanity_check()
        line = VALIDATION if is_validating else "data"
        new = _Known(name, line, info.settings, IterableDataset in type(dataset).__mro__)
        known = next(
            (k for k in self._known if (k.name, k.line, k.settings) == (name, line, new.settings)), new
        )
        if known is new:
            if len(self._known) >= _MAX_LOADERS:
                return None
            self._known.append(new)
        self._name(loader, known)
        return known

    def _name(self, owner: object, known: _Known) -> None:
        # The entry goes with its owner. In a callback written in Python, a signal's error would be lost.
        address = frames.address_of(owner)
        self._watching[address] = weakref.ref(owner, partial(self._indices.pop, address))
        self._indices[address] = str(next(n for n, other in enumerate(self._known) if other is known))
        self._watching = {key: ref for key, ref in self._watching.items() if key in self._indices}

    def _follow(self, iterator: Any, known: _Known, board: worker.Board | None) -> None:
        self._name(iterator, known)
        if board:
            pids = [process.pid for process in getattr(iterator, "_workers", ())]
            _started[iterator] = _Workers(known, board, weakref.proxy(iterator), pids)
        if (workers := _started.get(iterator)) and workers.board not in self._live:
            workers.known = known
            self._live[workers.board] = workers

    def _running(self) -> list[_Workers]:
        """A copy, since other threads add and remove."""
        return list(self._live.values())

    def index_of(self, owner: frames.Receiver) -> str | None:
        """Of a loader or its iterator. Safe on any thread."""
        return self._indices.get(owner.address)

    def look_into(self, lines: Set[str]) -> None:
        """Workers sample only while the budget's line for their loader is large. Safe on any thread."""
        if lines != self._large:
            self._large = lines
            for workers in self._running():
                self._set_period(workers.known, workers.board)

    def _set_period(self, known: _Known, board: worker.Board) -> None:
        slowing = 1 if known.samples < _ENOUGH_SAMPLES else 10
        board.period_s.value = _ALL_WORKERS_PERIOD_S * board.workers * slowing * (known.line in self._large)

    def _collect(self, wait_s: float = 0.0) -> None:
        """Left to whoever is at it already. That may be this very thread, under a signal handler."""
        if not self._collecting.acquire(timeout=wait_s):
            return
        try:
            for workers in self._running():
                if workers.have_ended:  # Asked first, so that their last words are read.
                    del self._live[workers.board]
                for number in range(workers.board.workers):
                    for page in (worker.SUMS, worker.LINES):
                        self._add_news(workers, number, page)
        finally:
            self._collecting.release()

    def _add_news(self, workers: _Workers, number: int, page: int) -> None:
        known, seen = workers.known, workers.seen.setdefault((number, page), {})
        for key, total in (workers.board.read(number, page) or {}).items():
            more, seen[key] = total - seen.get(key, 0.0), total
            if page == worker.SUMS:
                known.sums[key] += more
                known.batches_by_worker[str(number)] += more * (key == "batches")
            elif more:
                doing, line = json.loads(key)
                known.lines.add((doing, "", line and tuple(line)), more, round(more))
                known.samples += round(more)

    def tick(self) -> None:
        if not any(w.board.period_s.value or w.have_ended for w in self._running()):
            return
        self._collect()
        is_due = self._count_threads.is_due()
        for workers in self._running():
            self._set_period(workers.known, workers.board)
            if is_due and workers.board.period_s.value and workers.pids:
                with ignoring(psutil.Error):
                    used_s = [sum(thread[1:]) for thread in psutil.Process(workers.pids[0]).threads()]
                    busy = sum(s >= max(0.02, max(used_s) / 10) for s in used_s) - _OTHER_THREADS
                    # torch starts its pool only once an operator has had work for it.
                    pool = min(
                        workers.seen.get((0, worker.SUMS), {}).get("threads", 0), len(used_s) - _OTHER_THREADS
                    )
                    workers.known.threads = max(busy, int(pool), workers.known.threads or 0)

    def stuck_worker(self, index: int) -> tuple[frames.Line | None, bool]:
        """The line at which a worker of this loader stands, and whether one has died."""
        for workers in [w for w in self._running() if w.known is self._known[index]]:
            if not all(map(_is_alive, workers.pids_at_work)):
                return None, True
            for number in range(workers.board.workers):
                if line := workers.board.read(number, worker.STUCK):
                    return tuple(line), False
        return None, False

    def _sections_ms(self, steady: StepTotals, *, since_charted: bool) -> dict[str, float]:
        """Workers run ahead of the steps, so their mean for a batch is taken times a step's batches."""
        found = new_sums()
        for known in [known for known in self._known if known.line == "data" and steady.steps]:
            sums, before = known.sums.copy(), known.charted if since_charted else new_sums()
            if batches := sums["batches"] - before["batches"]:
                for key in (key for key in sums if key.startswith(sections.PREFIX)):
                    found[key] += (
                        1000 * (sums[key] - before[key]) / batches * steady.counts[BATCHES] / steady.steps
                    )
                known.charted = sums if since_charted else known.charted
        return dict(found)

    def values(self, steady: StepTotals, warmup: StepTotals) -> Mapping[str, float]:
        if not self._live or self._collecting.locked():
            return {}
        self._collect()
        return {f"{key}_ms": ms for key, ms in self._sections_ms(steady, since_charted=True).items()}

    def report(self) -> Mapping[str, object]:
        self._collect()
        sections_ms = self._sections_ms(self.context.timer.totals.steady.copy(), since_charted=False)
        return {
            "loaders": tuple(known.record() for known in self._known[:]),
            "sections_ms": {key.removeprefix(sections.PREFIX): ms for key, ms in sections_ms.items()},
        }

    def close(self, deadline: Deadline, error: BaseException | None) -> None:
        patch, self._patch = self._patch, None
        if patch:
            patch.remove()
        self.look_into(frozenset())
        self._collect(wait_s=max(0.05, deadline.left_s))


def _is_starting_workers(loader: Mapping[str, Any]) -> bool:
    """By the loader's attributes. Persistent workers start once, and another run may share the loader."""
    is_ours_to_set = "worker_init_fn" in loader and type(loader["worker_init_fn"]) is not worker.WorkerInit
    return is_ours_to_set and bool(loader.get("num_workers")) and loader.get("_iterator") is None


def _is_alive(pid: int) -> bool:
    with ignoring(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _in_sanity_check() -> bool:
    """It comes before the phases are marked."""
    return any(frame.f_code.co_name == "_run_sanity_check" for frame, _ in walk_stack(sys._getframe(1)))
