"""The time that the model's parts take."""

from dataclasses import dataclass

OUTSIDE_MODULES = ""
OWN_CODE = " (own code)"
"""Ends the name of a row for what a module does itself, beside calling the parts that have rows."""
LEAST_IGNORED_SHARE = 0.25
"""A smaller `ignored_share` is neither followed nor reported."""


@dataclass(frozen=True)
class ModuleTime:
    """One part, or all the repeats of one, in one step."""

    name: str
    """As in "net.h.*.mlp"."""
    type: str = ""
    count: int = 1
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    parameters: int = 0
    calls: float = 0.0
    """Of its most called module with weights, for each batch."""
    inner_calls: float = 0.0
    """Of it and all the modules inside it."""
    operations: float = 0.0
    """That autograd recorded."""
    work: float = 0.0
    """Of torch's linear layers and convolutions in it: FLOPs, with an allowance for each element."""
    known_ms: float = 0.0
    """The part of its time in those layers."""
    written_ms: float = 0.0
    """The part of its time in modules that are neither torch's own nor compiled."""
    heavy_ms: float = 0.0
    """Only in the reports of 0.3.0."""
    operation: str = ""
    """Outside every module: the costliest operation in backward."""
    operation_ms: float = 0.0
    table_rows: int = 0
    """Of an embedding that gets a dense gradient."""
    rows_read: int = 0
    """How many of those a batch reads, at most."""
    head_name: str = ""
    """Of a linear layer in it whose scores get their gradient from a cross-entropy alone."""
    head_ms: float = 0.0
    """The part of that layer's time that goes by its rows, with the backward of its loss."""
    ignored_share: float = 0.0
    """Of that layer's rows, those whose target the loss ignored, in the timed batch with the fewest."""
    file: str = ""
    """Where its forward is written, unless that is torch's."""
    first_line: int = 0
    last_line: int = 0

    @property
    def total_ms(self) -> float:
        return self.forward_ms + self.backward_ms


@dataclass(frozen=True, kw_only=True)
class ModulesOfRun:
    modules: tuple[ModuleTime, ...] = ()
    """Rank zero's, costliest first."""
    module_steps: int = 0
    """How many steady steps they are the median of. With none, they are of the last step of warm-up."""
    drops_padding: bool = False
    """Whether the model packs its sequences, so that padding costs it little."""
    fetch_calls_model: bool = False
    """Whether fetching a batch runs a part of the model, as a rollout does."""
