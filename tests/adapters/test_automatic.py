"""LIGHTNING_GPUSTATS=1."""

import os

import lightning.pytorch as pl
import pytest
import pytorch_lightning
from lightning.pytorch.callbacks import LambdaCallback

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._outputs import files
from tests.helpers import Model, Planted, loader, read_csv, trainer_with


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
def test_the_environment_variable_adds_the_monitor(gpu, namespace):
    class Plain(Planted, namespace.LightningModule):
        pass

    assert trainer_with(namespace=namespace).callbacks == []
    os.environ["LIGHTNING_GPUSTATS"] = "1"
    trainer = trainer_with(namespace=namespace)
    trainer.fit(Plain(forward=100), loader())
    assert read_csv(trainer.logger.log_dir)["gpu0/util_pct"] == dict.fromkeys([4, 9, 14, 19], 80)
    trainer.save_checkpoint("first.ckpt")
    resumed = trainer_with(namespace=namespace, max_epochs=2)
    resumed.fit(Plain(), loader(), ckpt_path="first.ckpt")
    assert files.read(resumed.logger.log_dir).lineage.steps == 40


@pytest.mark.parametrize("through", ["the Trainer", "configure_callbacks"])
def test_it_never_doubles_the_users_monitor(gpu, said, through):
    os.environ["LIGHTNING_GPUSTATS"] = "1"
    own, model = GPUStatsMonitor(temperature=True), Model()
    callbacks = [own] if through == "the Trainer" else [LambdaCallback()]
    if through == "configure_callbacks":
        model.configure_callbacks = lambda: [own]
    for _ in range(2):  # Lightning adds to the list that it is given.
        trainer = pl.Trainer(
            "cuda",
            devices=1,
            callbacks=callbacks,
            max_steps=5,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    trainer.fit(model, loader())
    assert [callback for callback in trainer.callbacks if isinstance(callback, GPUStatsMonitor)] == [own]
    assert own.summary.steps == 5
    assert len(said) == 1  # That there is no logger.


@pytest.mark.contained_error
def test_it_never_makes_the_trainer_fail(monkeypatch, said):
    os.environ["LIGHTNING_GPUSTATS"] = "1"
    monkeypatch.delattr("lightning_gpustats._adapters.lightning.callback.automatic_monitor")
    assert trainer_with().callbacks == []
    assert len(said) == 1
