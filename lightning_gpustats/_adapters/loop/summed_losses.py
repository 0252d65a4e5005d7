"""Learns whether a loop keeps some batches' losses for a later batch's backward."""

from lightning_gpustats._adapters.loop.source import BatchSource


class SummedLosses:
    """Expects of the next batches what the last backward showed, since labels cannot wait for the next."""

    def __init__(self) -> None:
        self._source: BatchSource | None = None
        self._has_called_eval = False

    def begin_backward(self, passed_over: BatchSource | None, *, reaches_before_fetch: bool) -> None:
        """Notes a backward. `passed_over` is where the batches before it came from, if they had none."""
        self._has_called_eval = False
        if passed_over is None or reaches_before_fetch:
            self._source = passed_over

    def set_mode(self, *, is_training: bool) -> None:
        self._has_called_eval = not is_training

    def are_expected_of(self, source: BatchSource) -> bool:
        known = self._source
        if known is None or self._has_called_eval:
            return False
        # Only a DataLoader has an identity.
        return source.identity is known.identity and source.length == known.length
