"""The monitor, and its absence. Only the public surface is used, so that any commit can be tested."""

import contextlib
import functools
import json
import logging
import os

import lightning_gpustats
from lightning_gpustats import GPUStatsMonitor, section, watch

SOURCE = lightning_gpustats.__file__


def no_section(name, clock="host"):
    return contextlib.nullcontext()


class Unwatched:
    """Takes the monitor's place in a loop that has none."""

    summary = None

    def batches(self, iterable):
        return iterable

    def phase(self, name):
        return contextlib.nullcontext()


class Off:
    """A run that calls nothing of ours."""

    section = staticmethod(no_section)

    def __init__(self, options):
        self.monitor = Unwatched()
        self.steps = []
        self._loggers = []

    def callbacks(self):
        return []

    def watch(self, fabric, loggers):
        self._loggers = loggers  # The user gave them to the monitor, which may keep them while it lives.
        return contextlib.nullcontext(self.monitor)

    def end_stage(self):
        pass


class On:
    """A run with the monitor. It keeps the monitor to the end, as a user who wants the summary does."""

    section = staticmethod(section)

    def __init__(self, options):
        self.monitor = None
        self.steps = []
        """What the summary said after each fit, test or block."""
        self._options = options

    def callbacks(self):
        self.monitor = self.monitor or GPUStatsMonitor(**self._options)
        return [self.monitor]

    def watch(self, fabric, loggers):
        self.monitor = watch(fabric, loggers=loggers, **self._options)
        return self.monitor

    def end_stage(self):
        summary = self.monitor.summary
        self.steps.append(summary.steps if summary else 0)
        # Lightning gives every callback these methods of the model, so any callback that is kept keeps that.
        for name in ("log", "log_dict"):
            vars(self.monitor).pop(name, None)


class Observed(Off):
    """A loop that `lightning-gpustats run` observes. Its block stands for the process."""

    section = staticmethod(section)

    def __init__(self, options):
        super().__init__(options)
        self._options = options

    @contextlib.contextmanager
    def watch(self, fabric, loggers):
        from lightning_gpustats._adapters import runs_of_process
        from lightning_gpustats._adapters.loop import trigger

        self._loggers = loggers
        os.environ["LIGHTNING_GPUSTATS_RUN"] = json.dumps({"options": self._options})
        runs_of_process.on_watched = functools.partial(self.steps.append, 1)
        trigger.arm()
        try:
            yield self.monitor
        finally:
            runs_of_process.before_start()
            trigger.disarm()
            del os.environ["LIGHTNING_GPUSTATS_RUN"]


SIDES = {"off": Off, "on": On}


def divert_messages():
    """Keep the monitor's own messages off the console. Returns the list that they go to."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("lightning_gpustats")
    logger.handlers = [handler]
    logger.propagate = False
    return messages
