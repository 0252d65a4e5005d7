"""The monitor is never the cause of trouble, whatever is around it."""

import contextlib
import io
import logging
import math
import sys
import threading
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner

from lightning_gpustats import GPUStatsMonitor, section
from lightning_gpustats._outputs import files
from lightning_gpustats._records.pauses import PausesOfRank
from lightning_gpustats._records.stacks import Hotspot
from lightning_gpustats._topics.pauses.debugging import DebugCollector
from lightning_gpustats._topics.pauses.garbage import GcPauseCollector
from tests.helpers import Fit, Model, about, loader, read_csv, trainer_with


class Recursing(io.StringIO):
    def write(self, text):
        return self.write(text)


def closed_file():
    with open("closed", "w") as file:
        return file


@pytest.mark.parametrize("stream", [Recursing, closed_file, lambda: None])
def test_no_stream_makes_printing_or_warning_raise(clock, monkeypatch, stream):
    handler = logging.StreamHandler(stream())
    monkeypatch.setattr(logging.getLogger("lightning_gpustats"), "handlers", [handler])
    with contextlib.redirect_stdout(stream()), contextlib.redirect_stderr(stream()):
        run = Fit()
    assert run.saved["status"] == "finished"


@pytest.mark.contained_error
def test_a_warning_shows_a_path_whole_and_without_its_escape_codes(clock, said):
    name = f"Работа \x1b[2J{'long ' * 30}end"
    Path(name).touch()
    Fit(logger=False, default_root_dir=f"{name}/below")
    lines = [line for line in said if "gpustats.json" in line]
    assert lines
    assert all(name.replace("\x1b", r"\x1b") in line and line.isprintable() for line in lines)


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", "Работа"), ("ascii", r"\u0420\u0430")])
def test_the_report_shows_a_name_as_well_as_the_stream_can(clock, encoding, shown):
    with open("out", "w", encoding=encoding) as out, contextlib.redirect_stdout(out):
        Fit(logger=CSVLogger("Работа"))
    assert shown in Path("out").read_text(encoding)


def test_lightnings_own_profiler_names_serve_as_decorators_too(clock):
    class Profiling(Model):
        def loss(self, batch):
            profile = self.trainer.profiler.profile
            with contextlib.ExitStack() as stack:
                stack.enter_context(profile("[LightningModule]Profiling.encode"))
                return profile("[Encoder].forward")(profile("[Strategy]Mine.decode")(super().loss))(batch)

    assert Fit(Profiling(forward=20)).summary.rank_zero.step_ms == about(20)


@pytest.mark.parametrize("ranks", [{}, {"strategy": "ddp_fork", "devices": 2}], ids=["alone", "ddp_fork"])
def test_settings_that_mean_never(gpu, ranks):
    run = Fit(val=loader(2), check_val_every_n_epoch=sys.maxsize, log_every_n_steps=math.inf, **ranks)
    settings = files.read(run.trainer.logger.log_dir).settings
    assert (settings["check_val_every_n_epoch"], settings["log_every_n_steps"]) == (sys.maxsize, "inf")
    run.trainer.save_checkpoint("saved.ckpt")
    assert torch.load("saved.ckpt")["callbacks"]["GPUStatsMonitor"]["steps"] == run.summary.steps
    run.trainer.test(run.model, loader(4))
    assert run.monitor.summary.stage == "test"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["with", "decorator", "decorator applied inside"])
@pytest.mark.parametrize("is_monitored", [False, True])
def test_a_graph_break_in_a_section_leaves_the_rest_compiled(clock, form, is_monitored):
    if form == "with" and torch.__version__ < "2.7":
        pytest.skip("this dynamo cannot resume inside a context manager of ours")

    def plain(x):
        x = x.cos().cos()
        torch._dynamo.graph_break()
        return x.exp().exp()

    decorated = section("decorated")(plain)

    def compute(x):
        x = x.sin()
        if form == "decorator":
            return decorated(x).tan().tan()
        if form == "decorator applied inside":
            return section("inside")(plain)(x).tan().tan()
        with section("inside"):
            x = x.cos().cos()
            torch._dynamo.graph_break()
            x = x.exp().exp()
        return x.tan().tan()

    operations = []

    def backend(graph, inputs):
        operations.extend(node for node in graph.graph.nodes if node.op == "call_method")
        return graph.forward

    def call():
        torch._dynamo.reset()
        torch.compile(compute, backend=backend)(torch.ones(2))

    Fit(Model(at={5: call})) if is_monitored else call()
    assert len(operations) == 7


def fail():
    raise ZeroDivisionError


def test_a_learning_rate_search_that_raises_leaves_no_run_open(gpu, capsys):
    model, monitor = Model(at={3: fail}), GPUStatsMonitor()
    model.lr, trainer = 0.1, trainer_with(monitor)
    with pytest.raises(ZeroDivisionError):
        Tuner(trainer).lr_find(model, loader(), early_stop_threshold=None)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gpustats")]
    assert monitor.summary is None or monitor.summary.status == "failed"
    assert Fit(monitor=monitor).summary.steps == 20


@pytest.mark.parametrize("inner_model", [Model, lambda: Model(at={2: fail})], ids=["ends", "raises"])
def test_another_trainer_inside_the_run_may_share_the_monitor(gpu, inner_model):
    monitor = GPUStatsMonitor()

    def fit_another():
        with contextlib.suppress(ZeroDivisionError):
            trainer_with(monitor, logger=False).fit(inner_model(), loader(4))

    run = Fit(Model(forward=100, at={7: fit_another}), monitor=monitor)
    assert list(run.series["gpu0/util_pct"]) == [4, 9, 14, 19]
    assert (run.summary.status, run.summary.steps) == ("finished", 20)


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end"])
def test_the_same_trainer_may_test_inside_its_fit(gpu, hook):
    def test(trainer, module):
        state = dict(vars(trainer.state))
        trainer.test(module, loader(6), verbose=False)
        vars(trainer.state).update(state)

    run = Fit(Model(forward=100, validation=500), None, LambdaCallback(**{hook: test}))
    assert (run.summary.stage, run.summary.status, run.summary.steps) == ("fit", "finished", 20)
    assert run.summary.budget_s["forward"] == pytest.approx(1.7)
    assert run.summary.budget_s["validation"] == pytest.approx(3)


@pytest.mark.parametrize(
    "make", [Mock, MagicMock, lambda: Mock(spec=TensorBoardLogger), lambda: MagicMock(spec=CSVLogger)]
)
def test_a_mock_logger_keeps_its_methods_and_their_calls(gpu, make):
    logger = make()
    logger.save_dir = logger.log_dir = logger.name = logger.version = "logs"
    methods = logger.log_metrics, logger.save
    Fit(logger=[logger])
    assert (logger.log_metrics, logger.save) == methods
    assert [call.kwargs["step"] for call in logger.log_metrics.call_args_list] == [4, 9, 14, 19]
    assert {"loss", "gpu0/util_pct"} <= logger.log_metrics.call_args.kwargs["metrics"].keys()


@pytest.mark.parametrize("stats", [("allocator", "power"), ("power",)])
def test_a_pluggable_allocator_costs_its_own_keys_alone(gpu, said, stats):
    gpu.has_pluggable_allocator = True
    run = Fit(monitor={"stats": stats})
    assert list(run.series["gpu0/util_pct"]) == list(run.series["time/step_ms"]) == [4, 9, 14, 19]
    assert not [key for key in run.series if "torch_" in key]
    assert (run.saved["status"], run.saved["steps"]) == ("finished", 20)
    assert run.summary.rank_zero.host_memory.mib
    (line,) = said
    assert "allocator" in line


@pytest.mark.parametrize("step", [0, 1, 3, 4, 9])
@pytest.mark.parametrize("steps_until_seen", [0, 2])
def test_a_device_side_assert_leaves_a_report(gpu, capsys, step, steps_until_seen):
    def raise_it():
        gpu.broken = True
        raise RuntimeError("the user's")

    at = {step: lambda: setattr(gpu, "broken", True), step + steps_until_seen: raise_it}
    run = Fit(Model(forward=100, at=at), raises=RuntimeError)
    assert str(run.error) == "the user's"
    assert (run.saved["status"], run.saved["steps"]) == ("failed", step + steps_until_seen)
    assert "RuntimeError" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("has_logger", [False, True])
def test_fifty_predictions_say_one_line_and_leave_the_first_ten_files(clock, capsys, said, has_logger):
    monitor, ids = GPUStatsMonitor(), []
    trainer = trainer_with(monitor, **({} if has_logger else {"logger": False}))
    for _ in range(50):
        trainer.predict(Model(validation=10), loader(2))
        ids.append(monitor.summary.run_id)
    assert (capsys.readouterr().out, len(said), len(set(ids))) == ("", 1, 50)
    assert "10 short runs of predict are saved" in said[0]
    saved = [files.read(str(path)).run_id for path in Path().rglob("gpustats*.json")]
    assert sorted(saved) == sorted(ids[:10])
    assert len(list(Path().glob("gpustats/*"))) == (0 if has_logger else 10)


@pytest.mark.slow
@pytest.mark.parametrize("shares", ["the monitor", "the folder", "nothing"])
def test_each_trial_of_a_sweep_keeps_its_own_report(clock, shares):
    shared, expected = GPUStatsMonitor(), {}
    for trial in range(12):
        monitor = shared if shares == "the monitor" else GPUStatsMonitor()
        logger = False if shares == "the folder" else CSVLogger("sweep", name=str(trial))
        trainer_with(monitor, logger=logger).test(Model(), loader(1), verbose=False)
        run_id = monitor.summary.run_id
        expected[Path(logger.log_dir if logger else f"gpustats/{run_id}", "gpustats.json")] = run_id
    assert {path: files.read(str(path)).run_id for path in Path().rglob("gpustats*.json")} == expected


@pytest.mark.contained_error
@pytest.mark.parametrize("bad", [5, ("text",), (Hotspot("data", seconds="long"),)], ids=str)
def test_one_bad_field_costs_that_field_alone(clock, monkeypatch, bad):
    evidence = [PausesOfRank(collections=bad, debug_modes=("anomaly",))]
    monkeypatch.setattr(GcPauseCollector, "evidence", lambda collector: evidence)
    monkeypatch.setattr(DebugCollector, "evidence", lambda collector: [])
    run = Fit()
    assert (run.saved["steps"], run.saved["ranks"][0]["debug_modes"]) == (20, ["anomaly"])
    assert "garbage collection" in run.saved["not_measured"]
    assert files.read(run.trainer.logger.log_dir) == run.summary


def test_a_long_prediction_is_told_of(clock, capsys, said):
    trainer_with(GPUStatsMonitor()).predict(Model(validation=1000), loader(11))
    assert "predict" in capsys.readouterr().out
    assert "no NVIDIA GPU" in said[0]


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_only_a_fit_charts_backward_and_optimizer(gpu, stage):
    trainer = trainer_with(GPUStatsMonitor())
    getattr(trainer, stage)(Model(validation=30), loader(15))
    keys = read_csv(trainer.logger.log_dir).keys()
    assert f"{stage}/time/forward_ms" in keys
    assert not [key for key in keys if "backward" in key or "optimizer" in key]
