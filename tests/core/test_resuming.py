"""Lineage through checkpoints."""

import io
import json
import pickletools
import shutil
import zipfile
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._adapters.transformers.checkpoint_totals import CheckpointTotals
from tests.helpers import ROOT, Fit, Model, loader, trainer_with


def first_run():
    """Saves at step 20 and goes on to 30, at 100 ms and 400 W."""
    saver = ModelCheckpoint("saved", every_n_epochs=2)
    Fit(None, loader(10), saver, max_epochs=3)
    return saver.best_model_path


def test_a_resumed_run_counts_neither_the_pause_nor_a_step_twice(gpu, clock):
    path = first_run()
    clock.sleep(3600)
    second = Fit(None, loader(10), ckpt=path, max_epochs=5)
    second.trainer.test(second.model, loader(3))
    second.trainer.save_checkpoint("second.ckpt")
    third = Fit(None, loader(10), ckpt="second.ckpt", max_epochs=6)
    for run, runs in ((second, 2), (third, 3)):
        whole = run.summary.lineage
        assert (whole.runs, whole.steps) == (runs, run.trainer.global_step if runs == 3 else 50)
        assert whole.wall_s == pytest.approx(whole.steps / 10, abs=0.11)
        assert whole.energy_j == pytest.approx(400 * whole.wall_s, abs=400 * 0.6)  # As of the last reading.
    assert (second.summary.steps, second.summary.wall_s) == (30, pytest.approx(3))


def test_resuming_in_mid_epoch_counts_the_steps_that_lightning_does(clock):
    saver = ModelCheckpoint("saved", every_n_train_steps=13)
    Fit(None, loader(20), saver)
    resumed = Fit(None, loader(20), ckpt=saver.best_model_path, max_epochs=2)
    assert resumed.summary.lineage.steps == resumed.trainer.global_step == 13 + resumed.summary.steps


def test_testing_a_checkpoint_inherits_nothing(gpu, said):
    monitor, path = GPUStatsMonitor(), first_run()
    trainer_with(monitor).test(Model(), loader(7), ckpt_path=path)
    assert (monitor.summary.lineage.steps, said) == (7, [])


def test_a_clone_inherits_the_lineage_and_none_of_the_readings(gpu, driver):
    path = first_run()
    monitor = GPUStatsMonitor()
    Fit(Model(forward=500), loader(60), monitor=monitor)  # The trial's own past, which the clone replaces.
    driver.set_card(0, mem_used=5500)
    clone = Fit(Model(forward=10), loader(10), ckpt=path, max_epochs=3, monitor=monitor).summary
    assert (clone.lineage.steps, clone.gpus[0].mem_peak_mib) == (30, 5500)
    assert clone.ranks[0].step_ms == pytest.approx(10)


def test_a_callback_ahead_of_ours_saves_the_step_that_it_sees(clock):
    def save(trainer, *_):
        if trainer.global_step == 7:
            trainer.save_checkpoint("early.ckpt")
            raise SystemExit(0)

    monitor = GPUStatsMonitor()
    with pytest.raises(SystemExit):
        trainer_with(LambdaCallback(on_train_batch_end=save), monitor).fit(Model(), loader())
    assert torch.load("early.ckpt", weights_only=True)["callbacks"]["GPUStatsMonitor"]["steps"] == 7
    assert (monitor.summary.steps, monitor.summary.unsaved.steps) == (7, 0)


def test_the_state_is_plain(gpu):
    path = first_run()
    state = torch.load(path, weights_only=True)["callbacks"]["GPUStatsMonitor"]
    assert json.loads(json.dumps(state)) == state
    with zipfile.ZipFile(path) as archive:
        (pickled,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    pickletools.dis(pickled, listing := io.StringIO())
    assert "lightning_gpustats" not in listing.getvalue()


def resume_with(state):
    checkpoint = torch.load(first_run(), weights_only=True)
    checkpoint["callbacks"]["GPUStatsMonitor"] = state
    if state is None:
        del checkpoint["callbacks"]["GPUStatsMonitor"]
    torch.save(checkpoint, "changed.ckpt")
    return Fit(None, loader(10), ckpt="changed.ckpt", max_epochs=3).summary.lineage


def test_stored_state_of_format_1_opens_whole(gpu, said):
    whole = resume_with(json.loads((ROOT / "tests/stored/checkpoint-state-format-1.json").read_text()))
    assert (whole.steps, whole.runs, said) == (810, 3, [])
    assert (whole.wall_s, whole.energy_j) == pytest.approx((122.5, 48400), rel=1e-3)


@pytest.mark.parametrize(("release", "steps"), [("0.2.0", 30), ("0.3.0", 70), ("0.4.0", 80)])
def test_stored_state_of_a_later_release_opens_whole(gpu, said, release, steps):
    state = json.loads((ROOT / f"tests/stored/checkpoint-state-{release}.json").read_text())
    whole = resume_with(state)
    assert (whole.steps, whole.runs, said) == (steps + 10, 2, [])
    assert whole.wall_s == pytest.approx(state["wall_s"] + 1)


def test_stored_totals_of_a_checkpoint_of_transformers_are_found(tmp_path):
    shutil.copy(ROOT / "tests/stored/checkpoint-totals-0.4.0.json", tmp_path / "checkpoint-totals.json")
    logged = [{"loss": 2.25, "epoch": 1.0, "step": 80}]
    checkpoint = SimpleNamespace(global_step=80, total_flos=1.5e12, log_history=logged)
    state = json.loads((ROOT / "tests/stored/checkpoint-state-0.4.0.json").read_text())
    assert CheckpointTotals(str(tmp_path)).find(checkpoint) == state


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (None, "no totals"),
        ("rubbish", "damaged"),
        ({"format": 1}, "damaged"),
        ({"format": 1, "steps": "20", "wall_s": 2.0}, "damaged"),
        ({"format": 1, "steps": -20, "wall_s": 2.0}, "damaged"),
        ({"format": 1, "steps": 20, "wall_s": float("nan")}, "damaged"),
        ({"format": 2, "steps": 20, "wall_s": 2.0}, "later format"),
    ],
)
def test_state_that_cannot_be_used_gets_a_warning_and_a_fresh_start(gpu, said, state, words):
    assert resume_with(state).steps == 10
    (line,) = said
    assert words in line
