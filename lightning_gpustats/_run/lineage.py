"""What a run inherits through a checkpoint, and what it has done since its last one."""

from lightning_gpustats._base.notices import Notices
from lightning_gpustats._records import decode
from lightning_gpustats._records.summary import Lineage, Unsaved

STATE_FORMAT = 1
_NO_ANCESTORS = Lineage(runs=0)


def to_state(lineage: Lineage, run_id: str) -> dict[str, object]:
    """Plain values, so that the checkpoint loads with weights_only=True and without this package."""
    return {"format": STATE_FORMAT, "run_id": run_id, **decode.dump(lineage)}


def _from_state(state: object) -> Lineage:
    if state is None:
        raise ValueError("has no totals of ours")
    if isinstance(state, dict) and type(state.get("format")) is int and state["format"] > STATE_FORMAT:
        raise ValueError(f"has totals in a later format ({state['format']})")
    try:
        if (
            isinstance(state, dict)
            and state.get("format") == STATE_FORMAT
            and {"steps", "wall_s"} <= state.keys()
        ):
            lineage = decode.load(Lineage, state)
            if min(lineage.steps, lineage.wall_s, lineage.energy_j or 0, lineage.runs) >= 0:
                return lineage
    except ValueError:
        pass
    raise ValueError("has damaged totals")


class LineageRecorder:
    def __init__(self, run_id: str, notices: Notices) -> None:
        self.checkpoints = 0
        self.run_id = run_id
        self._notices = notices
        self._ancestors = _NO_ANCESTORS
        self._saved_steps = 0
        self._saved_at_s = 0.0

    def resume(self, state: object) -> None:
        if isinstance(state, dict) and state.get("run_id") == self.run_id:
            return  # The Tuner saves and restores in the middle of a run.
        try:
            self._ancestors = _from_state(state)
        except ValueError as problem:
            text = f"the checkpoint {problem}, so the lineage starts afresh."
            self._notices.warn_once("state", text, gap="the runs before this one", every_rank=False)

    def totals(self, steps: int, wall_s: float, energy_j: float | None) -> Lineage:
        before = self._ancestors
        known_j = [joules for joules in (before.energy_j, energy_j) if joules is not None]
        return Lineage(
            before.steps + steps, before.wall_s + wall_s, sum(known_j) if known_j else None, before.runs + 1
        )

    def saved(self, steps: int, wall_s: float) -> None:
        self.checkpoints += 1
        self._saved_steps, self._saved_at_s = steps, wall_s

    def unsaved(self, steps: int, wall_s: float) -> Unsaved:
        return Unsaved(steps - self._saved_steps, max(0.0, wall_s - self._saved_at_s), not self.checkpoints)
