"""TensorBoard's layout: what comes first, whose rate a chart shows, and the user's own charts."""

import re
import time

import lightning.pytorch as pl
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.plugins.custom_scalar import layout_pb2
from torch.utils.tensorboard import SummaryWriter

from lightning_gpustats._outputs import board_charts, board_files
from lightning_gpustats._outputs.tensorboard import Charts
from tests.helpers import Fit, Model, event_values, loader, read_tensorboard

USERS = {"Mine": {"Both": ["Multiline", ["a", "b"]], "Band": ["Margin", ["mean", "low", "high"]]}}


def shown(folder):
    *_, stored = (value for _, value in event_values(folder) if value.tag == "custom_scalars__config__")
    return layout_pb2.Layout.FromString(stored.tensor.string_val[0]).category


def test_the_loss_leads_beside_the_gpu_the_phases_and_the_jobs_rate(gpu):
    folder = Fit(logger=TensorBoardLogger("tb")).trainer.logger.log_dir
    tags = read_tensorboard(folder)
    lines = [tag for chart in shown(folder)[0].chart for tag in tags if re.match(chart.multiline.tag[0], tag)]
    assert lines[:4] == ["loss", "time/job_samples_per_s", "gpu0/util_pct", "gpu0/mem_used_mib"]
    assert {"time/data_ms", "time/forward_ms", "time/backward_ms", "time/optimizer_ms"} <= set(lines)


def test_runs_on_one_gpu_and_on_many_share_their_charts():
    one = board_charts.layout_for(["gpu0/util_pct"], "fit")["Overview"]
    assert one == board_charts.layout_for(["gpus/util_pct_mean"], "fit")["Overview"]
    (loss,) = one["Loss"][1]
    tags = ["train/loss", "val_loss_epoch", "section/loss_ms", "train/section/loss_ms", "epoch"]
    assert [tag for tag in tags if re.match(loss, tag)] == tags[:2]


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_epoch_end"])
def test_the_users_layout_survives_beside_ours(clock, hook):
    adding = LambdaCallback(**{hook: lambda trainer, _: trainer.logger.experiment.add_custom_scalars(USERS)})
    run = Fit(Model(forward=100, validation=100), None, adding, logger=TensorBoardLogger("tb"))
    run.trainer.test(run.model, loader())
    mine, *ours = shown(run.trainer.logger.log_dir)
    both, band = mine.chart
    assert (mine.title, list(both.multiline.tag), band.margin.series[0].upper) == ("Mine", ["a", "b"], "high")
    assert {"Overview", "Overview (test)"} <= {category.title for category in ours}


@pytest.mark.parametrize(("search_s", "titles"), [(60, ["Mine", "Overview"]), (-1, ["Mine"])])
def test_a_layout_far_back_is_found_or_left_alone(monkeypatch, search_s, titles):
    monkeypatch.setattr(board_files, "_CHUNK_BYTES", 17)
    monkeypatch.setattr(board_files, "MOST_SEARCH_S", search_s)
    with SummaryWriter("tb") as writer:
        writer.add_custom_scalars(USERS)
        writer.add_text("long", "x" * 500)
        Charts().add_keys(writer, ["time/step_ms"])
    assert [category.title for category in shown("tb")] == titles


@pytest.mark.parametrize("replicas", [2, 1], ids=["data parallel", "tensor parallel"])
def test_the_jobs_rate_counts_each_batch_once(gpu, monkeypatch, replicas):
    sampling = {"num_replicas": replicas, "rank": 0}
    monkeypatch.setattr(pl.strategies.DDPStrategy, "distributed_sampler_kwargs", sampling)
    model = Model(forward=1000, at={11: lambda: time.sleep(2.5)})  # Until rank zero has heard of the other.
    run = Fit(model, loader(20), strategy="ddp_fork", devices=2, use_distributed_sampler=False)
    assert 4 not in run.series["time/job_samples_per_s"]
    assert max(run.values("time/samples_per_s")) == pytest.approx(4, rel=0.01)
    assert max(run.values("time/job_samples_per_s")) == pytest.approx(4 * replicas, rel=0.01)
