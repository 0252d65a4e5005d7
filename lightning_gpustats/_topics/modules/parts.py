"""The model's modules by name, as plain data. It keeps none of them alive, and runs none of their code."""

import weakref
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import Tensor, jit, nn

from lightning_gpustats._core import weights
from lightning_gpustats._private_api import dynamo, tensors
from lightning_gpustats._util import safe_inspect

_MOST_PARTS = 900
"""Each takes a few CUDA events in a timed batch. Of a larger model, the deepest levels are left out."""
_OF_KNOWN_WORK = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(eq=False)
class Part:
    name: str
    type: str = ""
    children: list["Part"] = field(default_factory=list)
    weight_sizes: dict[int, int] = field(default_factory=dict)
    """By id, the elements of its own weights, and of those inside it that have no part."""
    kernel: tuple[int, ...] = ()
    """The shape of its weight, if it is one of torch's own linear layers or convolutions."""
    table_rows: int = 0
    """Of an embedding that gets a dense gradient, and shares its weight with no other part."""
    is_compiled: bool = False
    is_torchs: bool = False
    forward: CodeType | None = None
    module: "weakref.ref[Any] | None" = None

    @property
    def is_linear(self) -> bool:
        return len(self.kernel) == 2


class Parts:
    def __init__(self, models: list[Any]) -> None:
        self.top = Part("")
        self.obstacle: str | None = None
        """Why the model cannot be timed."""
        self._by_id: dict[int, Part | None] = {}
        """None for a module that is known, and has no part of its own."""
        self._by_weight: dict[int, Part] = {}
        for model in models:
            self._add_model(model, "" if len(models) == 1 and not dynamo.is_compiled(model) else None)

    def find(self, module: Any, *, is_outermost: bool) -> Part | None:
        """Returns a module's part.

        A model that the loop does not train, such as a teacher, becomes known as it is called.
        """
        if id(module) not in self._by_id and is_outermost:
            layers = list(weights.layers_in(module))
            is_wrapper = any(id(layer) in self._by_id for layer in layers)
            if not is_wrapper and any(map(tensors.weights_of, layers)):
                self._add_model(module, None)
        part = self._by_id.get(id(module))
        return part if part and part.module and part.module() is module else None

    def compiled(self) -> list[Part]:
        return [part for part in self._by_id.values() if part and part.is_compiled]

    def _add_model(self, model: Any, name: str | None) -> None:
        """Adds a model's parts level by level, while there is room for a whole one.

        A module that is shared has its first name.
        """
        if name is None:
            name = _type_of(model)
            repeats = sum(child.type == name for child in self.top.children)
            name += f"_{repeats + 1}" if repeats else ""
        level = [(self.top, name, model)]
        while level:
            has_room = len(self._by_id) + len(level) <= _MOST_PARTS
            deeper = []
            for parent, name, module in level:
                if id(module) in self._by_id:
                    continue
                if not has_room and parent is not self.top:
                    self._absorb(parent, module)
                    continue
                part = self._new_part(parent, name, module)
                is_one_piece = part.is_compiled or safe_inspect.is_a(module, jit.ScriptModule)
                for key, layer in (tensors.layers_of(module) or {}).items():
                    if layer is not None and is_one_piece:
                        self._absorb(part, layer)
                    elif layer is not None:
                        deeper.append((part, f"{name}.{key}" if name else key, layer))
            level = deeper

    def _new_part(self, parent: Part, name: str, module: Any) -> Part:
        forward = next(vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind))
        part = Part(
            name,
            _type_of(module),
            is_compiled=dynamo.is_compiled(module),
            is_torchs=type(module).__module__.startswith("torch.nn.modules."),
            forward=safe_inspect.stored(forward, "__code__"),
            module=weakref.ref(module),
        )
        parent.children.append(part)
        self._by_id[id(module)] = part
        self._add_weights(part, module)
        return part

    def _absorb(self, part: Part, module: Any) -> None:
        for layer in weights.layers_in(module):
            if id(layer) not in self._by_id:
                self._by_id[id(layer)] = None
                self._add_weights(part, layer)

    def _add_weights(self, part: Part, module: Any) -> None:
        if safe_inspect.is_a(module, nn.DataParallel):
            self.obstacle = "DataParallel runs the model on other threads"
        is_table = safe_inspect.is_a(module, (nn.Embedding, nn.EmbeddingBag))
        is_whole_part = part.module is not None and part.module() is module
        with tensors.hidden():
            for weight in tensors.weights_of(module):
                if safe_inspect.is_a(weight, nn.parameter.UninitializedParameter):
                    continue
                part.weight_sizes[id(weight)] = Tensor.numel(weight)
                shape = tuple(Tensor.size(weight))
                if is_table and weight.requires_grad and not safe_inspect.stored(module, "sparse"):
                    part.table_rows = max(part.table_rows, shape[0])
                elif (
                    len(shape) > 1 and is_whole_part and any(type(module) is kind for kind in _OF_KNOWN_WORK)
                ):
                    part.kernel = shape
                first_user = self._by_weight.setdefault(id(weight), part)
                if first_user is not part:  # As with a tied head, which needs the whole gradient anyway.
                    first_user.table_rows = part.table_rows = 0


def _type_of(module: Any) -> str:
    return type(dynamo.original_of(module)).__name__
