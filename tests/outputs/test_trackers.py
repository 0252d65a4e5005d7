"""The verdict and the report in the real MLflow, on its file store."""

import threading

import pytest
from lightning.pytorch.loggers import MLFlowLogger

from lightning_gpustats._outputs import files
from tests.helpers import Fit, Model, loader


@pytest.fixture
def flow(tmp_path):
    return MLFlowLogger(tracking_uri=(tmp_path / "ml").as_uri())


def test_mlflow_gets_the_verdict_and_the_report(clock, flow, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_gpustats._core.run.OUTPUTS_END_S", 60)  # The machine may be busy.
    run = Fit(Model(forward=100), loader(60, 300), logger=flow)
    assert flow.experiment.get_run(flow.run_id).data.tags["gpustats/verdict"] == "input_bound"
    assert {item.path for item in flow.experiment.list_artifacts(flow.run_id)} == {
        "gpustats.json",
        "gpustats.html",
    }
    (sent,) = (tmp_path / "ml").rglob("artifacts/gpustats.json")
    assert files.read(str(sent)).tracker_runs == run.summary.tracker_runs == {"mlflow": flow.run_id}


def test_without_a_report_nothing_is_sent(clock, flow):
    Fit(logger=flow, monitor={"report": False})
    assert "gpustats/verdict" not in flow.experiment.get_run(flow.run_id).data.tags


def test_a_tracker_that_never_answers_does_not_hold_the_end(clock, flow, said, monkeypatch):
    answer = threading.Event()
    monkeypatch.setattr(flow.experiment, "set_tag", lambda *args: answer.wait(60))
    Fit(logger=flow)
    answer.set()
    assert "sending the report to MLFlowLogger is not done" in said[-1]


@pytest.mark.contained_error
def test_a_tracker_that_fails_costs_a_warning(clock, flow, said, monkeypatch):
    monkeypatch.setattr(flow.experiment, "log_text", None)
    assert Fit(logger=flow).summary.status == "finished"
    assert "sending the report to MLFlowLogger failed" in said[-1]
