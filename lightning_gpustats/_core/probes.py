"""The one schedule of close looks: it picks the probe steps, in which collectors may do what costs time."""

import random
from collections.abc import Callable

from lightning_gpustats._core.tape import WARMUP_STEPS, Listener, Tape
from lightning_gpustats._util.backoff import Milestones
from lightning_gpustats._util.notices import Guard

FIRST_STEPS = WARMUP_STEPS + 5
"""So many are all probes."""
_LONGEST_GAP = 100
_LONGEST_GAP_SHARE = 0.25
"""Of the steps so far, so that a short run has probes too."""
_LATER_EACH_TIME = 1.5
"""The next thorough probe comes once the run has made this many times its steps."""


def next_probe(steps_before: int) -> int:
    """Returns how many steps come before the probe after this one.

    The gap is random, so that no periodic work can hide. The step's number seeds it, so that all ranks agree.
    """
    if steps_before + 1 < FIRST_STEPS:
        return steps_before + 1
    longest_gap = min(int(_LONGEST_GAP_SHARE * steps_before), _LONGEST_GAP)
    return steps_before + 1 + random.Random(steps_before).randint(0, longest_gap)


class Probe:
    """One probe step, as it begins. What is asked for here lasts until its end."""

    def __init__(self, tape: Tape, steps_before: int, *, is_thorough: bool) -> None:
        self.steps_before = steps_before
        """In this run."""
        self.is_steady = steps_before >= WARMUP_STEPS
        self.is_thorough = is_thorough
        """Whether to look at what seldom changes too. These probes get ever rarer."""
        self.is_next_wanted = False
        """A collector may set it, to have the next step be a probe too. That is on its own rank alone."""
        self._tape = tape
        self._listeners: list[Listener] = []
        self._endings: list[tuple[Guard, Callable[[int], object]]] = []

    def listen(self, listener: Listener) -> None:
        """Has `listener` told of the label that each mark ends. The first is the end of the step before."""
        self._listeners.append(listener)
        self._tape.listen(listener)

    def at_end(self, guard: Guard, call: Callable[[int], object]) -> None:
        """Has `call` given the step's number on the loggers' axis as it ends, unless the run ends first."""
        self._endings.append((guard, call))

    def end(self, step: int | None) -> None:
        """Ends the probe step. `step` is None where the run has ended first."""
        for listener in self._listeners:
            self._tape.stop_listening(listener)
        if step is None:
            return
        for guard, call in self._endings:
            with guard:
                call(step)


class Scheduler:
    """Picks the probe steps. For the training thread."""

    def __init__(self, tape: Tape) -> None:
        self.under_way: Probe | None = None
        self.due_at_steps = 0
        """How many steps come before the next probe."""
        self._tape = tape
        self._drawn_at_steps = 0
        self._thorough = Milestones(_LATER_EACH_TIME, first=_LATER_EACH_TIME * (FIRST_STEPS - 1))

    def begin(self, steps_before: int) -> Probe:
        is_thorough = steps_before < FIRST_STEPS or self._thorough.is_due(steps_before)
        if steps_before >= self._drawn_at_steps:
            self._drawn_at_steps = next_probe(steps_before)
        self.due_at_steps = self._drawn_at_steps
        self.under_way = Probe(self._tape, steps_before, is_thorough=is_thorough)
        return self.under_way

    def end(self, step: int | None) -> None:
        """Ends the probe under way, if there is one."""
        probe = self.under_way
        self.under_way = None
        if probe:
            probe.end(step)
            if probe.is_next_wanted:
                self.due_at_steps = probe.steps_before + 1
