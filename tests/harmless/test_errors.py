"""Errors, ours and the user's: the run's result stays, and each is said once."""

import errno
import gc
import os
import signal
import threading
import warnings

import psutil
import pytest
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._core.run import Run
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._outputs import files
from lightning_gpustats._topics.gpu.driver.history import CardHistory
from lightning_gpustats._topics.gpu.driver.nvidia.nvml import NvmlSource
from lightning_gpustats._topics.gpu.readings import ReadingCollector
from lightning_gpustats._util import host
from lightning_gpustats._util.notices import Notices
from tests.faulting import ALL_POINTS, WITH_A_GAP, fit_with_fault, smi_children
from tests.helpers import Fit, Model, loader, read_csv, trainer_with

contained = pytest.mark.contained_error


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
    assert ("ConnectionError at" in line, "no route" in line) == (True, False)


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
    assert 1 <= len(said) <= 5  # Once for each measurement that needed it.
    assert all("AssertionError at" in line for line in said)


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


@contained
@pytest.mark.parametrize("method", ["__init__", "start"])
def test_a_collector_that_cannot_start_spares_the_others(gpu, monkeypatch, method):
    monkeypatch.setattr(ReadingCollector, method, None)
    summary = Fit().summary
    assert (summary.steps, summary.gpus, len(summary.not_measured)) == (20, (), 1)


def test_parts_that_run_out_of_files_share_a_warning_and_each_list_their_gap(said):
    notices = Notices()
    for part in ("the cores", "the settings", "the cores"):
        with notices.guard(f"reading {part}", part):
            raise OSError(errno.EMFILE, "Too many open files")
    (line,) = said
    assert "too many open files" in line
    assert notices.not_measured == ["the cores", "the settings"]
