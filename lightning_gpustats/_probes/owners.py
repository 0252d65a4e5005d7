"""Who holds growing memory, from looks at the user's objects now and then. It keeps none of them alive."""

import weakref
from dataclasses import replace
from inspect import getattr_static

import torch

from lightning_gpustats._base.signals import ignoring
from lightning_gpustats._probes import holdings
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records.keys import MIB
from lightning_gpustats._records.memory import Owner
from lightning_gpustats._records.phases import line_of

_MAX_WEIGHED, _MAX_GRAPHS, _MAX_NODES, _MAX_MARKS, _MAX_REPORTED = 32, 8, 1000, 100, 3


def _weighed(known: Owner, at: tuple[str, str], holder: object, value: object, new_share: float) -> Owner:
    gpu, host, holds_graph = holdings.weigh(value)
    is_metric = holdings.is_metric(holder)
    return replace(
        known,
        name=at[0] if is_metric else ".".join(at),
        kind="metric" if is_metric else holdings.container_type(value).__name__,
        items=holdings.length(value),
        gpu_mib=round(new_share * gpu / MIB, 1),
        host_mib=round(new_share * host / MIB, 1),
        holds_graph=holds_graph,
    )


def _is_notable(owner: Owner) -> bool:
    return owner.holds_graph or owner.gpu_mib + owner.host_mib >= 1


class Owners:
    """For the training thread. Any thread may read `found` and `graph_owner`."""

    def __init__(self, context: Context) -> None:
        self.found: tuple[Owner, ...] = ()
        self.graph_owner: str | None = None
        self._context = context
        self._lengths: dict[tuple[str, str], tuple[int, int]] = {}
        """By holder and attribute: the least that was seen, and the last."""
        self._growing: dict[tuple[str, str], Owner] = {}
        self._graphs: dict[str, tuple[int, int]] = {}
        """By name: the number of its last node, and for how many looks the graph has grown."""

    def look(self, *, at_graphs: bool = False) -> None:
        lengths, growing, weighed = {}, {}, 0
        nodes: dict[str, torch.autograd.graph.Node] = {}
        for name, holder, key, value in holdings.attributes(self._context.job.loop.objects()):
            for item in [value, *holdings.latest(value)[:2]] if at_graphs else ():
                if len(nodes) < _MAX_GRAPHS and (node := holdings.graph_of(item)):
                    nodes.setdefault(f"{name}.{key}", node)
            at, now = (name, key), holdings.length(value)
            least, last = self._lengths.get(at, (now, now))
            lengths[at] = min(least, now), now
            owner = self._growing.get(at)
            if owner and 2 * now < last:
                owner = replace(owner, was_emptied=True)
            elif now > last and holdings.container_type(value) and weighed < _MAX_WEIGHED:
                weighed += 1
                owner = _weighed(owner or Owner(), at, holder, value, (now - least) / now)
                if owner.phase is None and _is_notable(owner):
                    self._find_phase(at, holder, now)
            if owner:
                growing[at] = owner
        self._lengths, self._growing = lengths, growing
        self._publish()
        if at_graphs:
            self._follow_graphs(nodes)

    def _publish(self) -> None:
        merged: dict[str, Owner] = {}
        for owner in self._growing.values():  # A metric has several states.
            other = merged.get(owner.name, replace(owner, gpu_mib=0.0, host_mib=0.0))
            gpu, host = other.gpu_mib + owner.gpu_mib, other.host_mib + owner.host_mib
            merged[owner.name] = replace(other, gpu_mib=gpu, host_mib=host, phase=other.phase or owner.phase)
        notable = [o for o in merged.values() if _is_notable(o)]
        self.found = tuple(sorted(notable, key=lambda o: -o.gpu_mib - o.host_mib)[:_MAX_REPORTED])

    def _find_phase(self, at: tuple[str, str], holder: object, length: int) -> None:
        """Look at one container at each of the timer's next marks, until it grows."""
        timer, marks_left = self._context.timer, _MAX_MARKS

        def on_mark(ended: str) -> None:
            nonlocal marks_left
            timer.on_mark = None
            with self._context.notices.guard("finding who holds memory"):
                if holdings.length(getattr_static(weakly_held(), at[1], None)) > length:
                    self._growing[at] = replace(self._growing[at], phase=line_of(ended))
                    self._publish()
                elif marks_left := marks_left - 1:
                    timer.on_mark = on_mark

        if self._context.options.times_phases and timer.on_mark is None:
            with ignoring(TypeError):  # Not every object can be held weakly.
                weakly_held = weakref.ref(holder)
                timer.on_mark = on_mark

    def _follow_graphs(self, nodes: dict[str, torch.autograd.graph.Node]) -> None:
        graphs = {}
        for name, node in nodes.items():
            number = node._sequence_nr()
            before, looks = self._graphs.get(name, (number, 0))
            has_grown = number > before and holdings.leads_back(node, before, _MAX_NODES)
            graphs[name] = number, looks if has_grown is None else (looks + 1) * has_grown
        self._graphs = graphs
        self.graph_owner = next((name for name, (_, looks) in graphs.items() if looks >= 2), None)
