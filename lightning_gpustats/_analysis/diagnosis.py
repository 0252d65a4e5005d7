"""What a rule returns: a code and numbers, and no words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_gpustats._records.summary import Place


@dataclass(frozen=True)
class Diagnosis:
    code: str
    facts: Mapping[str, Any] = field(default_factory=dict)
    """The keyword arguments of the function in `wording` that has the code's name."""
    lost_s: float | None = None
    rank: int | None = None
    phase: str | None = None
    step: int | None = None
    where: tuple[Place, ...] = ()
    explains: Mapping[str, float] = field(default_factory=dict)
    """The seconds, by label, that vaguer rules must no longer count."""
    is_shown: bool = True
    """One that is too small to show still explains its seconds."""
