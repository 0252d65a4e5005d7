"""Utilization stands for its log interval, at any step length."""

import statistics

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_gpustats._topics.gpu.driver.poller import GpuPoller
from lightning_gpustats._topics.gpu.readings import ReadingCollector
from tests.helpers import Fit, Model, device_work, host_work, loader, wait_for_device

PREPARE = ReadingCollector.prepare


class MostlyIdle(Model):
    """The GPU works for the last fifth of a step, which is all that a look at the step's end would see."""

    step_ms = 2000

    def loss(self, batch):
        host_work(0.8 * self.step_ms)
        device_work(0.2 * self.step_ms)
        wait_for_device()
        return super().loss(batch)


@pytest.mark.slow
@pytest.mark.parametrize("step_ms", [300, 2000, 5000])
def test_the_drivers_buffer_covers_long_steps_with_one_query_for_each_interval(gpu, driver, step_ms):
    driver.set_card(0, busy_util=100)
    model = MostlyIdle()
    model.step_ms = step_ms
    run = Fit(model, loader(100), log_every_n_steps=50)
    assert list(run.series["gpu0/util_pct"].values()) == [pytest.approx(20, abs=5)] * 2
    assert run.finding("gpu_underused").lost_s == pytest.approx(0.8 * 97 * step_ms / 1000, rel=0.07)
    assert driver.calls(0)["samples"] == driver.calls(0)["utilization"] == 4  # With the start and the end.


def test_a_validation_is_in_the_chart_and_is_no_evidence_about_the_steps(gpu, driver):
    driver.set_card(0, busy_util=100)
    idle = LambdaCallback(on_validation_start=lambda *_: (wait_for_device(), host_work(5000)))
    run = Fit(
        Model(forward=200), loader(100), idle, val=loader(1), val_check_interval=75, log_every_n_steps=50
    )
    assert run.series["gpu0/util_pct"][99] < 70
    assert run.summary.gpus[0].util_pct == pytest.approx(100, abs=1)


def test_without_a_buffer_the_readings_move_through_the_step(gpu, driver, monkeypatch):
    delays_s, ask = [], GpuPoller.ask

    def note_delay(poller, step=None, in_s=None):
        if in_s is not None:
            delays_s.append(in_s)
        return ask(poller, step)

    driver.set_card(0, buffered=0)
    monkeypatch.setattr(ReadingCollector, "prepare", PREPARE)
    monkeypatch.setattr(GpuPoller, "ask", note_delay)
    Fit(MostlyIdle(), loader(50), log_every_n_steps=5)
    assert len(delays_s) == 10
    assert {int(delay_s / 0.4) for delay_s in delays_s[1:]} == {0, 1, 2, 3, 4}
    assert statistics.mean(delays_s[1:]) == pytest.approx(1, abs=0.15)
