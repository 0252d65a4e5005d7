"""How findings become a verdict, and when the evidence is too little for one."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.helpers import Fit, Model, host_work, loader, wait_until
from tests.topics.steady import HEALTHY, Slow, fit


def test_a_healthy_run_has_no_findings(gpu, said):
    run = fit(ModelCheckpoint("saved"), load_ms=80, model={"validation": 30}, val=loader(5))
    assert (run.summary.verdict, run.codes, said, run.summary.not_measured) == (HEALTHY, [], [], ())


def test_lightnings_own_small_costs_are_no_finding_in_a_toy(clock):
    toy = {"forward": 0.3, "backward": 0.3, "optimizer": 0.1}
    assert fit(Slow(0.4), load_ms=0.4, model=toy).summary.verdict == HEALTHY


def test_too_few_steps_are_not_enough_to_tell(gpu):
    run = fit(data=loader(20, 500))
    assert (run.summary.verdict, run.codes) == ("not enough to tell: 17 steady steps, and 50 are needed", [])


@pytest.mark.parametrize(
    ("steps", "each", "verdict"),
    [
        (8, 10, "input_bound"),
        (
            8,
            8,
            "not enough to tell: 5 steady steps of 40 batches in all, and 5 steps of 50 in all are needed",
        ),
        (
            7,
            16,
            "not enough to tell: 4 steady steps of 64 batches in all, and 5 steps of 50 in all are needed",
        ),
    ],
)
def test_under_accumulation_batches_are_the_evidence(clock, steps, each, verdict):
    run = Fit(Model(forward=20), loader(steps * each, 20), accumulate_grad_batches=each)
    assert run.summary.verdict == verdict


def test_a_few_long_steps_are_enough(gpu):
    assert fit(data=loader(20, 5000)).codes == ["input_bound"]


def test_time_that_no_hook_shows_is_not_called_healthy(clock):
    class Hidden(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: host_work(100) or 1)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    verdict = Fit(Hidden(forward=100), loader(103)).summary.verdict
    assert verdict == (
        "not enough to tell: 50% of the time after warm-up is not loading, forward, backward or the optimizer"
    )


@pytest.mark.slow
@pytest.mark.parametrize("code", ["thermal_throttling", "gpu_fault", "memory_growth"])
def test_a_grave_finding_warns_once_while_the_run_goes_on(gpu, driver, said, code):
    plant = {
        "thermal_throttling": lambda: driver.set_card(0, heat_share=1, sm_clock=700),
        "gpu_fault": lambda: driver.set_card(0, ecc_uncorrected=3),
        "memory_growth": lambda: setattr(gpu, "allocated_mib", gpu.allocated_mib + 10),
    }[code]
    plan = {**dict.fromkeys(range(400), plant), 390: lambda: wait_until(lambda: said)}
    fit(data=loader(400), model={"at": plan})
    assert len(said) == 1
    assert code in said[0]


def test_findings_come_gravest_first(gpu, driver):
    driver.set_card(0, util=80, heat_share=1, sm_clock=900)
    run = fit(load_ms=300, model={"validation": 4000}, val=loader(10))
    assert run.codes == ["thermal_throttling", "validation_heavy", "input_bound"]


@pytest.mark.contained_error
def test_a_rule_that_raises_spares_the_others(clock, monkeypatch):
    monkeypatch.setattr("lightning_gpustats._topics.accounting.not_hidden_by_gpu", None)
    run = Fit(Model(forward=10), loader(60, 100))
    assert (run.codes, run.summary.not_measured[-1]) == (["input_bound"], "some findings")


@pytest.mark.slow
@pytest.mark.parametrize(("accumulate", "planted"), [(16, True), (1, False)])
def test_batches_count_as_evidence(clock, accumulate, planted):
    run = Fit(Model(forward=10), loader(40 * accumulate, 13), accumulate_grad_batches=accumulate)
    assert run.codes == ["input_bound"] * planted
    assert run.summary.verdict.startswith("not enough") != planted


@pytest.mark.contained_error
def test_a_run_is_not_called_healthy_where_a_rule_has_raised(clock, monkeypatch):
    monkeypatch.setattr("lightning_gpustats._topics.loading.advice.explain", None)
    assert fit(load_ms=300).summary.verdict == "not enough to tell: some of the checks failed"
