"""Where points land, and in which loggers."""

import functools
import re
import threading

import lightning.pytorch as pl
import pytest
import pytorch_lightning
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, ProgressBar, Timer
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from tensorboard.plugins.custom_scalar import layout_pb2

from lightning_gpustats import GPUStatsMonitor, GpuUsageLogger
from tests.helpers import (
    Fit,
    Model,
    Planted,
    TwoOptimizers,
    about,
    event_values,
    host_work,
    loader,
    read_csv,
    read_tensorboard,
    trainer_with,
)

KEYS = ("gpu0/util_pct", "gpu0/torch_allocated_mib", "host/rss_mib")
TIMED = {"intra_step_time": True, "inter_step_time": True}
SHAPES = {
    "automatic": (Model, {}),
    "accumulating": (Model, {"accumulate_grad_batches": 3}),
    "two optimizers": (TwoOptimizers, {}),
}


def assert_on_the_losses_axis(series):
    assert series["loss"]
    for key in KEYS:
        assert list(series[key]) == list(series["loss"]), key
    # The GPU has not finished a step when its point is logged, so a point with no earlier step has no times.
    assert list(series["time/intra_step_ms"]) in (list(series["loss"]), list(series["loss"])[1:])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("every", [1, 4])
def test_points_land_where_the_loss_does(gpu, shape, every):
    model, options = SHAPES[shape]
    run = Fit(model(forward=10), loader(14), monitor=TIMED, max_epochs=2, log_every_n_steps=every, **options)
    assert_on_the_losses_axis(run.series)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("saving", [{"every_n_train_steps": 4}, {}], ids=["step", "epoch"])
def test_points_land_where_the_loss_does_after_resuming(gpu, shape, saving):
    model, options = SHAPES[shape]
    first = ModelCheckpoint("saved", **saving)
    Fit(model(forward=10), loader(14), first, **options)
    options = {**options, "max_epochs": 3, "log_every_n_steps": 2}
    resumed = Fit(model(forward=10), loader(14), monitor=TIMED, ckpt=first.best_model_path, **options)
    assert min(resumed.series["loss"]) > 2
    assert_on_the_losses_axis(resumed.series)


@pytest.mark.parametrize("min_steps", [None, 9])
def test_the_step_that_stops_a_run_has_its_point(gpu, min_steps):
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step >= 7

    run = Fit(None, None, LambdaCallback(on_train_batch_end=stop), monitor=TIMED, min_steps=min_steps)
    assert 6 in run.series["loss"]
    assert_on_the_losses_axis(run.series)


@pytest.mark.parametrize(
    "stopper", ["the module", "a progress bar of the user's", "Timer", "a checkpoint's hook"]
)
def test_the_last_point_whoever_stops_the_run(gpu, stopper):
    class Stopping(Model):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step >= 7

    class Bar(ProgressBar):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step >= 7

    class StoppingOnSave(Model):
        def on_save_checkpoint(self, checkpoint):
            self.trainer.should_stop = True

    timer = Timer({"hours": 1})
    late = {"time_elapsed": {"train": 4000}}
    if stopper == "the module":
        run = Fit(Stopping(forward=100), monitor=TIMED)
    elif stopper == "a checkpoint's hook":
        saver = ModelCheckpoint("saved", every_n_train_steps=7)
        run = Fit(StoppingOnSave(forward=100), None, saver, monitor=TIMED)
    elif stopper == "Timer":
        run = Fit(Model(forward=100, at={6: lambda: timer.load_state_dict(late)}), None, timer, monitor=TIMED)
    else:
        run = Fit(None, None, Bar(), monitor=TIMED, enable_progress_bar=True)
    assert list(run.series["loss"]) == [4, 6]
    assert_on_the_losses_axis(run.series)


def test_an_interval_of_our_own(gpu):
    assert list(Fit(monitor={"log_every_n_steps": 8}).series["gpu0/util_pct"]) == [7, 15]


def test_a_reading_is_logged_under_the_step_that_asked_for_it(gpu, driver):
    rising = {step: lambda step=step: driver.set_card(0, util=step) for step in range(20)}
    assert Fit(Model(at=rising)).series["gpu0/util_pct"] == {4: 4, 9: 9, 14: 14, 19: 19}


def test_tensorboard_csv_and_mlflow_get_the_same_values_from_the_training_thread(gpu, tmp_path):
    threads = []

    class Watched(CSVLogger):
        def log_metrics(self, metrics, step=None):
            threads.append(threading.current_thread())
            super().log_metrics(metrics, step)

    loggers = [Watched("csv"), TensorBoardLogger("tb"), MLFlowLogger(tracking_uri=(tmp_path / "ml").as_uri())]
    series = Fit(Model(forward=400), monitor={"stats": "all"}, logger=loggers).series
    board, flow = read_tensorboard(loggers[1].log_dir), loggers[2]
    assert set(board) == set(series)
    for key, points in series.items():
        assert board[key] == pytest.approx(points, rel=1e-6, abs=1e-6)
        history = flow.experiment.get_metric_history(flow.run_id, key)
        assert {point.step: point.value for point in history} == pytest.approx(points)
    assert threads == [threading.current_thread()] * 4  # Lightning's own calls, and no more.


@pytest.mark.parametrize("changed_by", ["subclass", "instance"])
def test_a_tensorboard_logger_with_its_own_log_metrics_sees_our_values(gpu, changed_by):
    seen = set()

    class Own(TensorBoardLogger):
        def log_metrics(self, metrics, step=None):
            seen.update(metrics)

    logger = Own("tb") if changed_by == "subclass" else TensorBoardLogger("tb")
    if changed_by == "instance":
        logger.log_metrics = lambda metrics, step=None: seen.update(metrics)
    Fit(logger=logger)
    assert "gpu0/util_pct" in seen


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_patched_add_scalar_sees_our_keys(gpu, monkeypatch, where):
    seen, logger = set(), TensorBoardLogger("tb")
    owner = logger.experiment if where == "instance" else type(logger.experiment)
    add_scalar = owner.add_scalar

    @functools.wraps(add_scalar)
    def listening(*arguments):
        seen.add(arguments[-3])
        add_scalar(*arguments)

    monkeypatch.setattr(owner, "add_scalar", listening)
    Fit(logger=logger)
    assert {"gpu0/util_pct", "time/step_ms", *read_tensorboard(logger.log_dir)} <= seen


def test_the_users_dict_and_metrics_are_left_alone(gpu):
    own = {"mine": 1.0}

    def log(trainer, *_):
        trainer.logger.log_metrics(metrics=own, step=trainer.global_step - 1)

    run = Fit(None, None, LambdaCallback(on_train_batch_end=log))
    assert own == {"mine": 1.0}
    trainer = run.trainer
    assert {*trainer.callback_metrics, *trainer.logged_metrics, *trainer.progress_bar_metrics} == {"loss"}
    assert list(run.series["gpu0/util_pct"]) == [4, 9, 14, 19]


def test_our_own_calls_of_a_slow_logger_are_reported_as_ours(clock):
    class Remote(CSVLogger):
        def log_metrics(self, metrics, step=None):
            host_work(200)
            super().log_metrics(metrics, step)

    run = Fit(None, loader(21), logger=Remote("csv"), monitor={"log_every_n_steps": 5}, log_every_n_steps=10)
    assert run.summary.rank_zero.other_s == pytest.approx({"Remote": 0.4, "GPUStatsMonitor": 0.4})


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_other_stages_are_monitored_under_their_own_prefix(gpu, driver, stage):
    driver.set_card(0, util=80)
    monitor = GPUStatsMonitor(**TIMED)
    trainer = trainer_with(monitor)
    getattr(trainer, stage)(Model(validation=30), [loader(7, ms=50), loader(8, ms=50)])
    series = read_csv(trainer.logger.log_dir)
    assert all(key.startswith(f"{stage}/") for key in series)
    assert series[f"{stage}/gpu0/util_pct"] == {4: 80, 9: 80, 14: 80}
    assert series[f"{stage}/time/forward_ms"][14] == series[f"{stage}/time/intra_step_ms"][14] == about(30)
    assert series[f"{stage}/time/data_ms"][14] == about(20)
    assert (monitor.summary.stage, monitor.summary.steps) == (stage, 15)


@pytest.mark.parametrize("breakdown", [True, False])
def test_intra_and_inter_step_time_from_the_first_step_on_the_devices_clock(gpu, breakdown):
    options = {**TIMED, "step_breakdown": breakdown, "report": breakdown}
    model = Model(forward=10, backward=20, validation=500)
    run = Fit(
        model, loader(6, ms=50), val=loader(2), monitor=options, log_every_n_steps=1, val_check_interval=4
    )
    assert run.series["time/intra_step_ms"] == dict.fromkeys(range(1, 6), about(30))
    # Each point has the step before it. The first batch has no compute to hide behind, and the fifth
    # hides behind validation.
    assert list(run.series["time/inter_step_ms"].values()) == [about(ms) for ms in (50, 20, 20, 20, 0)]


def test_legacy_names(gpu, driver):
    driver.set_card(1, fan=40)
    with pytest.warns(FutureWarning, match="GPUStatsMonitor"):
        monitor = GpuUsageLogger(
            True, True, True, True, True, True, stats=(), step_breakdown=False, legacy_names=True
        )
    run = Fit(monitor=monitor, devices=[1], logger=TensorBoardLogger("tb"))
    last = {key: series[19] for key, series in read_tensorboard(run.trainer.logger.log_dir).items()}
    del last["loss"]
    assert last == {
        "device_id: 1/utilization.gpu (%)": 81,
        "device_id: 1/memory.used (MB)": 11000,
        "device_id: 1/memory.free (MB)": 70079,
        "device_id: 1/utilization.memory (%)": 31,
        "device_id: 1/fan.speed (%)": 40,
        "device_id: 1/temperature.gpu (°C)": 51,
        "device_id: 1/temperature.memory (°C)": 61,
        "batch_time/intra_step (ms)": about(100),
        "batch_time/inter_step (ms)": about(0),
    }


def test_legacy_names_do_not_break_a_csv_in_an_ascii_locale(gpu, monkeypatch):
    monkeypatch.setattr("locale.getpreferredencoding", lambda do_setlocale=True: "ascii")
    series = Fit(monitor={"legacy_names": True, "temperature": True}).series
    assert "device_id: 0/temperature.gpu (C)" in series
    assert all(key.isascii() for key in series)


@pytest.mark.parametrize("legacy_names", [False, True])
@pytest.mark.parametrize("prefix", ["", "run"])
def test_the_custom_scalars_layout_has_a_chart_for_each_quantity(driver, clock, legacy_names, prefix):
    options = {"devices": [0, 2], "legacy_names": legacy_names, "temperature": True, "fan_speed": True}
    run = Fit(
        Model(forward=400, validation=400), monitor=options, logger=TensorBoardLogger("tb", prefix=prefix)
    )
    run.trainer.test(run.model, loader())
    folder = run.trainer.logger.log_dir
    *_, stored = (value for _, value in event_values(folder) if value.tag == "custom_scalars__config__")
    layout = layout_pb2.Layout.FromString(stored.tensor.string_val[0])
    tags = read_tensorboard(folder)
    lines = {
        (category.title, chart.title): [tag for tag in tags if re.match(chart.multiline.tag[0], tag)]
        for category in layout.category
        for chart in category.chart
    }
    assert {title for title, _ in lines} == {
        f"{title}{stage}"
        for title in ("Overview", "Other phases", "Rank 0", "GPUs", "All GPUs")
        for stage in ("", " (test)")
    }
    assert {len(found) for (title, _), found in lines.items() if title.startswith("GPUs")} == {2}
    assert {len(found) for (title, _), found in lines.items() if "Other" in title} == {1}
    charted = {tag for found in lines.values() for tag in found}
    assert {tag for tag in tags if re.search(r"gpu\d|device_id|time/", tag)} <= charted


class StandaloneModel(Planted, pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize(("namespace", "model"), [(pl, Model), (pytorch_lightning, StandaloneModel)])
def test_one_class_serves_both_namespaces(gpu, driver, namespace, model):
    driver.set_card(0, util=80)
    run = Fit(model(forward=10, backward=20), namespace=namespace)
    assert run.values("gpu0/util_pct") == {80}
    assert run.series["time/backward_ms"][19] == about(20)
    assert run.saved["steps"] == 20
    refusal = namespace.utilities.exceptions.MisconfigurationException
    Fit(model(), namespace=namespace, monitor={"strict": True}, logger=False, raises=refusal)
