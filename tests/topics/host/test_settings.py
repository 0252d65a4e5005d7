"""The settings that tell runs apart: the commit, the model's switches and hyperparameters that are text."""

import os
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_gpustats._topics.host import commit, fingerprints, model_settings
from tests.helpers import Fit, Model, loader
from tests.sample_reports import compare


class Named(Model):
    def __init__(self, **hparams):
        super().__init__(forward=100)
        self.save_hyperparameters(hparams)


def fit(**hparams):
    return Fit(Named(**hparams), loader(5)).summary


def changed(a, b):
    return {setting.name: (setting.a, setting.b) for setting in compare(a, b).settings}


def test_texts_that_differ_are_named_and_not_stored(clock):
    a = fit(arch="resnet", password="hunter2", widths=[8, 8], data=Path("one"))
    b = fit(arch="convnext", password="hunter2", widths=[8, 16], data=Path("two"))
    assert changed(a, b) == {f"hparams.{name}": ("text 1", "text 2") for name in ("arch", "widths", "data")}
    stored = "".join(path.read_text() for path in Path().rglob("gpustats.json"))
    secrets = ("resnet", "hunter2", os.environ[fingerprints.KEY_VARIABLE])
    assert (a.fingerprints["hparams.arch"] in stored, [word for word in secrets if word in stored]) == (
        True,
        [],
    )


def test_under_another_key_a_fingerprint_tells_nothing(clock, monkeypatch):
    a = fit(arch="resnet")
    monkeypatch.setenv(fingerprints.KEY_VARIABLE, "another key, which is long enough to be used")
    b = fit(arch="resnet")
    assert (a.fingerprints != b.fingerprints, changed(a, b)) == (True, {})
    assert "were not compared" in compare(a, b).caveats[-1]


def test_a_short_key_gives_way_to_the_users_own_private_one(clock, monkeypatch, tmp_path, said):
    monkeypatch.setenv(fingerprints.KEY_VARIABLE, "short")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    first = fit(arch="resnet").fingerprints
    fingerprints._users_key.cache_clear()
    assert fit(arch="resnet").fingerprints == first
    (key,) = (tmp_path / "state" / "lightning-gpustats").iterdir()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert any("needs 32 characters" in line for line in said)


def test_without_a_folder_for_the_key_one_process_still_agrees_with_itself(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.delenv(fingerprints.KEY_VARIABLE)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    assert fingerprints.of({"a": "x"}) == fingerprints.of({"a": "x"}) != fingerprints.of({"a": "y"})


def test_the_switches_that_move_speed(clock):
    def run(optimizer, attention, is_on):
        model = Model(forward=100)
        model.configure_optimizers = lambda: optimizer(model.parameters(), lr=0.0)
        model.layer.gradient_checkpointing = is_on
        model.layer.config = SimpleNamespace(_attn_implementation_internal=attention)
        return Fit(model, loader(5, shuffle=is_on)).summary

    assert changed(run(torch.optim.SGD, "sdpa", False), run(torch.optim.AdamW, "eager", True)) == {
        "optimizer": ("SGD", "AdamW"),
        "attention": ("sdpa", "eager"),
        "gradient_checkpointing": (False, True),
        "sampler": ("SequentialSampler", "RandomSampler"),
    }


def test_a_wrapper_makes_no_other_model(clock):
    assert fit().settings["model"] == "Named"
    assert model_settings.of({"module": torch.nn.DataParallel(Model())}, [])["model"] == "Model"


def git(*arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize(
    ("change", "folder"),
    [
        (["status"], "."),
        (["pack-refs", "--all"], "."),
        (["checkout", "--detach"], "."),
        (["worktree", "add", "../tree"], "../tree"),
    ],
    ids=["a branch", "packed", "detached", "a worktree"],
)
def test_the_commit_is_that_of_the_script(clock, monkeypatch, tmp_path, change, folder):
    git("init", "repository")
    git("-C", "repository", "commit", "--allow-empty", "-m", "First")
    git("-C", "repository", *change)
    script = tmp_path / "repository" / folder / "src" / "train.py"
    monkeypatch.setattr(sys.modules["__main__"], "__file__", os.path.normpath(script), raising=False)
    assert fit().settings["git_commit"] == git("-C", "repository", "rev-parse", "HEAD")[:12]


def test_a_head_that_is_no_commit_is_left_out(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    os.mkdir(".git")
    Path(".git/HEAD").write_text("a secret")
    assert commit.checked_out() is None
