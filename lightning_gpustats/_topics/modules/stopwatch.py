"""Times one batch's forward and backward by module, on the device's clock.

It adds no hook to a module, since hooks turn torch's fused paths off, travel with copies, and make compiled
code compile again. For that one batch it stands in front of the method that every call of a module goes
through. In backward, each autograd node belongs to the module in whose call it was made.
"""

import math
import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from lightning_gpustats._core import autograd_graph
from lightning_gpustats._core.clocks import Stamp
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._private_api import dynamo, module_calls, tensors, tracing
from lightning_gpustats._records.labels import OUTSIDE_STEPS
from lightning_gpustats._topics.modules import ignored_targets, work
from lightning_gpustats._topics.modules.parts import Part, Parts
from lightning_gpustats._topics.modules.stream_clock import ModuleClock
from lightning_gpustats._util.notices import Guard
from lightning_gpustats._util.patch import Action

_MOST_MARKS = 4000
_MOST_NODES = 50_000
_DEEPEST_CALL = 16
"""Each call that is heard adds frames to the stack, so deeper ones count as their caller's own work."""
_FEW_NODES = 8
_LEAST_SHARE_OF_A_HEAD = 0.05
"""Of the known work. A smaller one, such as a classifier's, is not worth a copy from the GPU."""

WAS_COMPILING = "code was being compiled"
"""The only flaw after which another batch is tried."""


class TimeOwner(NamedTuple):
    """Who a span of time belongs to."""

    part: Part
    operation: str = ""
    """Its name, in the backward of what lies outside every module."""
    head: Part | None = None
    """In the backward of a loss: the layer whose scores it was given."""


class OwnedSpan(NamedTuple):
    owner: TimeOwner
    phase: str | None
    """Either "forward" or "backward". None for time that is neither."""


class Tally:
    """One batch's figures, each part's without those of the parts inside it."""

    def __init__(self, step: int) -> None:
        self.step = step
        """The batches of one step have the same number."""
        self.seconds = defaultdict[tuple[TimeOwner, str], float](float)
        self.calls = Counter[Part]()
        self.operations = Counter[Part]()
        self.work = defaultdict[Part, float](float)
        self.rows_read = Counter[Part]()
        self.rows_made = Counter[Part]()
        """Of the linear layers' results."""
        self.ignored_shares: dict[Part, float] = {}
        """By head, the share of its rows that its loss ignored."""
        self.loss_seconds = defaultdict[Part, float](float)
        """By head, the backward of that loss. It is in `seconds` too."""
        self.drops_padding = False
        self.fetch_calls_model = False


class _NodeOwners:
    """Which part was running as each autograd node was made."""

    def __init__(self, outside: Part) -> None:
        self._firsts = [-1]
        self._parts = [outside]

    def begin(self, part: Part) -> None:
        self._firsts.append(tensors.next_birth())
        self._parts.append(part)

    def part_of(self, node: Any) -> Part:
        return self._parts[bisect_right(self._firsts, tensors.birth_of(node)) - 1]


def _is_last_of_its_part(node: Any, births: _NodeOwners) -> bool:
    """Tells whether it hands a gradient to another part's node, or to none."""
    following = [each for each, _ in node.next_functions if each and not autograd_graph.is_leaf(each)]
    return not following or any(births.part_of(each) is not births.part_of(node) for each in following)


class Stopwatch:
    """Times the modules of one batch. For the training thread, and for autograd's while that one waits."""

    def __init__(self, parts: Parts, tape: Tape, clock: ModuleClock, guard: Guard, step: int) -> None:
        self.flaw: str | None = None
        """Why its times are not valid."""
        self.top = parts.top
        self.step = step
        self._parts = parts
        self._tape = tape
        self._clock = clock
        self._guard = guard
        self._thread = threading.get_ident()
        self._tally = Tally(step)
        self._owner = TimeOwner(parts.top)
        self._stamps: list[Stamp] = []
        self._owned_spans: list[OwnedSpan] = []
        """Span i runs from stamp i to stamp i + 1."""
        self._unlabelled = 0
        """How many of the last spans still wait for the tape to tell whether they were a forward."""
        self._births = _NodeOwners(parts.top)
        self._repeated = _NodeOwners(parts.top)
        """For the nodes that checkpointing makes again during backward. Each thread numbers its own."""
        self._is_in_one_piece = False
        """Whether the present span began with a module's call or a node, and has held nothing else."""
        self._first_birth = tensors.next_birth()
        self._has_met_an_earlier_graph = False
        """Whether a backward was that of a forward from before the start."""
        self._has_timed_a_backward = False
        self._is_in_second_batch = False
        self._depth = 0
        self._backwards = 0
        self._backwards_of_batch = 0
        self._begin_if_labelled: Action | None = None
        self._target_counts: list[ignored_targets.TargetCount] = []
        self._undo = ExitStack()
        self._calls = module_calls.Interception(self._call, self._is_ours)

    def start(self) -> None:
        # A copy from the GPU arrives in pinned memory, which is freed through CUDA.
        self._tape.device_clock.cuda_objects.keep(self._target_counts)
        self._stamps = [self._clock.stamp(is_after_work=False)]
        self._undo.callback(self._calls.stop)
        self._calls.start([part.module() for part in self._parts.compiled() if part.module])
        if site := tensors.backward_site():
            self._undo.callback(module_calls.on_any_thread(site, self._backward, self._is_ours).remove)
        self._undo.callback(dynamo.before_compiling(self._give_way))
        self._tape.listen(self._on_mark)
        self._undo.callback(self._tape.stop_listening, self._on_mark)

    def stop(self) -> None:
        self._undo.close()

    @property
    def calls(self) -> int:
        """How many calls of modules it has timed."""
        return self._tally.calls.total()

    def needs_another_batch(self) -> bool:
        """Tells whether to time the next batch too.

        A loop that fetches between forward and backward runs this forward's backward in its next batch.
        """
        is_needed = self._has_met_an_earlier_graph and not (
            self._has_timed_a_backward or self._is_in_second_batch
        )
        self._is_in_second_batch = is_needed
        return is_needed

    def _give_way(self) -> None:
        """Stops timing this batch, since code is about to compile."""
        self.flaw = self.flaw or WAS_COMPILING
        self._calls.stop()

    # The marks.

    def _switch(self, owner: TimeOwner, *, is_counted: bool = True, ends_piece: bool = False) -> None:
        """Ends the present owner's span. `ends_piece`: it ends as a module's call or a node does."""
        ended = self._owner
        self._owner = owner
        is_after_work = ends_piece and self._is_in_one_piece
        self._is_in_one_piece = False
        stamp = self._clock.stamp(is_after_work=is_after_work) if len(self._stamps) < _MOST_MARKS else None
        if stamp is None or self._stamps[0] is None:
            self.flaw = "modules are called too often in or before a timed batch, or inside a CUDA graph"
            return
        self._stamps.append(stamp)
        self._owned_spans.append(OwnedSpan(ended, "backward" if self._backwards and is_counted else None))
        self._unlabelled = 0 if self._backwards or not is_counted else self._unlabelled + 1

    def _on_mark(self, ended: str) -> None:
        """Labels the spans that a mark ends.

        A loop of the user's own knows only afterwards that a span was its forward.
        """
        is_between_steps = ended.startswith(OUTSIDE_STEPS) and not self._tape.is_in_step
        if self._backwards or is_between_steps:
            return
        with self._guard:
            self._switch(self._owner)
            if ended == "forward":
                for index in range(-self._unlabelled, 0):
                    self._owned_spans[index] = self._owned_spans[index]._replace(phase="forward")
            self._unlabelled = 0
        if self._begin_if_labelled and self._tape.label == "backward":
            self._begin_if_labelled()

    def _is_ours(self) -> bool:
        """Tells whether this thread runs the timed batch."""
        return threading.get_ident() == self._thread or bool(
            self._backwards and module_calls.is_in_backward()
        )

    # Forward, and what activation checkpointing repeats of it.

    def _call(self, module: Any, call: Callable[[], Any], arguments: object) -> Any:
        if not self._is_ours():
            return call()
        if self.flaw is not None or self._depth >= _DEEPEST_CALL or tracing.is_tracing_or_transforming():
            return self._calls.unseen(call)
        if not (self._tape.is_in_step or self._backwards):  # A validation would use up the marks.
            return self._calls.unseen(call)
        outer = self._owner
        part = None
        with self._guard:
            part = self._begin_call(module)
        result = None
        self._depth += 1
        try:
            result = self._calls.unseen(call) if part and part.is_compiled else call()
            return result
        finally:
            self._depth -= 1
            if part:
                with self._guard:
                    self._end_call(part, outer, arguments, result)

    def _begin_call(self, module: Any) -> Part | None:
        part = self._parts.find(module, is_outermost=self._owner.part is self._parts.top)
        if part is None or part is self._owner.part:
            return None
        self._switch(TimeOwner(part))
        self._is_in_one_piece = True
        self._note_births(part)
        return part

    def _note_births(self, part: Part) -> None:
        (self._repeated if self._backwards else self._births).begin(part)

    def _end_call(self, part: Part, outer: TimeOwner, arguments: object, result: object) -> None:
        self._switch(outer, ends_piece=True)
        self._note_births(outer.part)
        if self._backwards or not self._tape.is_in_step:
            return
        with tensors.hidden():
            inputs = work.shapes_in(arguments)
            outputs = work.shapes_in(result)
        self._tally.work[part] += work.of_call(part, inputs, outputs)
        if part.is_linear and outputs:
            self._tally.rows_made[part] += math.prod(outputs[0][:-1])
        self._tally.calls[part] += 1
        self._tally.fetch_calls_model |= bool(part.weight_sizes) and self._tape.label.startswith("data")
        if part.table_rows and inputs:
            self._tally.rows_read[part] += math.prod(inputs[0])

    # Backward.

    def _backward(self, original: Callable[..., Any], losses: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Times a backward.

        Reentrant checkpointing runs one inside another, on the graph that it has just made again.
        """
        is_inner = bool(self._backwards) and module_calls.is_in_backward()
        if self.flaw is not None or tracing.is_tracing_or_transforming():
            return original(losses, *args, **kwargs)
        if not is_inner and self._has_seen_no_forward():
            self._has_met_an_earlier_graph = True
            return self._calls.unseen(partial(original, losses, *args, **kwargs))
        with ExitStack() as undo:
            begin = partial(self._begin_backward, losses, undo, is_inner=is_inner)
            if is_inner or self._tape.label == "backward":
                begin()
            else:  # An adapter that hears the same call may be about to give it that label.
                self._begin_if_labelled = begin
            try:
                return original(losses, *args, **kwargs)
            finally:
                self._begin_if_labelled = None

    def _has_seen_no_forward(self) -> bool:
        """Tells whether no module has been called, and the only new nodes are the few that scale a loss."""
        return not self._tally.calls and tensors.next_birth() - self._first_birth <= _FEW_NODES

    def _begin_backward(self, losses: Any, undo: ExitStack, *, is_inner: bool) -> None:
        outer = self._owner
        with self._guard:
            self._switch(outer)
            if tracing.is_backward_compiled():
                self._switch(self._owner_of_all(), is_counted=False)
            else:
                self._hook_nodes(losses, undo, is_inner=is_inner)
                self._switch(outer, is_counted=False)
        self._backwards += 1
        undo.callback(self._end_backward, outer, is_inner=is_inner)

    def _owner_of_all(self) -> TimeOwner:
        """Returns the owner of a backward that cannot be divided."""
        called = [part for part in self._tally.calls if part.name]
        if len(called) != 1:
            self.flaw = "compiled autograd runs its backward as one graph"
        return TimeOwner(called[0] if called else self._parts.top)

    def _end_backward(self, outer: TimeOwner, *, is_inner: bool) -> None:
        with self._guard:  # After the gradients are done, it only waits for other ranks.
            self._switch(outer, is_counted=is_inner or tracing.is_backward_compiled())
        self._backwards -= 1
        self._has_timed_a_backward = True
        if self._is_in_second_batch and not is_inner:  # The forward that follows is another batch's.
            self.stop()

    def _hook_nodes(self, losses: Any, hooks: ExitStack, *, is_inner: bool) -> None:
        top = self._parts.top
        births = self._repeated if is_inner else self._births
        graph = list(islice(autograd_graph.nodes_behind(losses), _MOST_NODES + 1))
        if len(graph) > _MOST_NODES:
            self.flaw = "the autograd graph is too large"
            return
        head_by_node = {} if is_inner else self._count_targets(graph)
        for count, node in enumerate(graph):
            if autograd_graph.is_leaf(node):  # It lasts from step to step, and runs right after its source.
                continue
            part = births.part_of(node)
            is_outside = part is top or (not part.name and bool(part.children))
            name = node.name()
            owner = TimeOwner(part, name if is_outside else "", head_by_node.get(node))
            self._tally.drops_padding |= any(sign in name for sign in work.DROPPING_PADDING)
            self._tally.operations[part] += 1
            is_first = count == 0 and not is_inner
            hooks.callback(node.register_prehook(partial(self._begin_node, owner, is_first)).remove)
            # The next node may run on another stream, or wait for one, so its start is not this one's end.
            if self._clock.has_several_streams and _is_last_of_its_part(node, births):
                hooks.callback(node.register_hook(self._end_node).remove)

    def _count_targets(self, graph: list[Any]) -> dict[Any, Part]:
        """Starts to count what large heads' losses ignore. Returns those heads by their losses' nodes."""
        self._backwards_of_batch += 1
        # On another stream than the loss's, a copy could overtake the count.
        if self._backwards_of_batch > 1 or self.flaw or self._clock.has_several_streams:
            return {}
        head_by_node: dict[Any, Part] = {}
        least_work = _LEAST_SHARE_OF_A_HEAD * sum(self._tally.work.values())
        for scoring in ignored_targets.find(graph, self._births.part_of):
            is_large = self._tally.work.get(scoring.head, 0.0) > least_work
            if is_large and (count := ignored_targets.start_count(scoring, self._tape.device_clock)):
                self._target_counts.append(count)
                head_by_node |= dict.fromkeys(scoring.nodes, scoring.head)
        return head_by_node

    def _begin_node(self, owner: TimeOwner, is_first: bool, gradients: object) -> None:
        with self._guard:
            if is_first:
                tensors.call_when_gradients_are_done(self._end_gradients)
            if owner != self._owner or (self._clock.has_several_streams and not self._is_in_one_piece):
                self._switch(owner, ends_piece=True)
                self._is_in_one_piece = True
            self._repeated = _NodeOwners(owner.part)

    def _end_node(self, *gradients: object) -> None:
        with self._guard:
            self._switch(self._owner, ends_piece=True)

    def _end_gradients(self) -> None:
        with self._guard:
            self._switch(self._owner)

    # The result.

    def read(self) -> Tally | None:
        """Returns the batch's tally, or None while the device has not got there."""
        if not self._clock.have_passed(self._stamps):
            return None
        spans = self._clock.spans(self._stamps)
        if spans is None:
            self.flaw = "CUDA did not tell the times"
            return None
        for (owner, phase), span in zip(self._owned_spans, spans, strict=True):
            if phase:
                self._tally.seconds[owner._replace(head=None), phase] += span
            if phase and owner.head:
                self._tally.loss_seconds[owner.head] += span
        if self._backwards_of_batch == 1:  # Another backward may have used the same scores.
            self._read_target_counts()
        self._target_counts.clear()
        return self._tally

    def _read_target_counts(self) -> None:
        shares = self._tally.ignored_shares
        for count in self._target_counts:
            share = count.ignored() / max(count.targets, self._tally.rows_made[count.head], 1)
            shares[count.head] = shares.get(count.head, 0.0) + share
