"""The summary as users get it: the record, with ways to show itself."""

import json
from typing import Any

from lightning_gpustats._outputs import page, text
from lightning_gpustats._records import report, report_json


class Summary(report.Summary):
    """The report of a run. `str()` gives its text, and a notebook shows its page."""

    @classmethod
    def of(cls, record: report.Summary) -> "Summary":
        return cls(**vars(record))

    def __getstate__(self) -> str:
        """Returns the stored form, so that the records may move. Users' pickles name this class."""
        return report_json.to_json(self)

    def __setstate__(self, state: str | dict[str, object]) -> None:
        stored = state if isinstance(state, str) else json.dumps(state, default=vars)  # Earlier releases'.
        vars(self).update(vars(report_json.from_json(Summary, stored.encode())))

    def __str__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return page.for_notebook(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
