"""Calls a run's collectors or outputs so that one's failure costs that one alone."""

from collections.abc import Sequence
from typing import Any

from lightning_gpustats._core.collector import DONE, Collector, Refusal
from lightning_gpustats._core.output import Output
from lightning_gpustats._util.notices import Notices

Part = Collector | Output


class Dispatcher:
    """One method, of the parts that override it. The guard is written out, since this runs in every step."""

    def __init__(self, parts: Sequence[Part], method: str, notices: Notices) -> None:
        defaults = (getattr(Collector, method, None), getattr(Output, method, None))
        overriding = [part for part in parts if getattr(type(part), method) not in defaults]
        self.calls = [(part, getattr(part, method)) for part in overriding]
        self._notices = notices

    def call(self, *arguments: object) -> None:
        """Calls that method of each part. A part that returns DONE is not called again."""
        for part, call in self.calls:
            try:
                if call(*arguments) is DONE:
                    self.calls = [pair for pair in self.calls if pair[0] is not part]
            except Refusal:
                raise
            except Exception as error:  # noqa: BLE001
                self._failed(part, error)

    def ask(self, *arguments: object) -> list[Any]:
        """Returns the answers of the parts that gave one."""
        answers = []
        for part, call in self.calls:
            try:
                answers.append(call(*arguments))
            except Exception as error:  # noqa: BLE001
                self._failed(part, error)
        return answers

    def _failed(self, part: Part, error: Exception) -> None:
        not_measured = part.name if isinstance(part, Collector) else None
        self._notices.failed(part.name, error, not_measured)
