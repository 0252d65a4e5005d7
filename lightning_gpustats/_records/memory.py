"""What a rank learnt of who holds its memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryEvidence:
    workers_mib: float | None = None
    """The DataLoader workers' own memory, when it was last read."""
