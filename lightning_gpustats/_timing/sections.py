"""`section`: times a part of the user's code under a name."""

import functools
import inspect
import os
import re
import tempfile
import threading
import unicodedata
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from lightning_gpustats import _options
from lightning_gpustats._base import clock as _time
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._timing.clock import StepClock
from lightning_gpustats._timing.ledger import OUTSIDE_STEPS

MAX_NAMES = 64
_CLOCKS = ("host", "device")
# Workers share no memory with the run. The first of them to create this file is the one to speak.
_WORKER_FLAG = "LIGHTNING_GPUSTATS_WORKER_FLAG"

F = TypeVar("F", bound=Callable[..., Any])


class section:
    """Time a block or a function, and chart it as ``section/<name>_ms``, per step.

    ``clock="host"`` gives the time that Python spent there; ``clock="device"`` gives the GPU's time,
    without waiting for it. Sections may nest and repeat. Where no monitor runs, and in code that
    torch.compile traces, a section does nothing.
    """

    def __init__(self, name: str, *, clock: str = "host") -> None:
        if not isinstance(name, str):
            raise TypeError(f'section needs a name, as in section("fetch"), and got {name!r}.')
        self._name = name
        if clock not in _CLOCKS:
            clock = _options.choice("clock", clock, _CLOCKS)
        self._on_device = clock == "device"

    def __enter__(self) -> None:
        if is_compiling():
            return
        if recorder := _recorder():
            recorder.open(self._name, self._on_device)
        elif _WORKER_FLAG in os.environ:
            _speak_for_workers(self._name)

    def __exit__(self, *exception: object) -> None:
        if not is_compiling() and (recorder := _recorder()):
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
    """Takes the sections of one run, from any thread."""

    def __init__(self, notices: Notices, *, speaks_for_workers: bool) -> None:
        self.clock: StepClock | None = None
        """Set while the run's steps are timed."""
        self.thread = threading.get_ident()
        self._notices = notices
        self._keys: dict[str, str] = {}
        self._open = _Open()
        self._lock = threading.Lock()
        self._host_s: dict[str, float] = {}
        self._worker_flag = ""
        if speaks_for_workers:
            with suppress(OSError):
                flag = os.path.join(tempfile.gettempdir(), f"lightning-gpustats-{uuid.uuid4().hex}")
                os.environ[_WORKER_FLAG] = self._worker_flag = flag
        _recorders.append(self)

    def open(self, name: str, on_device: bool) -> None:
        clock = self.clock
        if clock is None or (key := self._keys.get(name) or self._new_key(name)) is None:
            return
        entries = self._open.sections.setdefault(name, [])
        if entries or clock.label in OUTSIDE_STEPS:  # Under recursion the outermost holds all the time.
            entries.append(None)
        elif not on_device:
            entries.append((key, False, _time.now()))
        elif threading.get_ident() == self.thread:
            entries.append((key, True, clock.timeline.stamp()))
        else:
            entries.append(None)
            text = f"section {name!r} is not timed: the device's clock serves the training thread alone"
            self._notices.warn_once("section on a thread", text)

    def close(self, name: str) -> None:
        entries = self._open.sections.get(name)
        if not entries or (entry := entries.pop()) is None or (clock := self.clock) is None:
            return
        key, on_device, start = entry
        if on_device:
            clock.add_section(key, start, clock.timeline.stamp())
        else:
            with self._lock:
                self._host_s[key] = self._host_s.get(key, 0.0) + _time.now() - start

    def take_host_seconds(self) -> dict[str, float] | None:
        if not self._host_s:
            return None
        with self._lock:
            taken, self._host_s = self._host_s, {}
        return taken

    def _new_key(self, name: str) -> str | None:
        with self._lock:
            if len(self._keys) >= MAX_NAMES:
                text = f"more than {MAX_NAMES} section names: {name!r} and later new ones are ignored"
                self._notices.warn_once("section names", text, gap=f"sections past the first {MAX_NAMES}")
                return None
            key = _safe(name)
            if key in self._keys.values() or not key.strip("_/"):
                key = f"{key}_{zlib.crc32(name.encode(errors='replace')):08x}"
            return self._keys.setdefault(name, key)

    def stop(self) -> None:
        """May be called twice."""
        if self in _recorders:
            _recorders.remove(self)
        self.clock = None
        if self._worker_flag:
            os.environ.pop(_WORKER_FLAG, None)
            with suppress(OSError):
                os.remove(self._worker_flag)
                self._notices.not_measured.append("sections in DataLoader workers")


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


def _speak_for_workers(name: str) -> None:
    if torch.utils.data.get_worker_info() is None:
        return
    with suppress(OSError, KeyError), open(os.environ.pop(_WORKER_FLAG), "x"):
        Notices().warn_once(
            "section in a worker",
            f"section {name!r} runs in a DataLoader worker, where it cannot be timed. "
            "Use num_workers=0 while you measure it.",
        )
