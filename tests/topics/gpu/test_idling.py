"""A GPU that waits for the host inside a step: each cause, at any step length, beside work that is hidden."""

from functools import partial

import pytest
import torch

from tests.helpers import Fit, Model, device_work, host_work, loader
from tests.helpers import host_work as sleep
from tests.helpers import torch_work as launch_slowly
from tests.planted import assert_names

SCALES = [pytest.param(1, id="short steps"), pytest.param(10, id="long steps", marks=pytest.mark.slow)]


@pytest.fixture
def card(sampled, gpu, driver, monkeypatch):
    """Its utilization follows its timeline, and the host's sleeps are on the virtual clock."""
    driver.set_card(0, busy_util=100)
    monkeypatch.setattr(torch.cuda.memory, "is_initialized", partial(host_work, 65))
    monkeypatch.setattr(torch.cuda, "empty_cache", torch.cuda.memory.empty_cache)
    return gpu


class Stepping(Model):
    """`scale` stretches every time."""

    def __init__(self, inside, scale=1):
        super().__init__(backward=30 * scale)
        self.inside, self.scale = inside, scale

    def loss(self, batch):
        loss = super().loss(batch.to(self.device))
        device_work(30 * self.scale)
        self.inside(loss, self.scale)
        return loss


def matching(loss, scale):
    loss.item()
    sleep(35 * scale)  # matching


def hidden_matching(loss, scale):
    sleep(25 * scale)


def only_reading(loss, scale):
    loss.item()


def freeing(loss, scale):
    torch.cuda.empty_cache()  # freeing


def fit(inside, scale=1):
    return Fit(Stepping(inside, scale), loader(75 if scale == 1 else 58), log_every_n_steps=10)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 8], ids=["short steps", "long steps"])
def test_a_line_that_idles_the_gpu_for_a_third_of_each_step(card, scale):
    run = fit(matching, scale)
    finding = run.finding("gpu_underused")
    assert_names(finding.where, matching, "matching")
    assert finding.lost_s / run.summary.rank_zero.steady_steps == pytest.approx(0.035 * scale, rel=0.2)
    assert "move that work" in finding.advice


@pytest.mark.slow
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("inside", [hidden_matching, only_reading])
def test_host_work_that_the_gpu_hides_and_a_sync_alone_cost_nothing(card, inside, scale):
    assert fit(inside, scale).codes == []


@pytest.mark.slow
def test_freeing_the_cache(card):
    finding = fit(freeing).finding("gpu_underused")
    assert "empty_cache" in finding.advice
    assert_names(finding.where, freeing, "freeing")


@pytest.mark.slow
def test_a_loop_of_tiny_operations_is_not_told_to_raise_the_batch_size(card):
    class PerSample(Model):
        def loss(self, batch):
            for sample in batch.repeat(50, 1):
                self.slow(sample)
            return super().loss(batch)

    class Launching(torch.nn.PReLU):
        def forward(self, sample):
            launch_slowly(0.2)

    model = PerSample(backward=5)
    model.slow = Launching()
    finding = Fit(model, loader(75), log_every_n_steps=10).finding("gpu_underused")
    assert "slow is called 200 times for each batch" in finding.evidence
    assert "A larger batch would not help" in finding.advice


@pytest.mark.slow
def test_many_syncs_get_their_line_and_no_cause(card, monkeypatch):
    def reading(loss, scale):
        for _ in range(20):
            loss.item()  # reading

    card.sync_latency_s = 0.003
    finding = fit(reading).finding("gpu_underused")
    assert_names(finding.where, reading, "reading")
    assert finding.advice.startswith("To see the cause, set trace_steps=3.")


def test_long_steps_in_which_the_host_never_gets_ahead(gpu, driver):
    driver.set_card(0, buffered=0)

    class Launching(Model):
        def loss(self, batch):
            loss = super().loss(batch)
            host_work(400)
            loss.register_hook(lambda gradient: host_work(600))
            return loss

    finding = Fit(Launching(), loader(60), log_every_n_steps=20).finding("gpu_underused")
    assert ("never gets more than" in finding.evidence, finding.lost_s) == (True, None)
    assert "raise batch_size (now 4)." in finding.advice


@pytest.mark.slow
def test_one_activation_that_is_used_four_times_is_no_loop(card):
    class Reusing(Model):
        def loss(self, batch):
            batch = self.relu(self.relu(self.relu(self.relu(batch))))
            launch_slowly(40)
            return super().loss(batch)

    model = Reusing(backward=5)
    model.relu = torch.nn.ReLU()
    advice = Fit(model, loader(75), log_every_n_steps=10).finding("gpu_underused").advice
    assert "raise batch_size" in advice
