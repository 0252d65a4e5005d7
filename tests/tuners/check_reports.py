"""Run by .ci/tuners, on the logs of the two examples."""

import os
from pathlib import Path

from lightning_gpustats._outputs import files

LOGS = Path(os.environ["TUNER_LOGS"])
STEPS_BETWEEN_PAUSES, ALL_STEPS = 80, 240
# The trials run on the real clock, where these can be true of a toy.
ON_A_BUSY_MACHINE = {"input_bound", "checkpoint_heavy", "callback_heavy", "slow_start"}


def test_lineages_across_rays_pauses_and_clones():
    runs = [files.read(str(path)) for path in LOGS.glob("ray/*/version_*/gpustats.json")]
    assert {(run.jobs[0].kind, run.jobs[0].gpus_requested is None) for run in runs} == {("ray_tune", False)}
    assert len({run.jobs[0].id for run in runs}) == 2
    # A pause is a trial's planned end. Ray may kill the process before its last report is written.
    assert {run.status for run in runs} - {"running"} == {"finished"}
    assert max(run.lineage.steps for run in runs) == ALL_STEPS
    parents = set()
    for run in runs:
        assert run.unsaved.steps == 0
        assert {finding.code for finding in run.findings} <= ON_A_BUSY_MACHINE
        inherited = run.lineage.steps - run.steps
        assert inherited == STEPS_BETWEEN_PAUSES * (run.lineage.runs - 1)
        if inherited:
            # The parent's totals at its checkpoint, a moment before its end.
            inherited_s = run.lineage.wall_s - run.wall_s
            earlier = [other for other in runs if other.lineage.steps == inherited]
            longer = [other for other in earlier if inherited_s <= other.lineage.wall_s]
            assert longer
            parent = min(longer, key=lambda other: other.lineage.wall_s)
            parents.add("its own" if parent.jobs == run.jobs else "another's")
    assert parents == {"its own", "another's"}


def test_the_nni_trial_is_recorded():
    run = files.read(str(LOGS / "nni"))
    assert (run.status, run.steps, run.jobs[0].kind, run.jobs[0].id) == (
        "finished",
        120,
        "nni",
        "example/alone",
    )
