"""LightningCLI and the examples."""

import os
import sys

import pytest
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, DemoModel

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._outputs import files
from tests.helpers import ROOT, python, read_tensorboard
from tests.sim import driver as sim

EXAMPLES = ROOT / "examples"


def lightning_cli(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["cli.py", "fit", *map(str, arguments)])
    return LightningCLI(DemoModel, BoringDataModule)


@pytest.mark.slow
def test_the_cli_example(driver, built):
    arguments = [
        "--config",
        EXAMPLES / "config.yaml",
        "--trainer.accelerator=cpu",
        "--trainer.callbacks.devices=0, 2",
    ]
    python(EXAMPLES / "cli.py", "fit", *arguments, env=sim.environment(built, os.environ))
    series = read_tensorboard("lightning_logs/version_0")
    assert (set(series["gpu2/temp_c"].values()), set(series["gpu0/sm_clock_mhz"].values())) == ({52}, {1980})


@pytest.mark.parametrize("name", ["GPUStatsMonitor", "lightning_gpustats.GPUStatsMonitor"])
def test_lightning_cli_round_trip(driver, clock, monkeypatch, capsys, tmp_path, name):
    options = ["stats=Power, clocks", "backend=NVML", "devices=[1, 3]"]
    arguments = [f"--trainer.callbacks+={name}", *(f"--trainer.callbacks.{option}" for option in options)]
    with pytest.raises(SystemExit):
        lightning_cli(monkeypatch, *arguments, "--trainer.max_steps=50", "--print_config")
    printed = capsys.readouterr().out
    assert (
        yaml.safe_load(printed)["trainer"]["callbacks"][0]["class_path"]
        == "lightning_gpustats.GPUStatsMonitor"
    )
    (tmp_path / "printed.yaml").write_text(printed)
    trainer = lightning_cli(monkeypatch, "--config", "printed.yaml").trainer
    assert isinstance(trainer.callbacks[0], GPUStatsMonitor)
    assert read_tensorboard(trainer.logger.log_dir)["gpu3/sm_clock_mhz"] == {49: 1935}


def test_lightning_cli_help_and_errors(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        lightning_cli(monkeypatch, "--trainer.callbacks.help=lightning_gpustats.GPUStatsMonitor")
    assert "Steps between points" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(ValueError, match="ambiguous"):
        lightning_cli(monkeypatch, "--trainer.callbacks+=GPUStatsMonitor", "--trainer.callbacks.devices=2")


@pytest.mark.slow
def test_the_graph_example_splits_its_data_time():
    python(EXAMPLES / "graph_sampling.py")
    rank = files.read("lightning_logs").ranks[0]
    parts = rank.sections_ms
    assert set(parts) == {"sample", "fetch", "fetch/local", "fetch/remote", "assemble"}
    assert parts["fetch/local"] + parts["fetch/remote"] <= parts["fetch"]
    assert parts["sample"] + parts["fetch"] + parts["assemble"] <= rank.phases_ms["data"]
