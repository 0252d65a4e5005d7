"""Calls a run's probes or sinks so that one's failure costs that one alone."""

from collections.abc import Sequence
from typing import Any

from lightning_gpustats._base.notices import Notices
from lightning_gpustats._probes.probe import DONE, Probe
from lightning_gpustats._run.sink import Sink


class Each:
    """One method of the parts that override it. The guard is written out, since this runs on every batch."""

    def __init__(self, parts: Sequence[Probe | Sink], method: str, notices: Notices) -> None:
        empty = (getattr(Probe, method, None), getattr(Sink, method, None))
        self.calls = [
            (part, getattr(part, method)) for part in parts if getattr(type(part), method) not in empty
        ]
        self._notices = notices

    def tell(self, *arguments: object) -> None:
        for part, call in self.calls:
            try:
                if call(*arguments) is DONE:
                    self.calls = [pair for pair in self.calls if pair[0] is not part]
            except Exception as error:  # noqa: BLE001
                self._failed(part, error)

    def ask(self, *arguments: object) -> list[Any]:
        answers = []
        for part, call in self.calls:
            try:
                answers.append(call(*arguments))
            except Exception as error:  # noqa: BLE001
                self._failed(part, error)
        return answers

    def _failed(self, part: Probe | Sink, error: Exception) -> None:
        self._notices.failed(part.name, error, gap=part.name if isinstance(part, Probe) else None)
