"""What a run inherits through a checkpoint, and what it has done since its last one."""

from lightning_gpustats._records.lineage import Lineage, Unsaved, UnusableState, from_state
from lightning_gpustats._util.notices import Notices


class Progress:
    def __init__(self, run_id: str, notices: Notices) -> None:
        self.checkpoints = 0
        self._run_id = run_id
        self._notices = notices
        self._ancestors = Lineage(runs=0)
        self._has_saved = False
        self._saved_steps = 0
        self._saved_step: int | None = None
        self._saved_at_s = 0.0

    def resume(self, state: object) -> None:
        """Takes what a checkpoint holds of ours, which may be None."""
        if isinstance(state, dict) and state.get("run_id") == self._run_id:
            return  # The Tuner saves and restores in the middle of a run.
        try:
            self._ancestors = from_state(state)
        except UnusableState as problem:
            text = f"the checkpoint {problem}, so the lineage starts afresh."
            self._notices.warn_once("state", text, not_measured="the runs before this one", every_rank=False)

    def lineage(self, steps: int, wall_s: float, energy_j: float | None) -> Lineage:
        """Returns this run's figures, added to those of the runs before it."""
        before = self._ancestors
        known_j = [joules for joules in (before.energy_j, energy_j) if joules is not None]
        return Lineage(
            steps=before.steps + steps,
            wall_s=before.wall_s + wall_s,
            energy_j=sum(known_j) if known_j else None,
            runs=before.runs + 1,
        )

    def saved(self, steps: int, wall_s: float, step: int | None) -> None:
        self._has_saved = True
        self._saved_step = step
        self._saved_steps = steps
        self._saved_at_s = wall_s

    def unsaved(self, steps: int, wall_s: float) -> Unsaved:
        unsaved_s = max(0.0, wall_s - self._saved_at_s)
        return Unsaved(max(0, steps - self._saved_steps), unsaved_s, not self._has_saved, self._saved_step)
