"""How long a rank waited for the others."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class WaitsOfRank:
    backward_wait_ms: float | None = None
    """The part of `phases_ms["backward"]` spent waiting for the gradients of other ranks."""
    waits_ms: dict[str, float] = field(default_factory=dict)
    """For other ranks, in evenly spaced steps, by step."""
    rank_waits_ms: dict[str, float] = field(default_factory=dict)
    """The part of each that is not in backward."""
    fsdp_waits_ms: dict[str, float] = field(default_factory=dict)
    """For FSDP's collectives, in a few steps that all ranks time, by step."""
    collectives: dict[str, float] = field(default_factory=dict)
    """By label, those of a mean step whose wait is not timed, and so may hide in that label's time."""
    starved_s: float = 0.0
    """How long its threads waited for a free core, but for gloo's."""
    transport_starved_s: float = 0.0
    """The same of gloo's threads. It makes a collective longer, and no rank late for one."""
