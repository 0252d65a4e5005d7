"""The run over time: the timeline, stalls and slowdowns."""

import os
import random
import re
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_gpustats._util import host
from tests.helpers import Fit, Model, SlowDisk, device_work, host_work, loader, trainer_with, wait_until
from tests.judging import judge
from tests.planted import assert_names

pytestmark = pytest.mark.slow

HEALTHY = "no bottleneck found"


class Paced(Model):
    """`ms_at` gives backward's extra time from the step."""

    def __init__(self, ms_at, **options):
        super().__init__(forward=20, backward=20, **options)
        self.ms_at = ms_at

    def loss(self, batch):
        loss = super().loss(batch)
        loss.register_hook(lambda _: device_work(self.ms_at(self.global_step)))
        return loss


def test_the_timeline_merges_as_the_run_grows_and_keeps_its_events(gpu):
    model = Model(forward=10, backward=20, validation=100)
    saver = ModelCheckpoint("saved", every_n_train_steps=500)
    run = Fit(
        model, loader(550), saver, val=loader(1), max_epochs=2, log_every_n_steps=10, plugins=[SlowDisk()]
    )
    timeline, rank = run.summary.timeline, run.summary.ranks[0]
    assert 128 <= len(timeline) <= 512
    assert (sum(point.steps for point in timeline), timeline[-1].step) == (1100 - 3 - 3, 1099)
    assert [point.time_s for point in timeline] == sorted(point.time_s for point in timeline)
    for point in filter(lambda point: point.steps, timeline):  # Light steps' phases are estimates.
        assert (point.phases_ms["forward"], point.phases_ms["backward"]) == pytest.approx((10, 20), abs=0.5)
    # A reading covers its whole log interval, and the GPU idles while a checkpoint is written.
    idler = [point for point in timeline if point.util_pct not in (80, None)]
    assert [(point.step // 20 * 20, point.util_pct < 80) for point in idler] == [(500, True), (1000, True)]
    assert {point.mem_used_mib for point in timeline} == {10000, None}
    for event in ("validation", "checkpoint"):
        assert sum(point.events.get(event, 0) for point in timeline) == 2
    assert (rank.step_median_ms, rank.step_p99_ms, rank.step_max_ms) == pytest.approx((30, 30, 30), rel=0.02)
    assert len(run.saved["timeline"]) == len(timeline)


def test_one_long_stall_is_not_spread_over_the_steps(clock, capsys):
    run = Fit(Model(forward=20), loader(400, lambda batch: 10_000 * (batch == 250)))
    assert run.codes == ["stalls"]
    finding, rank = run.finding("stalls"), run.summary.ranks[0]
    assert (finding.lost_s, finding.step, finding.phase) == (pytest.approx(10), 250, "data")
    assert "1 stall in data" in finding.evidence
    assert "num_workers" not in finding.advice
    assert (rank.step_median_ms, rank.step_max_ms) == pytest.approx((20, 10_020), rel=0.02)
    assert re.search(r"Step +\S+ ms median", capsys.readouterr().out)


@pytest.mark.parametrize(("ms", "verdict"), [(250, "not enough to tell: a pause"), (700, "stalls")])
def test_one_brief_pause_is_no_verdict_on_a_very_short_run(clock, ms, verdict):
    run = Fit(Model(forward=2), loader(100, lambda batch: ms * (batch == 70)))
    assert run.summary.verdict.startswith(verdict)


def test_stalls_with_a_period(clock):
    finding = Fit(Paced(lambda step: 3000 * (step % 70 == 69)), loader(300)).finding("stalls")
    assert "4 stalls in backward" in finding.evidence
    assert "at step 69, 139, 209, 279. They come every 70 steps." in finding.evidence


def test_a_loader_that_stalls_often_is_input_bound(clock):
    assert Fit(Model(forward=20), loader(200, lambda batch: 400 * (batch % 8 == 7))).codes == ["input_bound"]


def test_a_sudden_slowdown_with_what_changed(gpu, driver):
    heat = {150: lambda: driver.set_card(0, sm_clock=1000)}
    finding = Fit(Paced(lambda step: 40 * (step >= 150), at=heat), loader(400)).finding("slowdown")
    assert (finding.phase, finding.step, finding.lost_s) == (
        "backward",
        pytest.approx(150, abs=3),
        pytest.approx(10, rel=0.05),
    )
    assert "from 40.0 ms to 80.0 ms, at step" in finding.evidence
    assert "clock fell from 1980 to 1000 MHz" in finding.evidence


def test_a_slowdown_beyond_four_times_is_no_stall(clock):
    assert Fit(Paced(lambda step: 400 * (step >= 100)), loader(200)).codes == ["slowdown"]


def test_a_gradual_slowdown_warns_once_while_the_run_goes_on(clock, said):
    def heard():
        return [line for line in said if "slowdown" in line]

    waiting = LambdaCallback(on_train_epoch_end=lambda *_: wait_until(heard))
    finding = Fit(Paced(lambda step: step), loader(150), waiting).finding("slowdown")
    assert "little by little" in finding.evidence
    assert "detach()" in finding.advice
    assert len(heard()) == 1


@pytest.mark.parametrize("steps", [200, 1200])
def test_want_of_a_core_is_no_slowdown_of_the_programs(clock, monkeypatch, steps):
    starved = []
    monkeypatch.setattr(host, "starved_s", lambda *thread: sum(starved) / 1000)
    monkeypatch.setattr(host, "starved_of_all_threads_s", lambda: 0.0)
    run = Fit(Paced(lambda step: starved.append(ms := 60 * (step >= steps / 2)) or ms), loader(steps))
    assert run.codes == []
    assert run.summary.verdict.startswith("not enough to tell: the machine got busier")


@pytest.mark.parametrize("is_stolen", [False, True])
def test_a_spell_of_stolen_time_is_no_slowdown(clock, monkeypatch, is_stolen):
    stolen = SimpleNamespace(seconds=0.0, read=lambda: 0.0)
    monkeypatch.setattr(host, "StolenTime", lambda: stolen)

    def extra_ms(step):
        stolen.seconds += 0.03 * (is_stolen and step >= 100)
        return 60 * (step >= 100)

    assert Fit(Paced(extra_ms), loader(200)).codes == ["slowdown"] * (not is_stolen)


def test_stolen_time_counts_from_the_first_reading_and_stands_where_it_cannot_be_read(monkeypatch):
    answers = iter([SimpleNamespace(steal=5000), SimpleNamespace(steal=5000 + 3 * os.cpu_count())])

    def cpu_times():
        for answer in answers:
            return answer
        raise OSError

    monkeypatch.setattr(psutil, "cpu_times", cpu_times)
    stolen = host.StolenTime()
    assert [stolen.read() for _ in range(3)] == [0, 3, 3]


def lengths(seed):
    draw = random.Random(seed)
    return lambda step: draw.lognormvariate(3.5, 0.7)


@pytest.mark.parametrize(
    "ms_at",
    [
        lengths(1),
        lengths(2),
        lambda step: 60 * (180 <= step < 200),
        lambda step: 60 * (step >= 285),
        lambda step: step % 100,
    ],
    ids=[
        "varying lengths",
        "other varying lengths",
        "a noisy spell",
        "a spell at the end",
        "each epoch sorted",
    ],
)
def test_what_is_neither(clock, ms_at):
    run = Fit(Paced(ms_at, validation=500), loader(100), val=loader(1), max_epochs=3)
    assert run.summary.verdict == HEALTHY


def test_batches_that_grow_explain_their_own_time(clock):
    class ByLength(Model):
        def loss(self, batch):
            host_work(len(batch))
            return super().loss(batch)

    growing = [torch.ones(20 + step, 2) for step in range(200)]
    rare = [torch.ones(3000 if step % 50 == 49 else 20, 2) for step in range(200)]
    assert [Fit(ByLength(), DataLoader(data, batch_size=None)).codes for data in (growing, rare)] == [[], []]


@pytest.mark.parametrize("as_batch", [lambda *parts: list(parts), lambda ids, image: {"ids": ids, 1: image}])
@pytest.mark.parametrize("grows", [True, False])
def test_any_of_a_batchs_tensors_may_be_the_one_that_grew(clock, as_batch, grows):
    class Resizing(Model):
        def loss(self, batch):
            host_work(20 + 40 * (self.global_step >= 100))
            return super().loss(batch[1])

    data = [
        as_batch(torch.arange(4), torch.ones(20 + 40 * (grows and step >= 100), 2)) for step in range(200)
    ]
    assert Fit(Resizing(), DataLoader(data, batch_size=None)).codes == ["slowdown"] * (not grows)


@pytest.mark.parametrize("is_long", [lambda step: step >= 100, lambda step: step in (20, 47, 90, 101)])
def test_a_large_image_does_not_hide_that_the_text_grew(clock, is_long):
    class Captioning(Model):
        def loss(self, batch):
            host_work(len(batch["text"]))
            return super().loss(batch["text"])

    image = torch.ones(3, 64, 64)
    data = [{"image": image, "text": torch.ones(400 if is_long(step) else 20, 2)} for step in range(200)]
    assert Fit(Captioning(), DataLoader(data, batch_size=None)).codes == []


NESTED = {
    "tokens in a dict in a tuple": lambda length: ({"input_ids": torch.ones(4, length)}, torch.ones(4)),
    "a list of images": lambda length: ([torch.ones(3, length)] * 4, [{"boxes": torch.ones(4)}] * 4),
}


@pytest.mark.parametrize("form", NESTED)
@pytest.mark.parametrize("is_long", [lambda step: step >= 100, lambda step: step % 50 == 40])
def test_longer_samples_in_a_nested_batch_explain_their_time(clock, form, is_long):
    class ByLength(Model):
        def loss(self, batch):
            host_work(400 if is_long(self.global_step) else 20)
            return super().loss(torch.ones(2))

    def codes(length_at):
        data = [NESTED[form](length_at(step)) for step in range(200)]
        return Fit(ByLength(), DataLoader(data, batch_size=None)).codes

    assert codes(lambda step: 400 if is_long(step) else 20) == []
    assert codes(lambda step: 20) in (["slowdown"], ["stalls"])


@pytest.mark.parametrize("unfreezes", [True, False])
def test_unfreezing_is_no_slowdown(clock, unfreezes):
    model = Paced(lambda step: 60 * (step >= 100))
    if unfreezes:
        model.layer.weight.requires_grad_(False)
        model.at = {100: model.layer.weight.requires_grad_}
    assert Fit(model, loader(200)).codes == ["slowdown"] * (not unfreezes)


def test_a_late_moment_at_which_the_weights_were_not_counted_hides_no_slowdown(clock):
    run = Fit(Paced(lambda step: 60 * (step >= 100)), loader(200)).summary
    timeline = list(run.timeline)
    for place in (-1, -8):
        timeline[place] = replace(timeline[place], trainable=None)
    assert judge(replace(run, timeline=tuple(timeline))).verdict == "slowdown"


def test_a_mapping_that_may_be_lazy_is_not_read(clock):
    reads = []

    class Lazy(Mapping):
        def __len__(self):
            return 4

        def __iter__(self):
            return iter(range(4))

        def __getitem__(self, key):
            reads.append(key)
            return torch.ones(4, 2)

    class Reading(Model):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

        def loss(self, batch):
            return super().loss(torch.ones(4, 2))

    data = DataLoader(range(60), collate_fn=lambda rows: Lazy())
    trainer_with().fit(Reading(), data)
    alone = reads.copy()
    reads.clear()
    Fit(Reading(), data)
    assert reads == alone


class Late(Model):
    def loss(self, batch):
        host_work(12)
        host_work(30 * (self.global_step >= 50 and self.slows))  # slower
        host_work(800 * (self.global_step in (30, 60) and not self.slows))  # stalling
        return super().loss(batch)


@pytest.mark.parametrize(("code", "marker"), [("slowdown", "slower"), ("stalls", "stalling")])
def test_the_line(sampled, code, marker):
    model = Late()
    model.slows = code == "slowdown"
    assert_names(Fit(model, loader(100)).finding(code).where, Late, marker)
