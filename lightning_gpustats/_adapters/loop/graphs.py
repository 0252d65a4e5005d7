"""What autograd's graph tells of a loop: which weights it trains, and when its forward ran."""

from collections.abc import Iterable
from itertools import islice

from torch import Tensor

from lightning_gpustats._core.autograd_graph import is_leaf, nodes_behind
from lightning_gpustats._private_api import tensors

_MOST_NODES = 2000
_NEAREST_NODES = 32
"""Between a loss and its forward lie only a few, such as a scaler's."""


def weights_behind(losses: Iterable[object]) -> list[Tensor]:
    """Returns those of a large model's last layers, or all of a small one's."""
    nodes = islice(nodes_behind(losses), _MOST_NODES)
    return [node.variable for node in nodes if is_leaf(node)]


class ForwardFinder:
    """Tells where a loop's forward lies, by when its graph is built.

    Most loops run it after the fetch. Some, such as nanoGPT's, fetch the next batch between forward and
    backward, and some sum the losses of several batches. Such a forward lies before a fetch, which shows
    only at the backward after it.
    """

    def __init__(self) -> None:
        self._comes_before_fetch = False
        self._stretch_began = 0
        self._built_before_fetch = range(0)
        """The births of the nodes between the last backward and the latest fetch. Empty if it has none."""

    def begin_stretch(self) -> None:
        """Begins a stretch, after a fetch, a backward or an optimizer's step."""
        self._stretch_began = tensors.next_birth()

    @property
    def has_built_a_graph(self) -> bool:
        """Whether this stretch has built an autograd graph."""
        return tensors.next_birth() > self._stretch_began

    def begin_fetch(self) -> bool:
        """Tells whether the stretch that ends here was a forward."""
        if not self.has_built_a_graph:
            return False
        first = self._built_before_fetch.start if self._built_before_fetch else self._stretch_began
        self._built_before_fetch = range(first, tensors.next_birth())
        return self._comes_before_fetch

    def begin_backward(self, losses: Iterable[object]) -> bool:
        """Tells whether this backward goes through a graph that was built before a fetch."""
        built = self._built_before_fetch
        if not built:
            return False
        self._built_before_fetch = range(0)
        nearest = islice(nodes_behind(losses), _NEAREST_NODES)
        self._comes_before_fetch = any(tensors.birth_of(node) in built for node in nearest)
        return self._comes_before_fetch
