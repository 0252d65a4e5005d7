"""Advice to move work to the background must leave torch's own threads their cores."""

from dataclasses import replace

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_gpustats._records.loading import Loader
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._util import clock as _time
from tests.helpers import Fit, Model, SlowDisk, loader
from tests.judging import judge


def advice_on(cores, *, load_ms=40.0, compute_ms=20.0, loading_cores=1.0, clock="host"):
    """For a run without workers, whose torch has a thread for each core."""
    phases_ms = {"data": load_ms, "forward": compute_ms}
    seconds = {phase: ms / 10 for phase, ms in phases_ms.items()}
    rank = Rank(0, steady_steps=100, steady_batches=100, phases_ms=phases_ms, seconds=seconds)
    rank = replace(
        rank,
        loaders=(Loader("Rows", "data", {"num_workers": 0}),),
        compute_cores=0.9 * cores,
        loading_cores=loading_cores,
    )
    settings = {"cpu_cores": float(cores), "torch_threads": cores}
    run = Summary(1, "fit", "finished", 100, sum(seconds.values()), seconds, ranks=(rank,))
    return judge(replace(run, settings=settings, clock=clock)).findings[0].advice


@pytest.mark.parametrize(
    ("cores", "options", "advice"),
    [
        (2, {"load_ms": 20.0, "compute_ms": 40.0}, "Make each sample cheaper"),
        (2, {}, "Set num_workers=1 (now 0) together with torch.set_num_threads(1)"),
        (8, {}, "Set num_workers=2 (now 0) together with torch.set_num_threads(6)"),
        (2, {"loading_cores": 0.05}, "Set num_workers=3 (now 0). That should save about 4.0 s."),
        (2, {"clock": "device"}, "Set num_workers=1 (now 0)"),
    ],
    ids=["no gain", "two cores", "eight cores", "a slow disk", "on a GPU"],
)
def test_workers_are_advised_where_they_would_gain(cores, options, advice):
    assert advice in advice_on(cores, **options)


@pytest.mark.parametrize("is_busy", [True, False], ids=["serialising", "a slow disk"])
def test_saving_in_the_background_is_advised_where_it_would_overlap(clock, monkeypatch, is_busy):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0})
    monkeypatch.setattr(_time, "process_cpu_s", clock.now)
    if is_busy:
        monkeypatch.setattr(_time, "thread_cpu_s", clock.now)
    saver = ModelCheckpoint("saved", every_n_train_steps=5)
    run = Fit(Model(forward=100), loader(60), saver, plugins=[SlowDisk()])
    assert (run.summary.rank_zero.compute_cores, run.summary.rank_zero.saving_cores) == (1, is_busy)
    assert ("AsyncCheckpointIO" in run.finding("checkpoint_heavy").advice) != is_busy
    assert ("faster disk" in run.finding("checkpoint_heavy").advice) != is_busy
