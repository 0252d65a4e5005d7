"""From the parts' own times to a few rows: the depth that explains most, with repeated blocks folded."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from statistics import median, median_low
from typing import NamedTuple

from lightning_gpustats._records.modules import OUTSIDE_MODULES, OWN_CODE, ModuleTime
from lightning_gpustats._topics.modules import work
from lightning_gpustats._topics.modules.parts import Part
from lightning_gpustats._topics.modules.stopwatch import Tally, TimeOwner
from lightning_gpustats._util import frames

WORTH_OPENING = 0.25
"""A row with this share of the model's time is split into its parts, where those take half of it."""
_NEARLY_ALL = 0.85
_MOSTLY = 2 / 3
_ODD_ONE_OUT = 3.0
"""Blocks are not folded where one takes this many times the others' median."""
_MOST_ROWS = 40
MOST_MISSING_SHARE = 0.5
"""Of the mean step's forward and backward, where some module never ran in a timed batch."""
MOST_MISSING_SHARE_IF_ALL_RAN = 0.8
"""A busy host slows the other steps too, and then the rows still hold."""
_NEGLIGIBLE_MS = 1.0
_ANOTHER_SIZE = 1.7
"""A batch with this many times the usual arithmetic, or so many times less, is of another size.

It lies between 1.5 and 2, the common steps from one bucket of lengths to the next.
"""


class _Counts(NamedTuple):
    """The counts of a `Tally`, for the mean batch."""

    calls: defaultdict[Part, float]
    operations: defaultdict[Part, float]
    work: defaultdict[Part, float]
    rows_read: defaultdict[Part, float]


def by_kind(tallies: Sequence[Tally]) -> list[list[Tally]]:
    kinds = defaultdict[frozenset[Part], list[Tally]](list)
    for tally in tallies:
        kinds[frozenset(tally.calls)].append(tally)
    return list(chain.from_iterable(map(_by_size, kinds.values())))


def _by_size(tallies: Sequence[Tally]) -> list[list[Tally]]:
    flops = [1 + sum(tally.work.values()) for tally in tallies]
    sizes = defaultdict[int, list[Tally]](list)
    for tally, amount in zip(tallies, flops, strict=True):
        sizes[round(math.log(amount / median_low(flops), _ANOTHER_SIZE**2))].append(tally)
    return list(sizes.values())


class Figures:
    """The mean of several batches' tallies, for a step of this many batches.

    A median hides a pause, but it would also hide a long batch, or modules that take turns as a GAN's do.
    So the batches that call the same parts with about as much arithmetic are one kind, which counts by its
    median and by how often it came.
    """

    def __init__(self, tallies: Sequence[Tally], batches: float) -> None:
        self.batches = batches
        self.ms = defaultdict[tuple[TimeOwner, str], float](float)
        self.counts = _Counts(*(defaultdict(float) for _ in _Counts._fields))
        self._tallies = tallies
        self._loss_ms = defaultdict[Part, float](float)
        for kind in by_kind(tallies):
            share = len(kind) / len(tallies)
            for key in {key for tally in kind for key in tally.seconds}:
                self.ms[key] += share * 1000 * batches * median(tally.seconds.get(key, 0.0) for tally in kind)
            for head in {head for tally in kind for head in tally.loss_seconds}:
                seconds = median(tally.loss_seconds.get(head, 0.0) for tally in kind)
                self._loss_ms[head] += share * 1000 * batches * seconds
            for name, means in self.counts._asdict().items():
                for part, amount in getattr(kind[-1], name).items():
                    means[part] += share * amount

    def own_ms(self, part: Part, phase: str) -> float:
        return self.ms.get((TimeOwner(part), phase), 0.0)

    def ignored_share(self, head: Part) -> float:
        """Returns the least share of a head's rows that its loss ignored in a timed batch.

        Where batches differ, so few of them do not tell the mean. One step alone tells nothing, and gives 0.
        """
        with_head = [tally for tally in self._tallies if tally.calls[head]]
        if len({tally.step for tally in with_head}) < 2:
            return 0.0
        return min(tally.ignored_shares.get(head, 0.0) for tally in with_head)

    def scoring_ms(self, head: Part) -> float:
        """Returns the time that goes by a head's rows, with its loss's backward.

        The loss's forward is not timed by itself, and to read the weights takes as long for any batch.
        """
        of_weights = self.counts.calls[head] * work.FLOPS_OF_ELEMENT * math.prod(head.kernel)
        share_of_rows = max(0.0, 1 - of_weights / max(1.0, self.counts.work[head]))
        head_ms = self.own_ms(head, "forward") + self.own_ms(head, "backward")
        return share_of_rows * head_ms + self._loss_ms[head]

    def heads_among(self, parts: list[Part]) -> list[Part]:
        return [part for part in parts if any(part in tally.ignored_shares for tally in self._tallies)]


@dataclass
class ModuleRow:
    """Parts of one kind, with all that is inside them."""

    name: str
    parts: list[Part]
    figures: Figures

    @cached_property
    def inside(self) -> list[Part]:
        return [inner for part in self.parts for inner in _with_descendants(part)]

    @cached_property
    def ms(self) -> float:
        return self.ms_of(self.inside, "forward") + self.ms_of(self.inside, "backward")

    def ms_of(self, parts: list[Part], phase: str) -> float:
        return sum(self.figures.own_ms(part, phase) for part in parts)

    def children(self) -> list["ModuleRow"]:
        """Returns those that ran."""
        by_key: dict[str, list[Part]] = {}
        for part in self.parts:
            for child in part.children:
                by_key.setdefault(child.name.rpartition(".")[2], []).append(child)
        prefix = f"{self.name}." if self.name else ""
        rows = [ModuleRow(prefix + key, parts, self.figures) for key, parts in by_key.items()]
        rows = [row for row in rows if any(self.figures.counts.calls[part] for part in row.inside)]
        if _are_repeats(rows):
            return [ModuleRow(f"{prefix}*", [part for row in rows for part in row.parts], self.figures)]
        return rows

    def record(self, *, only_own_code: bool = False) -> ModuleTime:
        counted = self.parts if only_own_code else self.inside
        tally = self.figures.counts
        batches = self.figures.batches
        first = self.parts[0]
        all_calls = sum(tally.calls[part] for part in counted)
        # One activation or dropout is often used in several places, which is no loop.
        weighted = [part for part in counted if part.weight_sizes or part.children]
        written = [part for part in counted if not (part.is_torchs or part.is_compiled)]
        known = [part for part in counted if part.kernel]
        table = max(counted, key=lambda part: self.figures.own_ms(part, "backward"))
        record = ModuleTime(
            name=(self.name or first.type) + OWN_CODE if only_own_code else self.name or first.type,
            type=first.type,
            count=len(self.parts),
            forward_ms=round(self.ms_of(counted, "forward"), 4),
            backward_ms=round(self.ms_of(counted, "backward"), 4),
            parameters=sum(
                {key: size for part in counted for key, size in part.weight_sizes.items()}.values()
            ),
            calls=math.ceil(max((tally.calls[part] for part in weighted), default=0) or min(1, all_calls)),
            inner_calls=batches * all_calls,
            operations=batches * sum(tally.operations[part] for part in counted),
            work=batches * sum(tally.work.get(part, 0.0) for part in counted),
            written_ms=round(self.ms_of(written, "forward") + self.ms_of(written, "backward"), 4),
            known_ms=round(self.ms_of(known, "forward") + self.ms_of(known, "backward"), 4),
            table_rows=table.table_rows,
            rows_read=round(tally.rows_read[table]),
        )
        if head := max(self.figures.heads_among(counted), key=self.figures.scoring_ms, default=None):
            record = replace(
                record,
                head_name=head.name or head.type,
                head_ms=round(self.figures.scoring_ms(head), 4),
                ignored_share=round(self.figures.ignored_share(head), 4),
            )
        code = first.forward
        if code is None or first.is_torchs or first.is_compiled:
            return record
        last_line = max(line or 0 for _, _, line in code.co_lines())
        return replace(
            record, file=frames.shown(code.co_filename), first_line=code.co_firstlineno, last_line=last_line
        )


def _with_descendants(part: Part) -> Iterator[Part]:
    yield part
    for child in part.children:
        yield from _with_descendants(child)


def _are_repeats(rows: list[ModuleRow]) -> bool:
    are_numbered = all(row.name.rpartition(".")[2].isdecimal() for row in rows)
    if len(rows) < 2 or not are_numbered or len({part.type for row in rows for part in row.parts}) > 1:
        return False
    *others_ms, longest_ms = sorted(row.ms for row in rows)
    return longest_ms <= max(_ODD_ONE_OUT * median(others_ms), sum(others_ms) / 4)


def choose(top: Part, figures: Figures) -> tuple[ModuleTime, ...]:
    """Returns the rows to show, the costliest first."""
    # A model without a name is the loop's whole module, whose own code is what lies outside the others.
    unnamed = [top, *(part for part in top.children if not part.name and part.children)]
    waiting = [ModuleRow(part.name, [part], figures) for part in top.children if part not in unnamed]
    waiting += [row for part in unnamed[1:] for row in ModuleRow("", [part], figures).children()]
    records = [_outside(unnamed, figures)]
    total_ms = sum(figures.ms.values())
    while waiting:
        row = waiting.pop()
        children = row.children()
        if _is_worth_opening(row, children, total_ms):
            waiting += children
            records.append(row.record(only_own_code=True))
        else:
            records.append(row.record())
    kept = [each for each in records if each.calls or each.name == OUTSIDE_MODULES]
    kept = [each for each in kept if not (each.name.endswith(OWN_CODE) and each.total_ms < total_ms / 100)]
    return tuple(sorted(kept, key=lambda each: -each.total_ms)[:_MOST_ROWS])


def _is_worth_opening(row: ModuleRow, children: list[ModuleRow], total_ms: float) -> bool:
    is_only_a_list = not any(row.figures.counts.calls[part] for part in row.parts)
    is_list_of_repeats = len(children) == 1 and children[0].name.endswith("*")
    if children and (is_only_a_list or (is_list_of_repeats and row.parts[0].is_torchs)):
        return True
    if children and row.ms >= _NEARLY_ALL * total_ms:
        return True
    if row.ms < WORTH_OPENING * total_ms or sum(child.ms for child in children) < row.ms / 2 or not children:
        return False
    # A block's attention and MLP tell more than their many layers, unless one of those takes most.
    is_inside_a_block = "*." in row.name
    return not is_inside_a_block or max(child.ms for child in children) >= _MOSTLY * row.ms


def _outside(parts: list[Part], figures: Figures) -> ModuleTime:
    own = {key: ms for key, ms in figures.ms.items() if key[0].part in parts}
    operations_ms = {owner.operation: ms for (owner, _), ms in own.items() if owner.operation and ms > 0}
    operation = max(sorted(operations_ms), key=operations_ms.__getitem__, default="")
    return ModuleTime(
        OUTSIDE_MODULES,
        forward_ms=round(sum(ms for (_, phase), ms in own.items() if phase == "forward"), 4),
        backward_ms=round(sum(ms for (_, phase), ms in own.items() if phase == "backward"), 4),
        parameters=sum(sum(part.weight_sizes.values()) for part in parts),
        operations=figures.batches * sum(figures.counts.operations[part] for part in parts),
        operation=operation,
        operation_ms=round(operations_ms.get(operation, 0.0), 4),
    )


def covers(parts: tuple[ModuleTime, ...], usual_ms: float, *, have_all_run: bool) -> bool:
    """Tells whether they hold most of the mean step's forward and backward.

    Otherwise other steps do other work.
    """
    missing_ms = usual_ms - sum(part.total_ms for part in parts)
    share = MOST_MISSING_SHARE_IF_ALL_RAN if have_all_run else MOST_MISSING_SHARE
    return missing_ms <= max(share * usual_ms, _NEGLIGIBLE_MS)


def have_all_run(top: Part, figures: Figures) -> bool:
    return all(
        figures.counts.calls[part] for part in _with_descendants(top) if part.weight_sizes and part.name
    )


def within(parts: tuple[ModuleTime, ...], phases_ms: dict[str, float]) -> tuple[ModuleTime, ...]:
    """Shrinks them to the mean step's phases, where the timed steps were slower than that."""
    forward = _share_that_fits(sum(part.forward_ms for part in parts), phases_ms["forward"])
    backward = _share_that_fits(sum(part.backward_ms for part in parts), phases_ms["backward"])
    if forward == backward == 1:
        return parts
    shrunk = [_shrunk(part, forward, backward) for part in parts]
    return tuple(sorted(shrunk, key=lambda part: -part.total_ms))


def _share_that_fits(timed_ms: float, usual_ms: float) -> float:
    return round(usual_ms / timed_ms, 4) if timed_ms > usual_ms > 0 else 1


def _shrunk(part: ModuleTime, forward: float, backward: float) -> ModuleTime:
    forward_ms = forward * part.forward_ms
    backward_ms = backward * part.backward_ms
    overall = (forward_ms + backward_ms) / part.total_ms if part.total_ms else 1
    return replace(
        part,
        forward_ms=round(forward_ms, 3),
        backward_ms=round(backward_ms, 3),
        written_ms=round(overall * part.written_ms, 3),
        known_ms=round(overall * part.known_ms, 3),
        head_ms=round(overall * part.head_ms, 3),
        operation_ms=round(backward * part.operation_ms, 3),
    )
