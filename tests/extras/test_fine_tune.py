"""examples/fine_tune.py: distilgpt2 on real text through LightningCLI, with the monitor and without."""

from pathlib import Path

import torch

from lightning_gpustats._outputs import files
from tests.helpers import ROOT, python, read_tensorboard

EXAMPLE = ROOT / "examples" / "fine_tune"


def fine_tune(folder, *arguments):
    config = EXAMPLE.with_suffix(".yaml")
    output = python(f"{EXAMPLE}.py", f"--config={config}", f"--trainer.default_root_dir={folder}", *arguments)
    logs = Path(folder, "lightning_logs", "version_0")
    (checkpoint,) = logs.glob("checkpoints/*.ckpt")
    return logs, torch.load(checkpoint, mmap=True)["state_dict"], output.stdout + output.stderr


def test_the_weights_and_the_losses_are_the_same_and_the_run_is_charted():
    logs, weights, output = fine_tune("on")
    bare_logs, bare_weights, bare_output = fine_tune("off", "--trainer.callbacks=[]")
    assert weights.keys() == bare_weights.keys()
    assert all(torch.equal(weights[name], bare_weights[name]) for name in weights)

    series, bare_series = read_tensorboard(logs), read_tensorboard(bare_logs)
    assert bare_series.keys() == {"loss", "val_loss", "test_loss"}
    assert {key: series[key] for key in bare_series} == bare_series
    for key in ("time/step_ms", "time/samples_per_s", "throughput/tokens_per_s", "host/rss_mib"):
        assert list(series[key]) == list(series["loss"]) == [9, 19, 29, 39, 49, 59]

    fit, test = (files.read(str(logs / name)) for name in ("gpustats.json", "gpustats-2.json"))
    assert [(run.stage, run.status, run.steps) for run in (fit, test)] == [
        ("fit", "finished", 60),
        ("test", "finished", 4),
    ]
    assert [loader.settings["num_workers"] for loader in fit.rank_zero.loaders] == [2, 2]
    assert ("Verdict" in output, "Verdict" in bare_output, "failed" in output) == (True, False, False)
