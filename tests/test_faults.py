"""Each fault leaves the training's result unchanged, is said once, leaves a gap, and heals by itself."""

import errno
import gc
import os
import signal
import threading
import warnings

import psutil
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._core.run import Run
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._outputs import files
from lightning_gpustats._topics.gpu.driver.history import CardHistory
from lightning_gpustats._topics.gpu.driver.nvidia import smi as smi_source
from lightning_gpustats._topics.gpu.driver.nvidia.nvml import NvmlSource
from lightning_gpustats._util import host
from tests.helpers import Fit, Model, PollerSpy, loader, python, read_csv, trainer_with
from tests.sim import driver as sim

ALL_POINTS = list(range(4, 30, 5))
WITH_A_GAP = [4, 9, 24, 29]
contained = pytest.mark.contained_error


def fit_with_fault(begin, end, *callbacks, monitor=None, **options):
    """The fault lasts from step 10 to step 20 of 30, and each step takes 400 ms."""
    run = Fit(Model(forward=400, at={10: begin, 20: end}), loader(30), *callbacks, monitor=monitor, **options)
    unmonitored = Model()
    trainer_with(logger=False).fit(unmonitored, loader(30))
    assert torch.equal(run.model.layer.weight, unmonitored.layer.weight)
    return run


def faults(said):
    return [line for line in said if "does not report" not in line and "gpu_not_used" not in line]


@pytest.mark.parametrize(
    ("error", "cause"), [(sim.GPU_IS_LOST, "is lost"), (sim.NO_PERMISSION, "Permissions")]
)
def test_one_card_fails_while_the_others_go_on(gpu, driver, backend, said, error, cause):
    options = {"devices": [0, 1], "backend": backend, "temperature": True}
    run = fit_with_fault(
        lambda: driver.set_card(1, error=error), lambda: driver.set_card(1, error=0), monitor=options
    )
    for key in ("util_pct", "mem_used_mib", "power_w", "mem_temp_c"):
        assert (list(run.series[f"gpu0/{key}"]), list(run.series[f"gpu1/{key}"])) == (ALL_POINTS, WITH_A_GAP)
    assert run.values("gpus/util_pct_min") == {80}
    (line,) = faults(said)
    assert sim.uuid(1) in line
    assert cause in line
    assert ("gpu_fault" in run.codes) == (error == sim.GPU_IS_LOST)


@pytest.mark.parametrize(
    ("error", "cause"), [(sim.UNKNOWN, "Unknown Error"), (sim.VERSION_MISMATCH, "mismatch")]
)
def test_access_is_lost_in_mid_run(gpu, driver, backend, said, error, cause):
    def plant(code):
        driver.set(smi_error=code)  # With an unknown error, the stand-in exits with 0.
        driver.set_card(0, error=code)

    run = fit_with_fault(lambda: plant(error), lambda: plant(0), monitor={"backend": backend})
    assert list(run.series["gpu0/util_pct"]) == WITH_A_GAP
    assert list(run.series["time/step_ms"]) == list(run.series["gpu0/torch_peak_mib"]) == ALL_POINTS
    (line,) = faults(said)
    assert "gpu0" in line
    assert cause in line


def test_driver_and_library_are_mismatched_from_the_start(gpu, driver, smi, said):
    driver.set(init_error=sim.VERSION_MISMATCH, smi_error=sim.VERSION_MISMATCH)
    run = fit_with_fault(lambda: driver.set(init_error=0), lambda: None)
    assert run.series["gpu0/util_pct"][29] == 80
    assert min(run.series["gpu0/util_pct"]) > 10
    (line,) = said
    assert "gpu0" in line
    assert "version mismatch" in line


@pytest.mark.parametrize("error", [sim.UNKNOWN, sim.NOT_SUPPORTED])
@pytest.mark.parametrize(("call", "key"), [("temperature", "temp_c"), ("mem_temp", "mem_temp_c")])
def test_a_field_begins_to_fail(gpu, driver, backend, said, error, call, key):
    options = {"backend": backend, "temperature": True}
    run = fit_with_fault(
        lambda: driver.fail(0, **{call: error}), lambda: driver.fail(0, **{call: 0}), monitor=options
    )
    assert (list(run.series[f"gpu0/{key}"]), list(run.series["gpu0/util_pct"])) == (WITH_A_GAP, ALL_POINTS)
    (line,) = said
    assert f"{key} of gpu0" in line


def test_a_name_that_is_not_utf8(gpu, driver, backend, said, capsys):
    driver.set_card(0, name=sim.NAME_NOT_UTF8)
    assert Fit(monitor={"backend": backend}).values("gpu0/util_pct") == {80}
    (line,) = said
    assert "gpu0" in line
    assert "not UTF-8" in line
    assert capsys.readouterr().out.isascii()


def test_success_with_a_total_memory_of_zero(gpu, driver, backend, said):
    hollow, whole = {"mem_total": 0, "util": 0}, {"mem_total": 81559, "util": 80}
    options = {"backend": backend}
    run = fit_with_fault(
        lambda: driver.set_card(0, **hollow), lambda: driver.set_card(0, **whole), monitor=options
    )
    for key in ("mem_used_mib", "mem_free_mib", "util_pct"):
        assert list(run.series[f"gpu0/{key}"]) == WITH_A_GAP
    (line,) = said
    assert "total memory of 0" in line


def test_a_counter_resets(gpu, driver, clock, said):
    driver.set_card(0, power_share=0.5)

    def reset():
        driver.set_card(0, counters_since=clock.time, ecc_corrected=0)

    run = fit_with_fault(reset, lambda: None, monitor={"stats": "power, throttling, ecc"})
    assert run.series["gpu0/power_w"] == pytest.approx({**dict.fromkeys(ALL_POINTS, 400), 14: 300})
    assert run.series["gpu0/power_throttled_pct"] == pytest.approx(dict.fromkeys([4, 9, 19, 24, 29], 50))
    assert run.values("gpu0/ecc_corrected") == {0}
    assert run.summary.energy_j == pytest.approx(400 * 10)  # All but the interval of the reset.
    (line,) = said
    assert "gpu0" in line
    assert "reset" in line


def smi_children():
    return [child for child in psutil.Process().children(recursive=True) if child.name() == "nvidia-smi"]


@pytest.mark.parametrize(
    ("until", "points"), [(20, [4, 9, 14, 24, 29, 34, 39, 44, 49]), (42, [4, 9, 44, 49])]
)
def test_a_slow_query_is_skipped_over_and_a_late_one_is_not_charted(
    gpu, driver, backend, said, monkeypatch, until, points
):
    spy = PollerSpy(monkeypatch)

    def answer():
        assert len(smi_children()) <= 1
        driver.set(hang=0)
        spy.await_answer()

    model = Model(forward=400, at={10: lambda: driver.set(hang=sim.HANG_IN_SENSORS), until: answer})
    run = Fit(model, loader(50), monitor={"backend": backend})
    assert list(run.series["gpu0/util_pct"]) == points
    assert (
        list(run.series["time/step_ms"]) == list(run.series["gpu0/torch_peak_mib"]) == list(range(4, 50, 5))
    )
    assert run.summary.ranks[0].queries_skipped == (until - 15) // 5
    (line,) = said
    assert "gpu0" in line
    assert ("took 2 s" if until == 20 else "no answer") in line


@pytest.mark.parametrize("hang", [sim.HANG_IN_SENSORS, sim.HANG_EVERYWHERE])
def test_a_query_that_never_returns(gpu, driver, backend, said, hang):
    driver.set(hang=hang)
    run = Fit(monitor={"backend": backend})
    assert run.saved["steps"] == 20
    assert "gpu0/util_pct" not in run.series
    assert len(said) == 1
    assert smi_children() == []
    assert driver.references() == (
        backend == "nvml" and hang == sim.HANG_IN_SENSORS
    )  # No shutdown in mid-call.


def test_a_hung_nvidia_smi_is_killed_and_the_next_one_works(gpu, driver, smi, said, monkeypatch):
    spy = PollerSpy(monkeypatch)

    def outwait():
        spy.await_answer()
        assert smi_children() == []
        driver.set(hang=0)
        monkeypatch.setattr(smi_source, "READ_TIMEOUT_S", 60)

    def hang():
        driver.set(hang=sim.HANG_IN_SENSORS)
        monkeypatch.setattr(smi_source, "READ_TIMEOUT_S", 0.2)

    run = Fit(Model(forward=400, at={10: hang, 20: outwait}), loader(30), monitor={"backend": "nvidia-smi"})
    assert list(run.series["gpu0/util_pct"]) == WITH_A_GAP
    assert len(said) == 1


@pytest.mark.slow
def test_the_process_exits_though_the_driver_hangs(driver, smi, built):
    script = """if True:
        from tests.helpers import *
        from tests.sim.driver import Driver
        driver = Driver(os.environ["SIM_NVML_STATE"])
        for backend in ("nvidia-smi", "nvml"):
            driver.set(hang=0)
            Fit(Model(at={3: lambda: driver.set(hang=1)}), monitor={"devices": [0], "backend": backend})
    """
    result = python(
        "-W", "error::UserWarning:lightning_gpustats", "-c", script, env=sim.environment(built, os.environ)
    )
    assert result.stdout.count("fit finished") == result.stderr.count("given no answer") == 2
    assert not [p for p in psutil.process_iter(["exe"]) if p.info["exe"] == str(smi)]


@contained
def test_a_logger_that_raises_on_our_write(gpu, said):
    class Refusing(CSVLogger):
        refuses = False

        def log_metrics(self, metrics, step=None):
            if self.refuses and "gpu0/util_pct" in metrics:
                raise ConnectionError("no route")
            super().log_metrics(metrics, step)

    loggers = [Refusing("first"), CSVLogger("second")]
    begin, end = (lambda value=value: setattr(loggers[0], "refuses", value) for value in (True, False))
    fit_with_fault(begin, end, logger=loggers)
    first, second = (list(read_csv(logger.log_dir)["gpu0/util_pct"]) for logger in loggers)
    assert (first, second) == (WITH_A_GAP, ALL_POINTS)
    assert list(read_csv(loggers[0].log_dir)["loss"]) == ALL_POINTS
    (line,) = said
    assert "Refusing" in line
    assert "no route" in line


@contained
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder(gpu, said, monkeypatch, tmp_path, capsys, code):
    def write_half(fs, path, data):
        with open(path, "wb") as file:
            file.write(data[:50])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(LocalFileSystem, "pipe_file", write_half)
    assert fit_with_fault(lambda: None, lambda: None).summary.status == "finished"
    (line,) = said
    assert os.strerror(code) in line
    assert not list(tmp_path.rglob("*gpustats*"))
    out = capsys.readouterr().out
    assert "fit finished" in out
    assert "Saved" not in out


@contained
@pytest.mark.parametrize(
    "where",
    [
        (NvmlSource, "read"),
        (CardHistory, "add"),
        (host, "resident"),
        (Tape, "_mark"),
        (Tape, "end_batch"),
    ],
    ids=lambda where: f"{where[0].__name__}.{where[1]}",
)
def test_a_bug_of_our_own(gpu, said, where):
    def bug(*args, **kwargs):
        raise AssertionError("planted")

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("error", module="lightning_gpustats")
        run = fit_with_fault(lambda: patch.setattr(*where, bug), patch.undo)
    assert run.series["gpu0/util_pct"][29] == 80
    assert 1 <= len(said) <= 3  # Once for each measurement that needed it.
    assert all("AssertionError: planted" in line for line in said)


@contained
@pytest.mark.parametrize("where", ["_adapters.start.Context", "_core.run.status_after"])
def test_the_users_exception_comes_out_unchanged_whatever_fails_in_us(gpu, monkeypatch, said, where):
    own = ValueError("the user's")

    def fail():
        raise own

    monkeypatch.setattr(f"lightning_gpustats.{where}", None)
    run = Fit(Model(at={7: fail}), raises=ValueError)
    assert run.error is own
    assert own.__context__ is None
    assert len(said) == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, SystemExit], ids=str)
def test_an_interrupted_run_still_reports(gpu, capsys, how):
    def stop():
        if how is SystemExit:
            raise SystemExit(0)
        signal.raise_signal(how)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = trainer_with(monitor := Fit().monitor)
    try:
        trainer.fit(Model(forward=10, at={12: stop}), loader())
    except SystemExit:  # Lightning 2.2 swallows Ctrl-C, and later ones exit.
        pass
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (monitor.summary.status, monitor.summary.steps) == ("interrupted", trainer.global_step)
    assert list(read_csv(trainer.logger.log_dir)["gpu0/util_pct"]) == [4, 9]
    assert "fit interrupted" in capsys.readouterr().out


def test_a_run_whose_last_hook_never_came_is_not_called_finished(gpu):
    monitor = GPUStatsMonitor()
    trainer = trainer_with(LambdaCallback(on_exception=lambda *_: {}["a second error"]), monitor)
    with pytest.raises(KeyError):
        trainer.fit(Model(at={7: lambda: 1 / 0}), loader())
    Fit(monitor=monitor)  # As the process's exit would, this ends the first run.
    left = files.read(trainer.logger.log_dir)
    assert (left.status, left.steps) == ("interrupted", 7)


def test_forked_workers(driver, backend):
    options = {"devices": [0], "backend": backend}
    run = Fit(Model(), loader(10, num_workers=2), monitor=options, max_epochs=8, log_every_n_steps=1)
    assert run.values("gpu0/util_pct") == {80}
    assert run.summary.ranks[0].not_measured == ()


@pytest.mark.slow
def test_200_fits_leave_nothing_behind(gpu, driver, smi):
    def held():
        gc.collect()
        process = psutil.Process()
        runs = sum(type(thing) is Run for thing in gc.get_objects())
        return threading.active_count(), process.num_fds(), len(smi_children()), driver.references(), runs

    def fit(number):
        options = {"stats": "all", "backend": "nvidia-smi" if number % 4 == 0 else "nvml"}
        Fit(Model(), loader(1), monitor=options, log_every_n_steps=1)

    fit(0)
    before = held()
    for number in range(200):
        fit(number)
    assert held() == before
    assert driver.get("gpm_buffers") == 0
