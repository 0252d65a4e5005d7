"""The finding that steps have become slower, and have stayed so."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import mean, median, quantiles
from typing import NamedTuple

from lightning_gpustats._account.claims import Claim, Inconclusive, Message, spread
from lightning_gpustats._records.labels import COMPUTE, OTHER, PHASES, line_of
from lightning_gpustats._records.report import Summary
from lightning_gpustats._records.steps import TimelinePoint
from lightning_gpustats._topics import accounting, blame
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import memory, millis

MIN_POINTS = 24
# Late steps take this many times as long as early ones, and this much longer.
SLOWER_FACTOR = 1.25
SLOWER_MS = 2.0
SLOWDOWN_SHARE = 0.1
"""From this share on it is a finding in any run, since it may go on growing."""
# Shared machines have slow spells. Until one has cost SPELL_S, steps must be SPELL_FACTOR times as slow.
SPELL_S = 30.0
SPELL_FACTOR = 1.6
# It has lasted for this share of the run, or for this long.
LASTING_SHARE = 0.25
LASTING_S = 300.0
LEAST_LOST_S = 0.5
LEAST_LOST_RUNNING_S = 2.0
"""While the run goes on, a noisy spell that has just begun looks like a slowdown."""

Points = Sequence[TimelinePoint]


class _Companion(NamedTuple):
    """One that may have changed along with the step."""

    name: str
    least_change: float
    """As a share of its early value. Negative where only a fall is worth telling."""
    sentence: str


_READINGS = (
    _Companion("sm_clock_mhz", -0.1, "the GPU's clock fell from {} to {} MHz"),
    _Companion("gpu_processes", 0.2, "the processes on the card went from {} to {}"),
    _Companion("mem_used_mib", 0.1, "GPU memory rose from {} to {}"),
    _Companion("host_mib", 0.2, "host memory rose from {} to {}"),
)


@dataclass(frozen=True)
class _Slowdown:
    early: Points
    late: Points
    slow: Points
    """From where it began."""
    first_step: int

    @property
    def before_ms(self) -> float:
        return median(map(_step_ms, self.early))

    @property
    def after_ms(self) -> float:
        return median(map(_step_ms, self.late))

    @property
    def is_gradual(self) -> bool:
        at_first_ms = median(map(_step_ms, self.slow[: len(self.early)]))
        return at_first_ms < (self.before_ms + self.after_ms) / 2

    @property
    def starved_ms(self) -> float | None:
        """How much longer a step now waits for a core, where that explains much of it."""
        more_ms = mean(point.starved_ms for point in self.late) - mean(
            point.starved_ms for point in self.early
        )
        return more_ms if more_ms > (self.after_ms - self.before_ms) / 3 else None

    def growth_ms(self, phase: str) -> float:
        before, after = (
            [point.phases_ms.get(phase, 0.0) for point in end] for end in (self.early, self.late)
        )
        return median(after) - median(before)


def slowdown(run: Summary, context: RuleContext) -> Claim | Inconclusive | None:
    own = run.rank_zero
    points = [point for point in run.timeline if point.steps and point.phases_ms]
    points = _since_last_unfreezing(points)
    found = _find(points)
    if found is None:
        return None
    phase = max(PHASES, key=found.growth_ms)
    lasted_s = found.slow[-1].time_s - found.slow[0].time_s
    if len(found.slow) < LASTING_SHARE * len(points) and lasted_s < LASTING_S:
        return None
    seconds = _lost_by_label(run, found, context)
    lost_s = sum(seconds.values())
    if found.starved_ms is not None:
        text = (
            f"the machine got busier at step {found.first_step}, and each step now waits "
            f"{millis(found.starved_ms)} longer for a free core. See in top what else runs here"
        )
        return Inconclusive(text, seconds)
    least_s = LEAST_LOST_RUNNING_S if run.status == "running" else LEAST_LOST_S
    if lost_s < least_s or (found.after_ms < SPELL_FACTOR * found.before_ms and lost_s < SPELL_S):
        # Any other phase has a row of its own, but the model's would pass for its work.
        in_compute = {label: span for label, span in seconds.items() if label in COMPUTE}
        return Inconclusive(
            f"steps got slower at step {found.first_step}, perhaps only for a spell", in_compute
        )
    spots = [spot for spot in own.growth_hotspots if line_of(spot.label) == phase]
    return Claim(
        _words(run, found, phase),
        seconds,
        phase=phase,
        step=found.first_step,
        where=blame.places(own, spots, least_samples=6),
        is_always_a_finding=accounting.is_large(run, lost_s, SLOWDOWN_SHARE),
    )


def _lost_by_label(run: Summary, found: _Slowdown, context: RuleContext) -> dict[str, float]:
    """Divides the slowdown among the labels.

    Each phase has its part by how much it grew, less what an earlier rule has found there.
    """
    own = run.rank_zero
    lost_s = sum((_step_ms(point) - found.before_ms) * point.steps for point in found.slow) / 1000
    growth_ms = {phase: max(0.0, found.growth_ms(phase)) for phase in PHASES}
    seconds: dict[str, float] = {}
    for phase, ms in growth_ms.items():
        labels = accounting.seconds_in_line(own, phase)
        phase_s = lost_s * ms / sum(growth_ms.values()) if ms else 0.0
        for label in labels:  # The timeline is without its stalls already.
            phase_s -= max(0.0, context.claimed.get(label, 0.0) - own.stalled_s.get(label, 0.0))
        seconds |= spread(phase_s, context.left_of(*labels))
    return seconds


def _since_last_unfreezing(points: list[TimelinePoint]) -> list[TimelinePoint]:
    """Returns the points since the number of trained weights last changed.

    Steps that train more weights are meant to take longer, so only like is compared with like.
    """
    # A count is unknown wherever the pace has just changed. Between two equal counts, that is no unfreezing.
    known = [place for place, point in enumerate(points) if point.trainable is not None]
    if not known:
        return points
    last = known[-1]
    *_, first = takewhile(lambda place: points[place].trainable == points[last].trainable, reversed(known))
    return points[first : last + 1]


def _step_ms(point: TimelinePoint) -> float:
    return sum(point.phases_ms.values())


def _find(points: Points) -> _Slowdown | None:
    """Compares the run's two ends, and then looks for where the slow part began."""
    if len(points) < MIN_POINTS:
        return None
    times = list(map(_step_ms, points))
    edge = max(5, len(points) // 7)
    before_ms = median(times[:edge])
    after_ms = median(times[-edge:])
    do_ends_overlap = quantiles(times[-edge:])[0] <= quantiles(times[:edge])[2]
    if do_ends_overlap or after_ms < max(SLOWER_FACTOR * before_ms, before_ms + SLOWER_MS):
        return None
    # Attention's cost grows with the square of a batch's length.
    if _growth_of_batches(points[:edge], points[-edge:]) ** 2 >= 0.8 * after_ms / before_ms:
        return None

    reach = edge // 3 + 1
    smooth = [median(times[max(0, place - reach) : place + reach + 1]) for place in range(len(times))]
    still_quick_ms = before_ms + 0.15 * (after_ms - before_ms)
    start = 1 + max((place for place, ms in enumerate(smooth) if ms < still_quick_ms), default=0)
    # It may also have been this slow before, as where each epoch goes from short batches to long ones.
    slowest_before_ms = median(sorted(smooth[:start])[-edge // 2 :])
    if start == len(points) or slowest_before_ms > (before_ms + after_ms) / 2:
        return None
    return _Slowdown(points[:edge], points[-edge:], points[start:], points[start - 1].step + 1)


def _growth_of_batches(early: Points, late: Points) -> float:
    """Returns the growth of the field that grew most. 0 where their sizes are not known."""
    pairs = zip(_mean_sizes(early), _mean_sizes(late), strict=False)
    return max((abs(after / before) for before, after in pairs if before), default=0.0)


def _mean_sizes(points: Points) -> list[float]:
    """Returns the mean sizes of the batches' fields.

    A model that skips padding works by the real tokens, so those count as a size too.
    """
    rows = [
        (point.tokens or 0.0, point.batch_elements, *point.other_elements)
        for point in points
        if point.batch_elements
    ]
    return [mean(sizes) for sizes in zip(*rows, strict=False)]


def _changed_readings(found: _Slowdown) -> dict[str, str]:
    """Returns by name a sentence on each reading that changed along with the step."""
    changes = {}
    for name, least_change, sentence in _READINGS:
        early = [value for point in found.early if (value := getattr(point, name))]
        late = [value for point in found.late if (value := getattr(point, name))]
        if early and late and (mean(late) / mean(early) - 1) / least_change >= 1:
            show = memory if name.endswith("_mib") else round
            changes[name] = sentence.format(show(mean(early)), show(mean(late)))
    return changes


def _words(run: Summary, found: _Slowdown, phase: str) -> Message:
    how = "little by little from" if found.is_gradual else "at"
    evidence = (
        f"The step went from {millis(found.before_ms)} to {millis(found.after_ms)}, "
        f"{how} step {found.first_step}: {phase} grew by {millis(found.growth_ms(phase))}."
    )
    changes = _changed_readings(found)
    if changes:
        evidence += f" With it, {', and '.join(changes.values())}."

    if "gpu_processes" in changes:
        advice = "See with nvidia-smi who joined the card, and give this run one of its own."
    elif "sm_clock_mhz" in changes:
        advice = "Check the card's cooling and power limit."
    elif owner := run.rank_zero.memory.graph_owner:
        evidence += f" The autograd graph behind {owner} grows with each step."
        advice = f"Call .detach() on {owner} after each step."
    elif found.is_gradual and phase == "backward":
        advice = "Call .detach() on any state that you carry from step to step, so that its graph ends."
    elif found.is_gradual:
        part = "the callbacks, loggers and hooks" if phase == OTHER else phase
        advice = f"Look in {part} for what grows with each step: a list, a module's hooks or a schedule."
    else:
        advice = f"Look at what changed in {phase} at that step: a schedule, the data or the machine's load."
    return Message(evidence, advice)
