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
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from lightning_gpustats._core.tape import Tape
from lightning_gpustats._private_api.dynamo import is_called_in_with
from lightning_gpustats._records import option_checks
from lightning_gpustats._util import clock as host_clock
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.urls import without_secrets

MAX_NAMES = 64
PREFIX = "section/"
"""Of a section's name in a step's counts."""
_CLOCKS = ("host", "device")
_LONGEST_KEY = 100

F = TypeVar("F", bound=Callable[..., Any])


class section:
    """Time a block or a function, and chart it as ``section/<name>_ms``, per step.

    ``clock="host"`` gives the time that Python spent there; ``clock="device"`` gives the GPU's time,
    without waiting for it. Sections may nest and repeat. Where no monitor runs, and in code that
    torch.compile traces, a section does nothing.
    """

    __module__ = "lightning_gpustats"  # A pickled model that holds one names no private module.

    if torch.__version__ >= "2.7":  # An older Dynamo gives up on any class with a __new__ of its own.

        def __new__(cls, *args: Any, **kwargs: Any) -> "section":
            # Dynamo resumes after a graph break inside a context manager only where it knows that manager.
            # Anywhere else the result may be called as a decorator, which a nullcontext cannot be.
            if is_dynamo_compiling() and is_called_in_with():
                return contextlib.nullcontext()  # type: ignore[return-value]
            return object.__new__(cls)

    def __init__(self, name: str, *, clock: str = "host") -> None:
        if not isinstance(name, str):
            raise TypeError(f'section needs a name, as in section("fetch"), and got {name!r}.')
        if clock not in _CLOCKS:
            clock = option_checks.choice("clock", clock, _CLOCKS)
        self._name = name
        self._on_device = clock == "device"

    def __enter__(self) -> None:
        if not is_compiling() and (recorder := _recorder_of_thread()):
            with recorder.guard:
                recorder.open(self._name, on_device=self._on_device)

    def __exit__(self, *exception: object) -> None:
        if not is_compiling() and (recorder := _recorder_of_thread()):
            with recorder.guard:
                recorder.close(self._name)

    def __call__(self, function: F) -> F:
        laziness = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if any(is_lazy(function) for is_lazy in laziness):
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


class _Timing(NamedTuple):
    key: str
    began_at: float | None
    """On the host's clock. None for a section on the device's."""


class _OpenSections(threading.local):
    def __init__(self) -> None:
        self.by_name: dict[str, list[_Timing | None]] = {}
        """Innermost last. None stands for one that is not timed."""


class SectionRecorder:
    """Takes the sections of one run, from any thread. A DataLoader worker's has no tape."""

    def __init__(self, notices: Notices, tape: Tape | None) -> None:
        self.thread = threading.get_ident()
        self.guard = notices.guard("a section")
        self.host_s: dict[str, float] = {}
        """By key, the seconds on the host's clock that nobody has taken yet."""
        self._tape = tape
        self._notices = notices
        self._keys: dict[str, str] = {}
        self._open = _OpenSections()
        self._lock = threading.RLock()  # A signal handler or a finalizer may hold a section too.

    def start(self) -> None:
        _recorders.append(self)

    def stop(self) -> None:
        if self in _recorders:
            _recorders.remove(self)

    def open(self, name: str, *, on_device: bool) -> None:
        key = self._keys.get(name) or self._new_key(name)
        if key is None:
            return
        nesting = self._open.by_name.setdefault(name, [])
        tape = self._tape
        if nesting or (tape and not tape.is_in_step):  # Under recursion the outermost holds all the time.
            nesting.append(None)
        elif not (on_device and tape):
            nesting.append(_Timing(key, host_clock.now()))
        elif threading.get_ident() == self.thread:
            nesting.append(_Timing(key, None))
            tape.bracket(key, opens=True)
        else:
            nesting.append(None)
            text = f"section {name!r} is not timed: the device's clock serves the training thread alone"
            self._notices.warn_once("section on a thread", text, not_measured="GPU sections on threads")

    def close(self, name: str) -> None:
        nesting = self._open.by_name.get(name)
        timing = nesting.pop() if nesting else None
        if timing is None:
            return
        if timing.began_at is not None:
            seconds = host_clock.now() - timing.began_at
            with self._lock:
                self.host_s[timing.key] = self.host_s.get(timing.key, 0.0) + seconds
        elif self._tape:
            self._tape.bracket(timing.key, opens=False)

    def take_host_seconds(self) -> dict[str, float]:
        with self._lock:
            taken = self.host_s
            self.host_s = {}
        return taken

    def move_to_tape(self) -> None:
        """Adds the host's seconds to the step under way, on the training thread."""
        if self._tape:
            for key, seconds in self.take_host_seconds().items():
                self._tape.count(key, seconds)

    def _new_key(self, name: str) -> str | None:
        with self._lock:
            if len(self._keys) >= MAX_NAMES:
                text = f"more than {MAX_NAMES} section names: {name!r} and later new ones are ignored"
                self._notices.warn_once(
                    "section names", text, not_measured=f"sections past the first {MAX_NAMES}"
                )
                return None
            key = _safe_key(name)
            if PREFIX + key in self._keys.values() or not key.strip("_/"):
                key = f"{key}_{zlib.crc32(name.encode(errors='replace')):08x}"
            return self._keys.setdefault(name, PREFIX + key)


def _safe_key(name: str) -> str:
    """Returns one that TensorBoard, CSV, MLflow and W&B all take unchanged."""
    decomposed = unicodedata.normalize("NFKD", without_secrets(name)[:_LONGEST_KEY])
    without_accents = "".join(letter for letter in decomposed if not unicodedata.combining(letter))
    parts = [re.sub(r"[^\w-]+", "_", part, flags=re.ASCII) for part in without_accents.split("/") if part]
    return "/".join(parts)[:_LONGEST_KEY].rstrip("/")


_recorders: list[SectionRecorder] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recorders.clear)


def _recorder_of_thread() -> SectionRecorder | None:
    """Returns the recorder of this thread's run. A helper thread belongs to the only run, or to none."""
    recorders = _recorders.copy()
    if len(recorders) == 1:
        return recorders[0]
    return next((each for each in reversed(recorders) if each.thread == threading.get_ident()), None)
