"""What a measurement must offer."""

from collections.abc import Callable, Iterable, Mapping

from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._core.totals import Totals
from lightning_gpustats._util.clock import Deadline

DONE = True
"""What a method for each batch returns once it need never be called again."""


class Refusal(RuntimeError):
    """The options cannot be met here, and the run is not to start. The message is for the user."""


class Collector:
    """Gathers one kind of evidence. Override what it needs: only that is called.

    Methods run on the training thread and never block, unless they say otherwise. One that raises costs a
    warning and puts `name` in `not_measured`, and the other collectors go on.
    """

    name = "a measurement"
    lead_s = 0.0
    """How long before a log point `prepare` must come, at least."""
    ticks_first = False
    """Whether its `tick` must come before the others'."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.guard = context.notices.guard(self.name, self.name)
        """For its code that is called back by others."""

    def at_step(self, steps_done: int, call: Callable[[int], object]) -> None:
        """Runs `call(step)` once, at the end of the first step after the run has done this many.

        It is for a reading that must be evenly spaced. Any other look belongs in `probe`.
        """
        self.context.schedule.add(steps_done, self.guard, call)

    # The start.

    def start(self) -> None:
        """Is called as the run begins. It may block briefly, and may raise Refusal."""

    def meet_device(self) -> None:
        """Is called if `JobInfo.device` becomes known late: in warm-up, or as the run ends."""

    # The steps. The two about a batch cost time in every step, so prefer `probe` and `on_steps`.

    def probe(self, probe: Probe) -> bool | None:
        """Is called before a probe step. The first comes with the loop, when the model is on its device."""

    def before_batch(self, batch: object) -> bool | None:
        """Is called once a step's batch has been loaded, before it is sent to the device."""

    def after_batch(self, size: BatchSize, step: int | None) -> bool | None:
        """Is called once the loop has trained on a batch. `step` is None while gradients accumulate."""

    def on_steps(self, block: StepBatch) -> bool | None:
        """Is called once for many steps, when they are finished and their times are in the ledger."""

    def end_epoch(self) -> None:
        """Comes before the user's own hooks for it, as far as the adapter can tell."""

    # The log points.

    def prepare(self, step: int, in_s: float, step_s: float) -> None:
        """Warns that the log point at `step` should need its values in about `in_s`. This may not come.

        `step_s` is how long a step takes, or 0 where that is not known yet.
        """

    def request(self, step: int) -> None:
        """Is called at a log point. Its values go to `Context.channel`, now or when they are ready."""

    def values(self, steady: Totals, warmup: Totals) -> Mapping[str, float]:
        """Returns keys to chart for the steps that the device has finished since the last point."""
        return {}

    # Other threads.

    def tick(self) -> None:
        """Comes at least twice a second, on another thread, whatever the loop does. May block briefly."""

    def evidence(self) -> Iterable[object]:
        """Records that `Rank` or `Summary` inherits, with the fields that it knows. On any thread."""
        return ()

    # The end.

    def finish_asked_work(self, error: BaseException | None) -> None:
        """Finishes what the user has asked for, which alone may block for long. It comes before `stop`."""

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        """Undoes everything. May block until `deadline`. It comes even where `start` did not, or raised."""
