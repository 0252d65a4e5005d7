"""What the objects that users hold have in common: their options, their last summary, and their pickles."""

from typing import Any, ClassVar

from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._records import migrations, report, report_json
from lightning_gpustats._records.options import Options


class Monitor:
    """A copy or a pickle gets nothing of a run under way, and names no private module."""

    _LIVE: ClassVar[tuple[str, ...]] = ()
    """A subclass's attributes that `_restore` sets. Whatever else has been set on an instance is kept."""

    _options: Options
    _last: report.Summary | None = None

    def _stored(self) -> dict[str, Any]:
        """Returns what a subclass keeps beside the options and the summary."""
        raise NotImplementedError

    def _restore(self, stored: dict[str, Any]) -> None:
        raise NotImplementedError

    def __getstate__(self) -> migrations.State:
        """Returns the state to pickle.

        A subclass may add to the state, and drop its own attributes from it, as with any object.
        """
        own_names = ("_options", "_last", *self._LIVE)
        state = {name: value for name, value in vars(self).items() if name not in own_names}
        state[migrations.OURS] = {
            "options": self._options.as_dict(),
            "summary": report_json.to_json(self._last) if self._last else None,
            **self._stored(),
        }
        return state

    def __setstate__(self, state: migrations.State) -> None:
        state = dict(migrations.upgrade_monitor(state))
        ours = state.pop(migrations.OURS, None)
        if ours is not None:  # Otherwise a subclass has given all of `vars(self)` as its state.
            summary = ours["summary"]
            self._options = Options(**ours["options"])
            self._last = report_json.from_json(Summary, summary.encode()) if type(summary) is str else summary
            self._restore(ours)
        vars(self).update(state)
