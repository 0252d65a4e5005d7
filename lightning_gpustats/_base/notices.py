"""What the monitor tells its user while a run goes on."""

import logging
from collections.abc import Hashable

# Not `warnings`: under `-W error` those would end the run.
log = logging.getLogger("lightning_gpustats")


class Notices:
    """Says each thing once in a run, on one line. Safe on any thread."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self._said: set[Hashable] = set()
        self.not_measured: list[str] = []
        """What could not be measured, for the report."""

    def warn_once(
        self, topic: Hashable, text: str, *, gap: str | None = None, every_rank: bool = True
    ) -> None:
        """Warn, unless `topic` has come up. What all ranks would say alike is left to rank zero."""
        if topic in self._said:
            return
        self._said.add(topic)
        if gap:
            self.not_measured.append(gap)
        if every_rank or self._rank == 0:
            speaker = f"lightning-gpustats (rank {self._rank})" if self._rank else "lightning-gpustats"
            log.warning("%s: %s", speaker, " ".join(text.split()))

    def failed(self, what: str, error: Exception) -> None:
        log.debug("%s failed", what, exc_info=error)
        self.warn_once(
            (what, type(error).__name__),
            f"{what} failed, and training goes on: {type(error).__name__}: {error}",
        )

    def guard(self, what: str) -> "Edge":
        return Edge(self, what)


class Edge:
    """The edge between us and the user's run: an error inside becomes one warning."""

    def __init__(self, notices: Notices, what: str) -> None:
        self._notices = notices
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._notices.failed(self._what, error)
        return True
