"""Learns whether a loop keeps some batches' losses for a later batch's backward."""

from lightning_gpustats._adapters.loop.source import BatchSource


class SummedLosses:
    """Foretells whether a batch's loss will be kept, since a batch is labelled before its backward comes.

    Once a backward has used earlier batches' losses, later batches from that loader are expected to be
    summed too, unless `eval()` announces an evaluation.
    """

    def __init__(self) -> None:
        self._source: BatchSource | None = None
        self._has_called_eval = False
        self._is_eval_usual = False
        """Whether training itself calls it, as for a teacher or for frozen layers."""

    def begin_backward(self, passed_over: BatchSource | None, *, reaches_before_fetch: bool) -> None:
        """Notes a backward. `passed_over` is where the batches before it came from, if they had none."""
        self._is_eval_usual = self._has_called_eval
        self._has_called_eval = False
        if passed_over is None or reaches_before_fetch:
            self._source = passed_over

    def set_mode(self, *, is_training: bool) -> None:
        self._has_called_eval = not is_training

    def are_expected_of(self, source: BatchSource) -> bool:
        known = self._source
        is_evaluating = self._has_called_eval and not self._is_eval_usual
        if known is None or is_evaluating:
            return False
        # Only a DataLoader has an identity.
        return source.identity is known.identity and source.length == known.length
