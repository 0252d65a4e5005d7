"""`section`: times a part of the user's code under a name."""

import contextlib
import functools
import inspect
import os
import re
import threading
import unicodedata
import zlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from lightning_gpustats import _options
from lightning_gpustats._base import clock as host_clock
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._timing.timer import PhaseTimer

MAX_NAMES = 64
PREFIX = "section/"
_CLOCKS = ("host", "device")

F = TypeVar("F", bound=Callable[..., Any])


class section:
    """Time a block or a function, and chart it as ``section/<name>_ms``, per step.

    ``clock="host"`` gives the time that Python spent there; ``clock="device"`` gives the GPU's time,
    without waiting for it. Sections may nest and repeat. Where no monitor runs, and in code that
    torch.compile traces, a section does nothing.
    """

    if torch.__version__ >= "2.7":  # An older dynamo gives up on any class with a __new__ of its own.

        def __new__(cls, *args: Any, **kwargs: Any) -> "section":
            # Dynamo resumes after a graph break inside a context manager only where it knows that manager.
            return contextlib.nullcontext() if is_dynamo_compiling() else object.__new__(cls)  # type: ignore[return-value]

    def __init__(self, name: str, *, clock: str = "host") -> None:
        if not isinstance(name, str):
            raise TypeError(f'section needs a name, as in section("fetch"), and got {name!r}.')
        self._name = name
        if clock not in _CLOCKS:
            clock = _options.choice("clock", clock, _CLOCKS)
        self._on_device = clock == "device"

    def __enter__(self) -> None:
        if not is_compiling() and (recorder := _recorder()):
            with recorder.guard:
                recorder.open(self._name, self._on_device)

    def __exit__(self, *exception: object) -> None:
        if not is_compiling() and (recorder := _recorder()):
            with recorder.guard:
                recorder.close(self._name)

    def __call__(self, function: F) -> F:
        lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if any(test(function) for test in lazy):
            raise TypeError(
                f"section({self._name!r}) would time only the creation of a generator or coroutine. "
                "Use `with section(...)` inside it."
            )

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return cast(F, timed)


class _Open(threading.local):
    def __init__(self) -> None:
        self.sections: dict[str, list[tuple[str, bool, Any] | None]] = {}


class SectionRecorder:
    """Takes the sections of one run, from any thread. A DataLoader worker's has no timer."""

    def __init__(self, notices: Notices, timer: PhaseTimer | None) -> None:
        self.thread = threading.get_ident()
        self.guard = notices.guard("a section")
        self._timer = timer
        self._notices = notices
        self._keys: dict[str, str] = {}
        self._open = _Open()
        self._lock = threading.RLock()  # A signal handler or a finalizer may hold a section too.
        self.host_s: dict[str, float] = {}
        _recorders.append(self)

    def open(self, name: str, on_device: bool) -> None:
        if (key := self._keys.get(name) or self._new_key(name)) is None:
            return
        entries, timer = self._open.sections.setdefault(name, []), self._timer
        if entries or (timer and not timer.is_in_step):  # Under recursion the outermost holds all the time.
            entries.append(None)
        elif not (on_device and timer):
            entries.append((key, False, host_clock.now()))
        elif threading.get_ident() == self.thread:
            entries.append((key, True, timer.marks.place()))
        else:
            entries.append(None)
            text = f"section {name!r} is not timed: the device's clock serves the training thread alone"
            self._notices.warn_once("section on a thread", text)

    def close(self, name: str) -> None:
        entries = self._open.sections.get(name)
        if not entries or (entry := entries.pop()) is None:
            return
        key, on_device, start = entry
        if on_device and self._timer:
            self._timer.count_span(key, start, self._timer.marks.place())
        else:
            with self._lock:
                self.host_s[key] = self.host_s.get(key, 0.0) + host_clock.now() - start

    def take_host_seconds(self) -> dict[str, float]:
        with self._lock:
            taken, self.host_s = self.host_s, {}
        return taken

    def _new_key(self, name: str) -> str | None:
        with self._lock:
            if len(self._keys) >= MAX_NAMES:
                text = f"more than {MAX_NAMES} section names: {name!r} and later new ones are ignored"
                self._notices.warn_once("section names", text, gap=f"sections past the first {MAX_NAMES}")
                return None
            key = _safe(name)
            if PREFIX + key in self._keys.values() or not key.strip("_/"):
                key = f"{key}_{zlib.crc32(name.encode(errors='replace')):08x}"
            return self._keys.setdefault(name, PREFIX + key)

    def stop(self) -> None:
        if self in _recorders:
            _recorders.remove(self)


def _safe(name: str) -> str:
    """A key that TensorBoard, CSV, MLflow and W&B all take unchanged."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", name[:100]) if not unicodedata.combining(c))
    parts = (re.sub(r"[^\w-]+", "_", part, flags=re.ASCII) for part in plain.split("/") if part)
    return "/".join(parts)[:100].rstrip("/")


_recorders: list[SectionRecorder] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recorders.clear)


def _recorder() -> SectionRecorder | None:
    """This thread's run. A helper thread belongs to the only run, or to none."""
    recorders = _recorders[:]
    if len(recorders) == 1:
        return recorders[0]
    return next((r for r in reversed(recorders) if r.thread == threading.get_ident()), None)
