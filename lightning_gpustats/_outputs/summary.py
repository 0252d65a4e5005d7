"""The summary as users get it: the record, with ways to show itself."""

from typing import Any

from lightning_gpustats._outputs import page, text
from lightning_gpustats._records import report


class Summary(report.Summary):
    """The report of a run. `str()` gives its text, and a notebook shows its page."""

    @classmethod
    def of(cls, record: report.Summary) -> "Summary":
        return cls(**vars(record))

    def __str__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return page.for_notebook(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
