"""What the monitor tells its user while a run goes on, and the guard that keeps its errors out of the run."""

from collections.abc import Hashable

from lightning_gpustats._base import console
from lightning_gpustats._base.signals import ignoring, pass_on_if_signalled
from lightning_gpustats._base.units import plain

FAILED = "failed, and training goes on"


class Notices:
    """Says each thing once in a run. Safe on any thread."""

    def __init__(self, rank: int = 0, *, hold: bool = False) -> None:
        """With `hold`, all but errors wait for `release`."""
        self.not_measured: list[str] = []
        self._rank = rank
        self._said: set[Hashable] = set()
        self._held: list[str] | None = [] if hold else None

    def warn_once(
        self, topic: Hashable, text: str, *, gap: str | None = None, every_rank: bool = True
    ) -> None:
        """`gap` names what could not be measured. What all ranks would say alike is left to rank zero."""
        if self._is_new(topic, gap) and (every_rank or self._rank == 0):
            if (held := self._held) is None:
                self.warn(text)
            else:
                held.append(text)

    def warn(self, text: str, *rows: str) -> None:
        """At once. `text` takes one line, and `rows` come below it."""
        speaker = f"lightning-gpustats (rank {self._rank})" if self._rank else "lightning-gpustats"
        console.warn("\n".join([f"{speaker}: {plain(' '.join(text.split()))}", *rows]))

    def release(self) -> None:
        held, self._held = self._held, None
        for text in held or ():
            self.warn(text)

    def failed(self, what: str, error: Exception, gap: str | None = None) -> None:
        pass_on_if_signalled(error)
        if self._is_new((what, type(error).__name__), gap):
            with ignoring(Exception):  # Even an exception's text may raise.
                console.log.debug("%s failed", what, exc_info=error)
                self.warn(f"{what} {FAILED}: {type(error).__name__}: {error}")

    def guard(self, what: str, gap: str | None = None) -> "Guard":
        return Guard(self, what, gap)

    def _is_new(self, topic: Hashable, gap: str | None) -> bool:
        if topic in self._said:
            return False
        self._said.add(topic)
        if gap:
            self.not_measured.append(gap)
        return True


class Guard:
    """The edge between us and the user's run: an error inside becomes one warning."""

    def __init__(self, notices: Notices, what: str, gap: str | None) -> None:
        self._notices, self._what, self._gap = notices, what, gap

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._notices.failed(self._what, error, self._gap)
        return True
