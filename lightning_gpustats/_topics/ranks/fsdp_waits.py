"""Times how long this rank's GPU waits for FSDP's collectives, in the probe steps.

FSDP runs them on streams of its own, all through forward and backward. They cost time only where the stream
that computes has to wait for one of those. The rank that waits least is the one that the others wait for.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, starmap
from typing import Any, NamedTuple

import torch

from lightning_gpustats._core import sharding
from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.events import EventPool
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._private_api import module_calls
from lightning_gpustats._private_api.access import Site
from lightning_gpustats._records.ranks import WaitsOfRank
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.patch import Patch
from lightning_gpustats._util.signals import ignoring

_MOST_STEPS = 32


class _TimedStep(NamedTuple):
    number: int
    waits: list[list[int] | None]
    """The events before and after each. None for one that could not be timed."""


class FsdpWaitCollector(Collector):
    name = "the waits inside FSDP"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pool: EventPool | None = None
        self._patch: Patch | None = None
        self._computing_stream = 0
        self._waits: list[list[int] | None] = []
        self._unread: deque[_TimedStep] = deque()
        self._waits_ms: deque[tuple[int, float]] = deque(maxlen=_MOST_STEPS)
        self._is_needed = True

    def probe(self, probe: Probe) -> bool | None:
        job = self.context.job
        if not probe.is_steady:
            return None
        if self._pool is None:
            is_fit_on_gpu = job.stage == "fit" and job.device.type == "cuda"
            self._is_needed = is_fit_on_gpu and sharding.kind_of(job.loop) in (sharding.FSDP1, sharding.FSDP2)
            if not self._is_needed:
                return DONE
            self._pool = EventPool(self.context.tape.device_clock.cuda_objects)
        self._computing_stream = torch.cuda.current_stream(job.device).cuda_stream
        self._waits = []
        probe.at_end(self.guard, self._end)
        # Backward waits on autograd's thread.
        self._patch = module_calls.on_any_thread(Site(torch.cuda.Stream, "wait_event"), self._wait)
        return None

    def _end(self, step: int) -> None:
        self._remove_patch()
        self._unread.append(_TimedStep(step, self._waits))

    def _remove_patch(self) -> None:
        if self._patch:
            self._patch.remove()
            self._patch = None

    def _wait(self, wait: Callable[..., Any], stream: torch.cuda.Stream, /, *args: Any, **kwargs: Any) -> Any:
        if stream.cuda_stream != self._computing_stream or not self.context.tape.is_in_step:
            return wait(stream, *args, **kwargs)
        before = self._record(stream)
        result = wait(stream, *args, **kwargs)
        after = self._record(stream)
        self._waits.append(before + after if before and after else None)
        return result

    def _record(self, stream: torch.cuda.Stream) -> list[int] | None:
        with self.guard, ignoring(RuntimeError):
            if self._pool and not self._pool.is_off_limits():
                return self._pool.record([stream])
        return None

    def on_steps(self, block: StepBatch) -> bool | None:
        pool = self._pool
        while pool and self._unread:
            number, waits = self._unread[0]
            timed = [wait for wait in waits if wait]
            if timed and not pool.have_passed(timed[-1]):
                break
            self._unread.popleft()
            if timed and len(timed) == len(waits):
                self._waits_ms.append((number, 1000 * sum(starmap(pool.seconds_between, timed))))
            pool.give_back(chain.from_iterable(timed))
        return None if self._is_needed else DONE

    def evidence(self) -> Iterator[WaitsOfRank]:
        yield WaitsOfRank(fsdp_waits_ms={str(step): round(ms, 2) for step, ms in self._waits_ms.copy()})

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self._remove_patch()
