"""W&B's two steps, with the real client offline."""

import os
import socket

import pytest
import wandb
from lightning.pytorch.loggers import WandbLogger

from tests.helpers import Fit, Model, loader


@pytest.fixture
def logger(bare_machine, tmp_path):
    if [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))]:
        pytest.skip("W&B runs only on loopback alone: use .ci/extras")
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    os.environ.update(folders, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off", silent=True)
    yield WandbLogger(offline=True, save_dir=tmp_path, settings=settings)
    wandb.finish()
    wandb.teardown()


@pytest.fixture
def rows(logger, monkeypatch):
    """Each call of W&B's `log`. Every one moves W&B's own step on by one."""
    logged, log = [], logger.experiment.log
    monkeypatch.setattr(logger.experiment, "log", lambda row, **kw: logged.append(row) or log(row, **kw))
    return logged


def test_our_values_add_no_row(gpu, logger, rows):
    Fit(logger=logger, log_every_n_steps=1)
    assert [row["trainer/global_step"] for row in rows] == list(range(20))
    assert all({"loss", "gpu0/util_pct"} <= row.keys() for row in rows)


@pytest.mark.parametrize("stage", ["predict", "test"])
def test_a_later_stage_does_not_wind_the_global_step_back(gpu, logger, rows, stage):
    run = Fit(None, loader(60), logger=logger)
    getattr(run.trainer, stage)(Model(validation=100), loader(10))
    assert [row["trainer/global_step"] for row in rows if "trainer/global_step" in row][-1] == 59
    assert [row[f"{stage}/gpustats_step"] for row in rows if f"{stage}/gpu0/util_pct" in row] == [4, 9]
