"""One session of torch's profiler, with our phases marked. For the training thread."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from lightning_gpustats._core.tape import Tape
from lightning_gpustats._private_api import tensors
from lightning_gpustats._records.labels import line_of
from lightning_gpustats._traces.names import OWN_PHASE
from lightning_gpustats._util import safe_inspect
from lightning_gpustats._util.notices import Guard
from lightning_gpustats._util.patch import FunctionWrapper

_before_fork: list[Callable[[], object]] = []


def _tell_of_fork() -> None:
    for call in list(_before_fork):
        call()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_tell_of_fork)


class Capture:
    """One recording by torch's profiler. The profiler warms up for one step, and then records."""

    def __init__(self, tape: Tape, guard: Guard, path: str, give_way: Callable[[], object]) -> None:
        """Prepares a recording.

        `give_way` has to `end` it. It is called before what must not happen under the profiler.
        """
        self._tape = tape
        self._guard = guard
        self._path = path
        self._give_way = give_way
        self._thread = threading.get_ident()
        self._phase = ""
        self._annotation = ExitStack()
        self._undo = ExitStack()
        self._profiler: Any = None
        self._gpu: torch.device | None = None

    def begin(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        kinds = torch.profiler.ProfilerActivity
        actions = torch.profiler.ProfilerAction
        self._profiler = torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if self._gpu else [kinds.CPU],
            schedule=lambda step: actions.RECORD if step else actions.WARMUP,
            acc_events=False,
        )
        with self._calling_profiler():
            self._profiler.start()
        # Each of these would crash with our profiler, inherit it, or be stopped by its end.
        for owner, name in (
            (torch.autograd.profiler.profile, "__init__"),
            (torch.autograd.profiler.emit_itt, "__enter__"),
            (torch.autograd.profiler.emit_nvtx, "__enter__"),
            (torch.autograd.profiler_legacy.profile, "__enter__"),
            (torch.cuda.CUDAGraph, "capture_begin"),
        ):
            self._undo.callback(FunctionWrapper(owner, name, self._after_giving_way).remove)
        _before_fork.append(self._give_way_if_ours)
        self._undo.callback(_before_fork.remove, self._give_way_if_ours)
        self._tape.listen(self._mark_phase)
        self._undo.callback(self._tape.stop_listening, self._mark_phase)

    def _give_way_if_ours(self) -> None:
        if threading.get_ident() == self._thread:
            with self._guard:
                self._give_way()

    def _after_giving_way(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._give_way_if_ours()
        return original(*args, **kwargs)

    def _mark_phase(self, ended: str) -> None:
        phase = line_of(self._tape.label)
        if phase != self._phase and threading.get_ident() == self._thread:
            self._phase = phase
            with self._guard, tensors.hidden():
                self._annotation.close()
                self._annotation.enter_context(torch.profiler.record_function(OWN_PHASE + phase))

    def end_step(self, *, is_last: bool) -> None:
        if not is_last:
            self._end_phase()
            with self._calling_profiler():
                self._profiler.step()

    def _end_phase(self) -> None:
        self._phase = ""
        with tensors.hidden():
            self._annotation.close()

    def end(self, *, is_wanted: bool) -> bool:
        """Blocks for the GPU, and for the export. Tells whether a trace was written."""
        self._undo.close()
        self._end_phase()
        profiler = self._profiler
        self._profiler = None
        if profiler is None:
            return False
        with self._calling_profiler():
            _end_open_annotations()
            profiler.stop()
            if is_wanted:
                profiler.export_chrome_trace(self._path)
        profiler.action_map.clear()  # It refers to itself, and would keep its events until a collection.
        return is_wanted

    @contextmanager
    def _calling_profiler(self) -> Iterator[None]:
        # It syncs the current device. Were that another card, this would make a context there.
        on_own_card = torch.cuda.device(self._gpu) if self._gpu else nullcontext()
        # It warns of its own ways, and under `-W error` that would stop it halfway.
        with on_own_card, _without_warnings(), tensors.hidden():
            yield


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Ignores warnings meanwhile.

    `catch_warnings` would make Python forget which warnings it has shown, and so repeat them.
    """
    filters: Any = warnings.filters
    ignore_all = ("ignore", None, Warning, None, 0)
    filters.insert(0, ignore_all)
    try:
        yield
    finally:
        with suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(ignore_all)


def _end_open_annotations() -> None:
    """Ends open annotations, such as the optimizer's step where we give way inside it. Twice does no harm.

    Its end writes to memory that our profiler frees as it stops. If the user's own profiler were running by
    then, torch would still make that write, and could crash.
    """
    for annotation in safe_inspect.instances_of({torch.profiler.record_function}):
        if getattr(annotation, "record", None) is not None:
            annotation.__exit__(None, None, None)
