"""The verdict and the report in the real W&B, offline. Run it under .ci/loopback-only."""

import os
from pathlib import Path

import pytest
import wandb
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import WandbLogger

from lightning_gpustats._outputs import files
from tests.helpers import Fit, Model, loader


@pytest.fixture
def logger(bare_machine, tmp_path):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=str(tmp_path))
    yield WandbLogger(offline=True, settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True))
    wandb.teardown()


def test_wandb_gets_the_verdict_and_the_report(clock, logger):
    summary = Fit(Model(forward=100), loader(60, 300), logger=logger).summary
    run = logger.experiment
    assert run.summary["gpustats/verdict"] == "input_bound"
    assert files.read(run.dir).tracker_runs == summary.tracker_runs == {"wandb": run.id}
    folder = Path(run.dir)
    run.finish()
    (to_sync,) = folder.parent.glob("*.wandb")
    assert all(name in to_sync.read_bytes() for name in (b"gpustats.json", b"gpustats.html", b"input_bound"))


def test_a_run_that_the_user_has_finished_is_left_alone(clock, logger):
    folder = logger.experiment.dir
    Fit(None, loader(3), LambdaCallback(on_train_end=lambda *args: wandb.finish()), logger=logger)
    assert not list(Path(folder).glob("gpustats*"))
