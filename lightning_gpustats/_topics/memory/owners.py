"""Who holds growing memory, from a few looks at Python's objects. It keeps none of them alive."""

import functools
import itertools
import weakref
from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from lightning_gpustats._core.context import Context
from lightning_gpustats._private_api import tensors
from lightning_gpustats._records.labels import line_of
from lightning_gpustats._records.memory import Owner
from lightning_gpustats._topics.memory import graphs, heap, object_size, roots
from lightning_gpustats._topics.memory.heap import ReachedObject
from lightning_gpustats._topics.memory.validations import Reading
from lightning_gpustats._util import safe_inspect
from lightning_gpustats._util.frames import FRAMEWORKS
from lightning_gpustats._util.signals import ignoring
from lightning_gpustats._util.units import MIB

# The most objects that one look visits from each group of near roots, and from the far ones.
_MOST_NEAR = 15_000
_MOST_FAR = 200_000
# The most objects that it weighs for one item. A matplotlib figure has some 10,000.
_PARTS_WHEN_NEAR = 1000
_PARTS_WHEN_FAR = 15_000

_MOST_GRAPHS = 16
_MOST_MARKS = 100
_MOST_REPORTED = 3
_CACHED_FUNCTION = type(functools.cache(len))


class _Sighting(NamedTuple):
    size: int
    level: Reading
    """How much memory was in use then."""


class _Grown(NamedTuple):
    spot: ReachedObject
    size: int
    since: _Sighting


class Owners:
    """Finds who holds growing memory.

    For the training thread. Any thread may read `found` and `graph_owner`.
    """

    def __init__(self, context: Context) -> None:
        self.found: tuple[Owner, ...] = ()
        self.graph_owner: str | None = None
        self.looks = 0
        self._context = context
        self._smallest: dict[int, _Sighting] = {}
        """The smallest size above 0 seen for each container or array, by `ReachedObject.key`."""
        self._growing: dict[int, Owner] = {}
        self._is_finding_phase = False
        self._graphs = graphs.GrowingGraphs()

    def look(
        self, level: Reading, rise: Reading, *, is_far: bool, error: BaseException | None = None
    ) -> None:
        """Looks through the objects once.

        `rise` is how far memory has climbed in all. Blocks, within the limits above.
        """
        self.looks += 1
        with tensors.hidden():
            walk = heap.Walk()
            groups = roots.near(self._context.job.loop, error)
            spots = [spot for group in groups for spot in walk.through(group, _MOST_NEAR)]
            self.graph_owner = self._graphs.look(_last_nodes(spots)) or self.graph_owner
            if is_far:
                spots += walk.through(roots.far(), _MOST_FAR, enters_libraries=True)
            sizer = object_size.ObjectSizer(_PARTS_WHEN_FAR if is_far else _PARTS_WHEN_NEAR)
            for grown in self._that_have_grown(spots, level):
                if sizer.parts_left > 0:
                    self._weigh(grown, level, rise, sizer)
        self._publish()

    def _that_have_grown(self, spots: list[ReachedObject], level: Reading) -> list[_Grown]:
        grown = []
        for spot in spots:
            size = object_size.size_of(spot.value)
            smallest = self._smallest.get(spot.key)
            owner = self._growing.get(spot.key)
            if owner and owner.kind != "tensor" and 2 * size < owner.items:
                self._growing[spot.key] = replace(owner, was_emptied=True)
            if smallest and size > smallest.size:
                grown.append(_Grown(spot, size, smallest))
            elif size and (smallest is None or size < smallest.size):
                self._smallest[spot.key] = _Sighting(size, level)
        return grown

    def _weigh(self, grown: _Grown, level: Reading, rise: Reading, sizer: object_size.ObjectSizer) -> None:
        """Estimates its whole growth, as if its share of the recent rise had held throughout."""
        spot, size, since = grown
        sizer.forget()
        weight = sizer.weigh(spot.value)
        held_mib = {"gpu": weight.gpu_bytes / MIB, "host": weight.host_bytes / MIB}
        gained_mib = {}
        for place, mib in held_mib.items():
            gain_mib = mib * (size - since.size) / size
            lately_mib = level.get(place, 0.0) - since.level.get(place, 0.0)
            in_all_mib = gain_mib * rise.get(place, 0.0) / lately_mib if lately_mib > gain_mib else mib
            gained_mib[place] = round(min(mib, max(gain_mib, in_all_mib)), 1)
        known = self._growing.get(spot.key, Owner())
        if sum(gained_mib.values()) < _mib_of(known) and size >= known.items:
            # This weighing was cut short, or met light items. The count is exact all the same.
            self._growing[spot.key] = replace(known, items=size if known.items else 0)
            return
        if not (weight.holds_graph or sum(gained_mib.values()) >= 1):
            return
        owner = replace(
            describe(spot),
            gpu_mib=gained_mib["gpu"],
            host_mib=gained_mib["host"],
            holds_graph=weight.holds_graph,
            holds_views=weight.holds_views,
            gpu_share=round(gained_mib["gpu"] / max(1.0, rise.get("gpu", 0.0)), 2),
            host_share=round(gained_mib["host"] / max(1.0, rise.get("host", 0.0)), 2),
            phase=known.phase,
            was_emptied=known.was_emptied,
        )
        self._growing[spot.key] = owner
        if owner.phase is None:
            self._find_phase(heap.named_spot(spot), spot.key)

    def _publish(self) -> None:
        """Publishes the holders.

        One name may stand for several containers, as a metric's states or a dict's lists.
        """
        by_name: dict[tuple[str, str], Owner] = {}
        for owner in self._growing.values():
            if other := by_name.get((owner.name, owner.scope)):
                owner = replace(
                    max(owner, other, key=_mib_of),
                    gpu_mib=other.gpu_mib + owner.gpu_mib,
                    host_mib=other.host_mib + owner.host_mib,
                    gpu_share=other.gpu_share + owner.gpu_share,
                    host_share=other.host_share + owner.host_share,
                    phase=other.phase or owner.phase,
                )
            by_name[owner.name, owner.scope] = owner
        self.found = tuple(sorted(by_name.values(), key=_mib_of, reverse=True)[:_MOST_REPORTED])

    def _find_phase(self, attribute: ReachedObject, key: int) -> None:
        """Looks at one attribute at each of the tape's next marks, until it grows."""
        tape = self._context.tape
        marks_left = _MOST_MARKS
        name = attribute.name
        length = _length(attribute.value)

        def on_mark(ended: str) -> None:
            nonlocal marks_left
            marks_left -= 1
            tape.stop_listening(on_mark)
            self._is_finding_phase = False
            with self._context.notices.guard("finding who holds memory"):
                if _length(safe_inspect.stored(weak_holder(), name)) > length:
                    self._growing[key] = replace(self._growing[key], phase=line_of(ended))
                    self._publish()
                elif marks_left:
                    tape.listen(on_mark)
                    self._is_finding_phase = True

        if attribute.parent and self._context.options.times_phases and not self._is_finding_phase:
            with ignoring(TypeError):  # Not every object can be held weakly.
                weak_holder = weakref.ref(attribute.parent.value)
                tape.listen(on_mark)
                self._is_finding_phase = True


def largest_at_error(error: BaseException, *, is_on_gpu: bool) -> Owner | None:
    """Returns what holds the most, among the variables of the calls that an error has ended."""
    with tensors.hidden():
        variables = roots.of_error(error)
        spots = heap.Walk().through(variables, _MOST_NEAR)
        sizer = object_size.ObjectSizer(_PARTS_WHEN_NEAR)
        weighed = [(sizer.weigh(spot.value), spot) for spot in spots if _may_gather(spot)]
        if not weighed:
            return None
        weight, spot = max(weighed, key=lambda each: each[0].gpu_bytes if is_on_gpu else each[0].host_bytes)
        return replace(
            describe(_as_a_caller_keeps_it(spot, variables)),
            gpu_mib=round(weight.gpu_bytes / MIB, 1),
            host_mib=round(weight.host_bytes / MIB, 1),
            holds_graph=weight.holds_graph,
        )


def _as_a_caller_keeps_it(spot: ReachedObject, variables: list[ReachedObject]) -> ReachedObject:
    """Returns the better name for it.

    A helper's argument, such as "tensors", says less than the attribute that it was taken from.
    """
    if spot.parent:
        return spot
    others = [variable for variable in variables if variable.value is not spot.value]
    attributes = (each for each in heap.Walk().through(others, _MOST_NEAR) if each.parent and each.name)
    kept = next((each for each in attributes if each.value is spot.value), spot)
    # Lightning keeps the batch under way for its own logging, which gathers nothing.
    return spot if _package_of(kept) in FRAMEWORKS else kept


def _may_gather(spot: ReachedObject) -> bool:
    return heap.container_type(spot.value) is not tuple and object_size.size_of(spot.value) > 0


def describe(spot: ReachedObject) -> Owner:
    """Returns all but its weight."""
    named = heap.named_spot(spot)
    name, scope = heap.name_of(spot)
    base = heap.container_type(spot.value)
    if base is None:
        return Owner(name, "tensor", scope=scope, package=_package_of(named))
    owner = Owner(
        name=name,
        kind=(heap.container_type(named.value) or base).__name__,
        items=object_size.size_of(spot.value),
        scope=scope,
        contents=_contents(spot.value),
        package=_package_of(named),
        most_items=safe_inspect.stored(spot.value, "maxlen") if base is deque else None,
    )
    parent = spot.parent.value if spot.parent else None
    if type(parent) is itertools.cycle:
        return replace(owner, kind="cycle")
    if type(parent) is _CACHED_FUNCTION:
        return replace(owner, kind="cache", most_items=parent.cache_info().maxsize)
    if named.parent and _is_metric(named.parent.value):
        return replace(owner, kind="metric", name=heap.name_of(named.parent)[0])
    return owner


def _package_of(named: ReachedObject) -> str:
    """Returns the package of the object that has it as an attribute."""
    return safe_inspect.module_of(type(named.parent.value)).partition(".")[0] if named.parent else ""


def _contents(container: object) -> str:
    """Returns the name of its latest item's type."""
    return next((safe_inspect.name_of(type(item)) for item in heap.latest_items(container, 1)), "")


def _length(value: object) -> int:
    """Returns its length, with that of the few containers inside it, such as a list for each output."""
    base = heap.container_type(value)
    inner = heap.latest_items(value, 8) if base is dict else ()
    return sum(object_size.size_of(each) for each in (value, *inner) if heap.container_type(each))


def _mib_of(owner: Owner) -> float:
    return owner.gpu_mib + owner.host_mib


def _is_metric(value: object) -> bool:
    bases = safe_inspect.bases_of(type(value))
    return any(
        safe_inspect.name_of(base) == "Metric" and safe_inspect.module_of(base).startswith("torchmetrics")
        for base in bases
    )


def _last_nodes(spots: list[ReachedObject]) -> dict[str, Any]:
    """Returns by name the autograd nodes behind the first few tensors that have one."""
    nodes: dict[str, Any] = {}
    for spot in spots:
        if len(nodes) < _MOST_GRAPHS and type(spot.value) is Tensor and (node := graphs.node_of(spot.value)):
            name, scope = heap.name_of(spot)
            nodes.setdefault(f"{name} ({scope})" if scope else name, node)
    return nodes
