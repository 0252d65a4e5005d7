"""The user's loggers. Their calls may gain our keys, so only the user's own values are noted."""

import sys

from lightning.pytorch.loggers import CSVLogger, Logger

from tests.on_off import journal
from tests.on_off.parts import Parts

USERS_KEYS = ("loss", "epoch")
REFUSAL = "writing to RefusingLogger failed"


class Noting:
    """Notes the calls that bear on the user's own values. Our own calls bear on none."""

    has_unsaved_values = False

    def log_metrics(self, metrics, step=None):
        users = {key: float(value) for key, value in metrics.items() if key in USERS_KEYS}
        if users:
            journal.called("logger", "log_metrics", users, step)
            self.has_unsaved_values = True
        super().log_metrics(metrics, step)

    def save(self):
        if self.has_unsaved_values:
            journal.called("logger", "save")
            self.has_unsaved_values = False
        super().save()

    def finalize(self, status):
        journal.called("logger", "finalize", status)
        super().finalize(status)


class Discarding(Logger):
    name = "discarding"
    version = 0

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params):
        pass


class UsersLogger(Noting, Discarding):
    pass


class UsersCSVLogger(Noting, CSVLogger):
    pass


class RefusingLogger(UsersLogger):
    def log_metrics(self, metrics, step=None):
        caller = sys._getframe(1)  # A signal handler, too, holds the frame that it was called from.
        if metrics.keys() - USERS_KEYS:
            raise ValueError(f"{caller.f_code.co_name} gave keys that this logger does not know")
        super().log_metrics(metrics, step)


LOGGERS = Parts()
"""Each takes the run, and makes a list of loggers."""
LOGGERS.add("own", lambda run: [UsersLogger()])
LOGGERS.add("none", lambda run: [])
LOGGERS.add("CSV", lambda run: [UsersCSVLogger("logs", name=run.name)])
LOGGERS.add("refuses our keys", lambda run: [RefusingLogger()])


def make_loggers(run):
    return [run.track(logger, "logger") for logger in LOGGERS[run.program.logger](run)]
