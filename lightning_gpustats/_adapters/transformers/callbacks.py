"""Times the Trainer's callbacks, and adds our values to what its trackers are given.

The callbacks themselves are left alone. transformers' own dispatcher is made to call them one at a time.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_gpustats._adapters.transformers.trackers import TrackerLogger
from lightning_gpustats._core.run import Run
from lightning_gpustats._outputs.loggers import LoggerOutput
from lightning_gpustats._records.labels import OTHER
from lightning_gpustats._util import safe_inspect
from lightning_gpustats._util.patch import FunctionWrapper, Patch

_TOO_SLIGHT = ("TrainerCallback", "DefaultFlowCallback")
"""Their hooks take less time than a mark."""

Dispatch = Callable[..., Any]


class _HandlerOfOne:
    """A CallbackHandler as its `call_event` reads it, with one callback."""

    def __init__(self, handler: Any, callback: object) -> None:
        self._handler = handler
        self.callbacks = [callback]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)


class TimedCallbacks:
    def __init__(self, trainer: Any, run: Run) -> None:
        self._run = run
        self._guard = run.notices.guard("the monitor")
        self._outputs = {
            id(output.logger.callback): output
            for output in run.outputs
            if isinstance(output, LoggerOutput) and isinstance(output.logger, TrackerLogger)
        }
        self._handler = trainer.callback_handler
        self._timed_events: dict[int, tuple[type, frozenset[str]]] = {}
        """By the id of a callback's class, which is kept so that the id stays its own."""
        self._patch: Patch | None = None

    def install(self) -> None:
        stock_handler = sys.modules["transformers.trainer_callback"].CallbackHandler
        # Another library's wrapper expects the real handler, and one call for each event.
        code = getattr(stock_handler.call_event, "__code__", None)
        if code is not None and code.co_filename == inspect.getfile(stock_handler):
            self._patch = FunctionWrapper(stock_handler, "call_event", self._call_event)

    def remove(self) -> None:
        if self._patch:
            self._patch.remove()
        self._handler = None

    def _is_timed(self, callback: object, event: str) -> bool:
        kind = type(callback)
        if id(kind) not in self._timed_events:
            bases = [
                base for base in safe_inspect.bases_of(kind) if safe_inspect.name_of(base) not in _TOO_SLIGHT
            ]
            names = frozenset(name for base in bases for name in safe_inspect.members_of(base))
            self._timed_events[id(kind)] = (kind, names)
        return event in self._timed_events[id(kind)][1]

    def _call_event(self, original: Dispatch, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = handler is self._handler and len(args) == 4
        if not (is_ours and any(self._is_timed(callback, args[0]) for callback in handler.callbacks)):
            return original(handler, *args, **kwargs)
        event, arguments, state, control = args
        for callback in handler.callbacks:
            call = partial(original, _HandlerOfOne(handler, callback), event, arguments, state, control)
            if self._is_timed(callback, event):
                control = self._time(call, callback, event, state, kwargs)
            else:
                control = call(**kwargs)
        return control

    def _time(self, call: Dispatch, callback: object, event: str, state: Any, kwargs: dict[str, Any]) -> Any:
        tape = self._run.tape
        output = self._outputs.get(id(callback))
        if output and event == "on_train_end":
            with self._guard:
                self._run.points.publish()
            output.logger.is_open = False
        with self._guard:
            tape.enter(
                f"{OTHER}/{safe_inspect.name_of(type(callback))}" if tape.is_running else None, "callback"
            )
        try:
            if output and event == "on_log" and "loss" in (kwargs.get("logs") or ()):
                return self._join(output, call, state.global_step, kwargs)
            return call(**kwargs)
        finally:
            with self._guard:
                tape.leave("callback")

    def _join(self, output: LoggerOutput, on_log: Dispatch, step: int, kwargs: dict[str, Any]) -> Any:
        """Adds our values to a tracker's call.

        The tracker gets a dictionary of its own, so the console and other callbacks see none of ours.
        """
        for each in self._outputs.values():
            each.joining_step = None if each.logger.is_stock_board else step
        with self._guard:
            self._run.points.publish()
        for each in self._outputs.values():
            each.joining_step = None
        return output.join(lambda metrics, step: on_log(**{**kwargs, "logs": metrics}), kwargs["logs"], step)
