"""A marker goes into every text that a user can supply, and must come out of no output."""

import argparse
import dataclasses
import logging
import os
import tempfile
import typing
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_gpustats import watch
from lightning_gpustats._cli.main import main
from lightning_gpustats._records import allowed
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.urls import without_secrets
from tests.helpers import Fit, Model, loader

FORMS = ("{}", "Bearer {}", "token={}", "https://data.example/a?sig={}", "s3://me:{}@bucket/a", "hf_{}")
MARKERS = st.from_regex(r"[a-z]{2}\d[A-Z]{2}\d[a-z]{2}\d[A-Za-z0-9]{6}", fullmatch=True)


@partial(torch.compile, backend="eager")  # Lightning 2.2 replaces it by one that needs its model.
def scaled(values, config):
    return values * config.weights[config.name]


class Knowing(Model):
    def __init__(self, secret, mix):
        super().__init__(forward=100)
        self.save_hyperparameters()
        self.secret = secret

    def loss(self, batch):
        name = f"{self.secret}{min(self.global_step, 3)}"
        scaled(torch.ones(1), argparse.Namespace(name=name, weights={name: 1}))
        if self.global_step == 24:
            raise ValueError(self.secret)
        return super().loss(batch)


def all_outputs(folder, capsys):
    """What the commands print and write about the runs in this folder, and the reports themselves."""
    main(["report", folder])
    main(["report", folder, "--json"])
    main(["report", folder, "--html", "page.html"])
    main(["status", folder])
    main(["compare", folder, folder, folder, "--csv"])
    printed = capsys.readouterr()
    return printed.out + printed.err + Path("page.html").read_text(encoding="utf-8")


@settings(max_examples=4, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(marker=MARKERS, form=st.sampled_from(FORMS))
def test_no_text_of_the_users_is_stored(gpu, monkeypatch, capsys, said, marker, form):
    secret = form.format(marker)
    torch.compiler.reset()
    os.chdir(tempfile.mkdtemp(dir="."))
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "propagate", False)
    for name in ("HF_TOKEN", "CUDA_VISIBLE_DEVICES", "WANDB_API_KEY", "TORCH_DISTRIBUTED_DEBUG"):
        monkeypatch.setenv(name, secret)
    monkeypatch.setattr("sys.argv", ["train.py", f"--key={secret}"])
    assert allowed.only_allowed("thread", secret) == ""
    model = Knowing(secret, {secret: 0.7, "inner": {secret: 1}, "rate": 0.5})
    data = loader(30)
    data.prefetch_factor = secret
    summary = Fit(model, data, raises=ValueError).summary
    assert summary.settings["hparams.mix.rate"] == 0.5
    assert summary.rank_zero.compiles
    assert marker not in all_outputs(".", capsys) + " ".join(said)
    assert [path for path in Path().rglob("gpustats*.*") if marker in path.read_text(encoding="utf-8")] == []


def test_a_password_in_the_folders_url_is_never_shown(gpu, capsys, said):
    folder = "memory://me:hunter2@store/runs"
    with watch(log_dir=folder) as monitor:
        for _ in monitor.batches(range(30)):
            gpu.launch(0.1)
    printed = all_outputs(folder, capsys)
    main(["report", f"{folder}/absent"])
    fsspec.filesystem("memory").store.clear()
    assert "memory://store/runs" in printed
    assert "hunter2" not in printed + capsys.readouterr().err + " ".join(said)


def fields_with_text(record):
    for name, annotation in typing.get_type_hints(record).items():
        waiting = [annotation]
        while waiting:
            kind = waiting.pop()
            if kind is str:
                yield name
            elif dataclasses.is_dataclass(kind):
                yield from fields_with_text(kind)
            else:
                waiting += typing.get_args(kind)


def test_the_list_decides_on_every_field_of_evidence_that_holds_text():
    set_by_the_report = {
        "stage",
        "status",
        "run_id",
        "front_end",
        "started",
        "updated",
        "budget_s",
        "error",
        "version",
        "settings",
    }
    fields = {*fields_with_text(Summary), *fields_with_text(Rank)}
    assert fields - allowed.OURS - allowed.CHECKS.keys() - set_by_the_report == set()


@pytest.mark.parametrize(
    ("reason", "kept"),
    [
        (
            "0/0: tensor 'x' size mismatch at index 0. expected 4, actual 8",
            "tensor 'x' size mismatch at index 0. expected 4, actual 8",
        ),
        ("0/1: KeyError on config.weights['a secret']", "config.weights[...] changed"),
        ("0/2: self.name == 'a secret'  # if self.name:", "self.name changed"),
        ("list(dict.keys(table))[0] == 'a secret'", "table changed"),
        ("model._modules['drop'].p == 0.1", "model.drop.p changed"),
        ("len(batch['labels']) == 3", "the length of batch['labels'] changed"),
        ("___check_type_id(value, 94), type=<class 'dict'>", "value has another type"),
        ("'a secret' in table", ""),
    ],
)
def test_of_a_reason_to_compile_only_the_variable_is_kept(reason, kept):
    assert allowed.only_allowed("reason", reason) == kept


@pytest.mark.parametrize(
    "reason", ["Cache line invalidated", "Duplicate tensors found", "___dict_contains('a', b)"]
)
def test_no_variable_is_made_up(reason):
    assert allowed.only_allowed("reason", reason) == ""


def test_ordinary_names_are_kept_and_tokens_are_not():
    names = [
        "seq2seq_lr",
        "conv1x1_dim",
        "2d_weight",
        "loss/kl",
        "recall@k",
        "load_in_4bit",
        "n_10000",
        "größe",
        "maxNumberOfPositionEmbeddings",
    ]
    tokens = [
        "AKIAIOSFODNN7EXAMPLE",
        "hf_qWeRtYuIoPaSdFgHjKlZxCvBnM",
        "9f86d081884c7d659a2f",
        "me@example.org",
    ]
    settings = {f"hparams.{name}": 1 for name in names + tokens} | {"optim": "paged_adamw_32bit"}
    kept = {f"hparams.{name}": 1 for name in names} | {"optim": "paged_adamw_32bit"}
    kept |= {f"hparams.(name left out {number})": 1 for number in range(1, len(tokens) + 1)}
    assert allowed.only_allowed("settings", settings) == kept


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://host:443/a?sig=x@secret", "https://host:443/a"),
        ("ftp://me:p@ss/word@host/a", "ftp://host/a"),
        ("s3://key@bucket/a", "s3://bucket/a"),
        ("no answer for url: /a/b?token=secret (refused)", "no answer for url: /a/b (refused)"),
        ("http://localhost:9000/a@b/c", "http://localhost:9000/a@b/c"),
        ("s3://bucket/run#1/a", "s3://bucket/run#1/a"),
    ],
)
def test_a_url_keeps_its_place_and_loses_its_secrets(text, shown):
    assert without_secrets(text) == shown


@pytest.mark.contained_error
def test_only_an_error_of_our_own_is_shown_with_its_text(said):
    with Notices().guard("the user's"):
        os.environ["A_SECRET_NAME"]
    Notices().failed("ours", ValueError("its text"))
    assert ("KeyError at" in said[0], "A_SECRET_NAME" in said[0], "its text" in said[1]) == (
        True,
        False,
        True,
    )
