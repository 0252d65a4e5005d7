"""Real models, from the examples' YAML to a report and TensorBoard's charts."""

import os

import pytest

from lightning_gpustats._outputs import files
from tests.helpers import ROOT, python, read_tensorboard
from tests.real_gpu.card import backend

OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
CARDS = [1, pytest.param(2, marks=pytest.mark.two_cards)]


def run_example(name, cards, *arguments):
    """Returns the fit's summary, once its charts are seen to hold every card."""
    pytest.importorskip("jsonargparse")
    script = ROOT / "examples" / f"{name}.py"
    options = [
        "--trainer.accelerator=cuda",
        f"--trainer.devices={cards}",
        "--trainer.enable_progress_bar=false",
    ]
    if cards > 1:
        options += ["--trainer.strategy=DDPStrategy", f"--trainer.strategy.process_group_backend={backend()}"]
    config = ["--config", script.with_suffix(".yaml")]
    print(python(script, *arguments, *config, *options, env=os.environ | OFFLINE).stdout)
    charts = read_tensorboard("lightning_logs/version_0")
    assert {"loss", "time/forward_ms", *(f"gpu{card}/util_pct" for card in range(cards))} <= charts.keys()
    summary = files.read("lightning_logs/version_0")
    assert (summary.status, len(summary.gpus), len(summary.ranks)) == ("finished", cards, cards)
    assert summary.modules
    return summary


@pytest.mark.parametrize("cards", CARDS)
def test_a_fine_tune_of_distilgpt2_in_mixed_precision(cards):
    hub = pytest.importorskip("huggingface_hub")
    pytest.importorskip("transformers")
    if not isinstance(hub.try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"), str):
        pytest.skip("needs distilgpt2 in the cache: run `python -m tests.extras.pretrained` first")
    summary = run_example(
        "fine_tune", cards, "--trainer.precision=bf16-mixed", "--trainer.enable_checkpointing=false"
    )
    assert (summary.steps, summary.settings["parameters"]) == (60, 81_912_576)
    assert summary.rank_zero.throughput.dtype == "bf16"


@pytest.mark.parametrize("cards", CARDS)
def test_a_resnet_with_pinned_workers(cards):
    pytest.importorskip("torchvision")
    summary = run_example("resnet", cards, "fit")
    assert (summary.steps, summary.settings["parameters"], summary.settings["pin_memory"]) == (
        80,
        11_689_512,
        True,
    )
