"""The totals that follow a run through its checkpoints, and their form inside a checkpoint."""

from dataclasses import dataclass

from lightning_gpustats._records import codec

STATE_FORMAT = 1


@dataclass(frozen=True)
class Lineage:
    """This run, and those that led to the checkpoint that it resumed from."""

    steps: int = 0
    wall_s: float = 0.0
    energy_j: float | None = None
    runs: int = 1


@dataclass(frozen=True)
class Unsaved:
    """The work since the last checkpoint, which a restart does again."""

    steps: int
    wall_s: float
    never_saved: bool
    """Whether this run was not seen to write a checkpoint."""
    last_saved_step: int | None = None
    """The last step that the last checkpoint holds, on the loggers' axis."""


class UnusableState(Exception):
    """A checkpoint's state cannot be used. Its message completes the words "the checkpoint"."""


def to_state(lineage: Lineage, run_id: str) -> dict[str, object]:
    """Returns plain values, so that the checkpoint loads with weights_only=True and without this package."""
    return {"format": STATE_FORMAT, "run_id": run_id, **codec.to_plain(lineage)}


def from_state(state: object) -> Lineage:
    """Reads the totals that a checkpoint holds, or raises UnusableState."""
    if state is None:
        raise UnusableState("has no totals of ours")
    damaged = UnusableState("has damaged totals")
    if not isinstance(state, dict) or type(state.get("format")) is not int:
        raise damaged
    if state["format"] > STATE_FORMAT:
        raise UnusableState(f"has totals in a later format ({state['format']})")
    if state["format"] != STATE_FORMAT or not {"steps", "wall_s"} <= state.keys():
        raise damaged
    try:
        lineage = codec.from_plain(Lineage, state)
    except ValueError:
        raise damaged from None
    if min(lineage.steps, lineage.wall_s, lineage.energy_j or 0, lineage.runs) < 0:
        raise damaged
    return lineage
