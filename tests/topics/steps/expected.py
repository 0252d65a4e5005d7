"""Planted phases, and the check that a run has charted them."""

import pytest

from tests.helpers import (
    about,
)

COMPUTE = {"forward": 10, "backward": 20, "optimizer": 6}


PHASES = ("data", "transfer", "forward", "backward", "optimizer", "other")


def assert_phases(run, since_x=8, **expected):
    """At every point from `since_x` on, and they add up; so does the budget."""
    series = run.series
    points = [x for x in series["time/step_ms"] if x >= since_x]
    assert points
    for x in points:
        measured = {phase: series[f"time/{phase}_ms"][x] for phase in PHASES}
        assert measured == {phase: about(expected.get(phase, 0)) for phase in PHASES}, x
        assert sum(measured.values()) == pytest.approx(series["time/step_ms"][x])
    assert sum(run.summary.budget_s.values()) == pytest.approx(run.summary.wall_s)
