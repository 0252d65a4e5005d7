"""Light steps chart what a fully marked twin does, and cost few calls."""

import math
import random
import sys
from collections import Counter

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_gpustats import watch
from lightning_gpustats._core import probes
from lightning_gpustats._core.clocks import CudaClock
from lightning_gpustats._core.ledger import Ledger
from lightning_gpustats._core.light_steps import OPENING_STEPS
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._records.labels import PHASES
from tests.helpers import Fit, Model, device_work, host_work, loader, wait_for_device

STEPS = 400
USUAL_MS = {"data": 1.0, "host": 0.5, "forward": 3.0, "backward": 5.0, "optimizer": 1.0, "callback": 0.2}
ON_HOST = ("data", "host", "callback")


def alike(choose):
    return lambda step: {}


def alternating(choose):
    first, second = choose.sample(["forward", "backward", "optimizer"], 2)
    period = choose.choice([2, 3, 5])
    return lambda step: {first: 8, second: 1} if step % period else {first: 1, second: 8}


def at_random(choose):
    spread = choose.choice([0.05, 0.2, 0.9])
    parts = choose.sample(sorted(USUAL_MS), 3)
    table = [
        {part: USUAL_MS[part] * choose.uniform(1 - spread, 1 + spread) for part in parts}
        for _ in range(STEPS)
    ]
    return table.__getitem__


def drifting(choose):
    part = choose.choice(sorted(USUAL_MS))
    begins = choose.choice([0, 180])
    ms_per_step = choose.choice([0.01, 0.05])
    return lambda step: {part: USUAL_MS[part] + ms_per_step * max(0, step - begins)}


def turning_slower(choose):
    part = choose.choice(sorted(USUAL_MS))
    begins = choose.randrange(150, 300)
    return lambda step: {part: USUAL_MS[part] + 6 * (step >= begins)}


def with_a_periodic_long_one(choose):
    part = choose.choice(sorted(USUAL_MS))
    period = choose.choice([7, 16, 50, 64])
    return lambda step: {} if (step + 1) % period else {part: 80}


def with_a_rare_long_one(choose):
    part = choose.choice(ON_HOST)
    steps = choose.sample(range(120, STEPS), 2)
    return lambda step: {part: 300} if step in steps else {}


PATTERNS = (
    *(alike, alternating, at_random, drifting),
    *(turning_slower, with_a_periodic_long_one, with_a_rare_long_one),
)


class Varying(Model):
    """`changes` gives a step's milliseconds, where they are not the usual ones."""

    def __init__(self, changes, waits_in=None, batches=1):
        super().__init__(pinned=waits_in != "transfer")
        self.changes, self.waits_in, self.batches = changes, waits_in, batches

    def ms_of(self, step):
        return {part: ms / self.batches for part, ms in (USUAL_MS | self.changes(step)).items()}

    def on_train_batch_start(self, batch, batch_idx):
        self.ms = {**self.ms_of(self.global_step), "transfer": 0}
        self.optimizers().optimizer.ms = self.ms["optimizer"]

    def loss(self, batch):
        host_work(self.ms["host"])
        loss = super().loss(batch)
        if self.waits_in == "forward":
            wait_for_device()
        return loss

    def on_train_batch_end(self, *arguments):
        if self.waits_in == "callback":
            wait_for_device()
        host_work(self.ms["callback"])


def fit(changes, waits_in="transfer", batches=1, **options):
    model = Varying(changes, waits_in, batches)
    data = loader(STEPS * batches, lambda batch: model.ms_of(batch // batches)["data"])
    return Fit(model, data, log_every_n_steps=50, accumulate_grad_batches=batches, **options)


def with_twin(monkeypatch, run):
    """Returns the run as it is, and with every step fully marked."""
    light = run()
    wait_for_device()
    monkeypatch.setattr(Tape, "set_light", lambda tape, is_light: None)
    return light, run()


def assert_charts_agree(light, twin):
    assert light.keys() == twin.keys()
    for step, step_ms in twin["time/step_ms"].items():
        assert light["time/step_ms"][step] == pytest.approx(step_ms, rel=1e-4), step
        assert light["time/data_ms"][step] == pytest.approx(twin["time/data_ms"][step], abs=step_ms / 200), (
            step
        )
        for key in twin.keys() & {f"time/{phase}_ms" for phase in PHASES}:
            assert light[key][step] == pytest.approx(twin[key][step], abs=step_ms / 10), (key, step)


def assert_same_steps(light, twin):
    for name in ("steady_steps", "step_median_ms", "step_p99_ms", "step_max_ms", "samples_per_s"):
        assert getattr(light, name) == pytest.approx(getattr(twin, name), rel=1e-4), name
    assert [(stall.step, stall.label) for stall in light.stalls] == [(s.step, s.label) for s in twin.stalls]


def check_against_twin(monkeypatch, pattern, seed):
    choose = random.Random(f"{pattern.__name__} {seed}")
    changes = pattern(choose)
    waits_in = choose.choice(["transfer", "forward", "callback"])
    batches = choose.choice([1, 1, 2])
    light, twin = with_twin(monkeypatch, lambda: fit(changes, waits_in, batches))
    assert_charts_agree(light.series, twin.series)
    assert_same_steps(light.summary.rank_zero, twin.summary.rank_zero)


@pytest.mark.parametrize("pattern", [alternating, with_a_rare_long_one])
def test_a_gpus_charts_are_those_of_a_fully_marked_twin(gpu, monkeypatch, pattern):
    check_against_twin(monkeypatch, pattern, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(13))
@pytest.mark.parametrize("pattern", PATTERNS)
def test_so_are_those_of_many_more_runs(gpu, monkeypatch, pattern, seed):
    check_against_twin(monkeypatch, pattern, seed)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 1, 2])
def test_a_cpus_charts_are_exactly_its_twins(clock, monkeypatch, ranks):
    changes = at_random(random.Random(1))
    options = {"devices": ranks, "strategy": "ddp_fork"} if ranks else {}
    runs = with_twin(monkeypatch, lambda: fit(changes, max_steps=120, **options))
    light, twin = ({key: by_step for key, by_step in run.series.items() if "time/" in key} for run in runs)
    assert light == {key: pytest.approx(by_step) for key, by_step in twin.items()}


def test_a_plain_loop_has_light_steps_too(gpu, monkeypatch):
    def run():
        charts = {}
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        records = count_records(monkeypatch)

        def log(values, step):
            for key, value in values.items():
                charts.setdefault(key, {})[step] = value

        with watch(device="cuda:0", loggers=[log]) as monitor:
            for batch in monitor.batches(loader(STEPS, lambda batch: batch % 3)):
                device_work(3)
                loss = model(batch).sum()
                loss.register_hook(lambda _: device_work(5))
                loss.backward()
                optimizer.step()
                wait_for_device()
        return charts, records["events"]

    (light, light_events), (twin, twin_events) = with_twin(monkeypatch, run)
    assert_charts_agree(light, twin)
    assert light_events < twin_events / 2


def count_records(monkeypatch):
    counts = Counter()
    record = torch.cuda.Event.record
    monkeypatch.setattr(torch.cuda.Event, "record", lambda *a: counts.update(events=1) or record(*a))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("waits_in", ["transfer", "callback"])
def test_a_first_long_step_on_the_gpu_gets_no_phase_that_was_not_seen(gpu, waits_in):
    long_steps = (232, 333)
    run = fit(lambda step: {"backward": 3000} if step in long_steps else {}, waits_in)
    series = run.series
    assert series["time/step_ms"][249] > 60
    assert (249 in series["time/data_ms"], 249 in series["time/optimizer_ms"]) == (True, False)
    assert series["time/backward_ms"][349] == pytest.approx(65, rel=0.05)  # The second is fully marked.
    assert [stall.label for stall in run.summary.rank_zero.stalls] == ["other/unsplit", "backward"]


@pytest.mark.slow
def test_the_finding_for_such_a_step_names_no_phase(gpu):
    finding = fit(lambda step: {"backward": 3000} if step == 232 else {}).finding("stalls")
    assert (finding.phase, finding.step, finding.where) == (None, 232, ())
    assert "1 stall in an unknown phase" in finding.evidence


def test_the_label_is_known_in_the_middle_of_a_light_step(clock):
    seen = set()

    def look(trainer, *arguments):
        tape = trainer.callbacks[0]._session.run.tape
        seen.add((tape.is_light, tape.label))

    Fit(Model(), loader(40), LambdaCallback(on_after_backward=look))
    assert seen == {(True, "other/LambdaCallback"), (False, "other/LambdaCallback")}


def test_a_checkpoint_in_a_light_step_ends_where_its_callback_does(clock):
    saver = ModelCheckpoint(every_n_train_steps=37)
    light = Fit(Model(forward=10), loader(120), saver, monitor={"modules": False})
    assert light.summary.rank_zero.checkpoints == 3
    assert light.summary.rank_zero.phases_ms["forward"] == pytest.approx(10)
    assert light.summary.budget_s["checkpoint"] == 0


def test_probes_meet_work_of_any_period():
    steps = [0]
    while steps[-1] < 100_000:
        steps.append(probes.next_probe(steps[-1]))
    for period in (2, 3, 5, 7, 16, 50):
        by_place = Counter(step % period for step in steps)
        expected = len(steps) / period
        assert all(abs(by_place[place] - expected) < 4 * math.sqrt(expected) for place in range(period))


def test_a_steady_step_makes_few_calls_of_ours_and_few_events(gpu, monkeypatch):
    first, last = 2 * OPENING_STEPS, 2 * OPENING_STEPS + 500
    calls = Counter()
    records = count_records(monkeypatch)

    def count(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("lightning_gpustats"):
            calls[frame.f_code.co_name] += 1

    def begin():
        records.clear()
        sys.setprofile(count)

    def end():
        sys.setprofile(None)
        calls["events"] = records["events"]

    model = Model(forward=1, backward=2, at={first: begin, last: end})
    extras = (TQDMProgressBar(), ModelCheckpoint())
    Fit(
        model,
        loader(last + 1),
        *extras,
        logger=TensorBoardLogger("tb"),
        enable_progress_bar=True,
        log_every_n_steps=50,
    )
    assert calls.pop("events") / (last - first) < 1.5
    assert calls.total() / (last - first) < 40, calls.most_common(20)


def test_events_that_the_host_is_slow_to_record_do_not_pass_for_queued_work(gpu, monkeypatch):
    choose = random.Random(0)
    record = torch.cuda.Event.record
    monkeypatch.setattr(
        torch.cuda.Event, "record", lambda *a: host_work(choose.uniform(0, 0.4)) or record(*a)
    )
    records = count_records(monkeypatch)
    nothing_queued = {"forward": 0, "backward": 0, "optimizer": 0}
    table = [nothing_queued | {"host": choose.uniform(1, 5)} for _ in range(STEPS)]
    fit(table.__getitem__)
    assert records["events"] < 14 * OPENING_STEPS + 3 * (STEPS - OPENING_STEPS)


@pytest.mark.parametrize("begins", [205, 240, 246])
def test_work_that_moves_between_phases_unseen_is_charted_right_or_not_at_all(gpu, begins):
    series = fit(lambda step: {"forward": 7, "backward": 1} if step >= begins else {}).series
    for point in (249, 299, 349):
        moved_share = min(1.0, (point + 1 - begins) / 50)
        charted_ms = series["time/forward_ms"].get(point)
        assert charted_ms is None or charted_ms == pytest.approx(3 + 4 * moved_share, abs=1)
    assert {199, 349} <= series["time/forward_ms"].keys()


def test_a_jump_of_the_gpus_clock_is_not_taken_for_a_lead_for_good(gpu, monkeypatch):
    spans_of = CudaClock.spans
    jumps_s = [0.5]

    def spans_with_a_jump(device_clock, stamps):
        *spans, last = spans_of(device_clock, stamps) or [0.0]
        return [*spans, last + (jumps_s.pop() if jumps_s else 0.0)][: len(stamps) - 1]

    monkeypatch.setattr(CudaClock, "spans", spans_with_a_jump)
    held_up_by_the_host = {"host": 8, "forward": 0, "backward": 0, "optimizer": 0}
    rank = fit(lambda step: held_up_by_the_host, max_steps=150).summary.rank_zero
    assert (jumps_s, max(rank.leads_ms.values())) == ([], pytest.approx(0, abs=0.2))


def test_steps_are_folded_while_the_gpu_works_and_not_once_the_loop_has_waited_for_it(gpu, monkeypatch):
    class Waiting(Model):
        def training_step(self, batch, batch_idx):
            self.has_waited = False
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *arguments):
            wait_for_device()  # As Lightning does next, to read the loss that it logs.
            self.has_waited = True

    model = Waiting(forward=3, backward=5)
    fold = Ledger.fold
    folded_beside_idle_gpu = []

    def counting(ledger, marks):
        steps = fold(ledger, marks)
        folded_beside_idle_gpu.append(len(steps) * model.has_waited)
        return steps

    monkeypatch.setattr(Ledger, "fold", counting)
    run = Fit(model, loader(STEPS), log_every_n_steps=50)
    assert 0 < max(folded_beside_idle_gpu) < 8
    assert list(run.series["time/step_ms"]) == list(range(49, STEPS, 50))
