"""The real threads on the real clock. Where the order of two things matters, a step waits for the first."""

from collections import Counter, deque
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._core.ranks.channel import RankChannel
from lightning_gpustats._outputs import files
from lightning_gpustats._topics.gpu.driver.poller import GpuPoller
from tests.helpers import Fit, Model, PollerSpy, host_work, loader, trainer_with, wait_until
from tests.sim import driver as sim


@pytest.fixture
def gpu(live_gpu):
    return live_gpu


def rows_by_step(run):
    header, *rows = Path(run.trainer.logger.log_dir, "metrics.csv").read_text().splitlines()
    return Counter(int(row.split(",")[header.split(",").index("step")]) for row in rows)


@pytest.fixture
def arrived(monkeypatch):
    """Each step and key that has reached rank zero's training thread, ready to be charted."""
    pairs, build = set(), RankChannel.__init__

    class Watched(deque):
        def append(self, point):
            super().append(point)
            pairs.update((point.step, key) for key in point.values)

    def build_watched(channel, *arguments):
        build(channel, *arguments)
        channel.points = Watched()

    monkeypatch.setattr(RankChannel, "__init__", build_watched)
    return pairs


class AwaitingTheDriver(Model):
    """Makes the driver prompt on any machine: a log point's step lasts until its readings have come."""

    def __init__(self, arrived, keys):
        super().__init__(forward=1)
        self.arrived, self.keys = arrived, keys

    def loss(self, batch):
        if self.global_rank == 0 and (self.global_step + 1) % self.trainer.log_every_n_steps == 0:
            wait_until(lambda: all((self.global_step, key) in self.arrived for key in self.keys))
        return super().loss(batch)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("every", [1, 5, 50])
def test_with_a_prompt_driver_each_log_point_is_one_call_and_one_row(gpu, arrived, ranks, every):
    keys = ["gpu0/util_pct"] if ranks == 1 else ["gpu0/util_pct", "gpu1/util_pct", "gpu1/torch_peak_mib"]
    options = {"strategy": "ddp_fork", "devices": 2} if ranks == 2 else {}
    steps = max(20, 3 * every)
    done = LambdaCallback(on_train_batch_start=lambda *_: gpu.wait())  # Or the last times could come late.
    run = Fit(
        AwaitingTheDriver(arrived, keys), loader(steps * ranks), done, log_every_n_steps=every, **options
    )
    points = list(range(every - 1, steps, every))
    rows = rows_by_step(run)
    assert (list(rows), max(rows[step] for step in points[:-1])) == (points, 1)
    assert [list(run.series[key]) for key in ("loss", *keys)] == [points] * (1 + len(keys))


def test_a_late_answer_is_charted_by_a_call_that_is_reported_as_ours(gpu, driver, arrived, monkeypatch):
    def answer():
        driver.set(hang=0)
        wait_until(lambda: (9, "gpu0/util_pct") in arrived)

    driver.set_card(0, util=80)
    model = Model(at={0: lambda: driver.set(hang=sim.HANG_IN_SENSORS), 10: answer})
    spy = PollerSpy(monkeypatch)
    model.at[9] = lambda: wait_until(lambda: spy.pollers[-1].running)
    run = Fit(model, loader(12), log_every_n_steps=10)
    assert run.series["gpu0/util_pct"] == {9: 80}
    assert rows_by_step(run)[9] == 2
    assert run.summary.rank_zero.other_s["GPUStatsMonitor"] > 0


def test_the_first_points_reading_is_not_taken_as_the_loop_starts(gpu, driver, arrived):
    def fill_memory():
        host_work(100)  # Time enough for a query that should not have been made.
        driver.set_card(0, mem_used=70000)

    model = AwaitingTheDriver(arrived, ["gpu0/mem_used_mib"])
    model.at = {0: fill_memory}
    assert Fit(model, loader(5)).series["gpu0/mem_used_mib"] == {4: 70000}


def test_the_file_is_refreshed_during_a_long_validation(gpu):
    def await_refresh(trainer, *_):
        path = Path(trainer.logger.log_dir, "gpustats.json")
        wait_until(lambda: path.exists() and files.read(str(path)).budget_s["validation"] > 0.1)
        seen.append(files.read(str(path)))

    seen = []
    Fit(Model(), loader(5), LambdaCallback(on_validation_batch_start=await_refresh), val=loader(1))
    assert [(report.status, report.steps) for report in seen] == [("running", 5)]


@pytest.mark.parametrize(("batches", "asked"), [(4, {None}), (5, {None, 4})])
def test_the_driver_is_not_asked_for_a_point_past_the_last_batch(gpu, monkeypatch, batches, asked):
    steps, ask = set(), GpuPoller.ask
    monkeypatch.setattr(GpuPoller, "ask", lambda poller, at=None, *a: steps.add(at) or ask(poller, at, *a))
    trainer_with(GPUStatsMonitor()).predict(Model(), loader(batches))
    assert steps == asked
