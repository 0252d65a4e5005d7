"""watch(trainer), on a real Trainer with planted times."""

import copy
import linecache
import os
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import transformers

from lightning_gpustats import watch
from lightning_gpustats._outputs import files
from tests.adapters.own_loop import Charts, phases
from tests.extras.hugging_face import planted
from tests.extras.hugging_face.planted import REAL_TOKENS, Net, Texts, trainer_for
from tests.helpers import device_work, event_values, host_work
from tests.planted import assert_names
from tests.sim.hugging_face import ArgumentsOnGpu, TrainerOnGpu


def train(trainer, *arguments, **options):
    with watch(trainer, **options) as monitor:
        trainer.train(*arguments)
    return monitor


def test_phases_and_tokens_are_right_under_accumulation(sampled):
    monitor = train(trainer_for(Texts(130, ms=30), gradient_accumulation_steps=2))
    summary = monitor.summary
    own = summary.rank_zero
    assert phases(monitor) == {
        "data": pytest.approx(60, abs=1),
        "forward": 40,
        "backward": 80,
        "optimizer": 10,
    }
    assert (summary.steps, summary.step, summary.front_end) == (65, 65, "transformers")
    assert own.samples_per_s * own.step_ms / 1000 == pytest.approx(8)
    assert own.throughput.tokens_per_s * own.step_ms / 1000 == pytest.approx(8 * REAL_TOKENS)
    assert files.read("out") == summary
    finding, padding = summary.findings
    assert (finding.code, "dataloader_num_workers" in finding.advice) == ("input_bound", True)
    assert padding.code == "padding_heavy"
    assert_names(finding.where, Texts.__getitem__, "loading")


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ({"logging_steps": 5}, [5, 10, 15, 20]),
        ({"logging_steps": 0.25, "logging_first_step": True}, [1, 5, 10, 15, 20]),
        ({"logging_strategy": "epoch", "num_train_epochs": 2}, [20, 40]),
    ],
)
def test_our_keys_reach_its_tracker_with_the_loss_and_nothing_else(clock, capsys, arguments, steps):
    class Noting(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **keywords):
            keys.update(logs)

    keys = set()
    trainer = trainer_for(Texts(20), report_to="tensorboard", given={"callbacks": [Noting()]}, **arguments)
    train(trainer)
    series = defaultdict(list)
    for step, value in event_values(next(Path("out").rglob("events*")).parent):
        series[value.tag].append((step, value.simple_value))
    assert [step for step, _ in series["train/time/step_ms"]] == [step for step in steps if step > 1]
    assert series["train/time/backward_ms"][-1] == (steps[-1], pytest.approx(40))
    assert [step for step, _ in series["train/loss"]] == steps
    assert "time/" not in f"{capsys.readouterr().out} {keys} {trainer.state.log_history}"


def test_a_subclass_of_a_tracker_gets_them_in_the_call_with_the_loss(clock):
    class Noting(transformers.integrations.TensorBoardCallback):
        def on_log(self, args, state, control, logs, **keywords):
            calls.append((state.global_step, "loss" in logs, "time/step_ms" in logs))

    calls = []
    train(trainer_for(Texts(10), logging_steps=5, given={"callbacks": [Noting()]}))
    assert calls == [(5, True, True), (10, True, True), (10, False, False)]


def test_dvclive_gets_no_call_of_ours_since_each_call_is_its_next_step(clock):
    class Noting(transformers.integrations.DVCLiveCallback):
        def __init__(self):
            self._initialized = False

        def on_train_begin(self, *args, **keywords):
            pass

        def on_log(self, args, state, control, logs, **keywords):
            calls.append((state.global_step, "loss" in logs))

    calls = []
    train(trainer_for(Texts(10), logging_steps=5, given={"callbacks": [Noting()]}), log_every_n_steps=4)
    assert calls == [(5, True), (10, True), (10, False)]


def test_an_interval_and_loggers_of_the_users_own(clock):
    charts = Charts()
    train(trainer_for(Texts(20)), loggers=charts, log_every_n_steps=8)
    assert list(charts["time/step_ms"]) == [8, 16, 20]


def test_evaluation_and_saving_are_found_and_their_advice_has_its_names(clock, monkeypatch):
    def slow_metrics(predictions):
        host_work(100)
        return {}

    monkeypatch.setattr(transformers.trainer, "rotate_checkpoints", lambda **_: host_work(900), raising=False)
    monkeypatch.setattr(
        transformers.Trainer, "_rotate_checkpoints", lambda *_, **__: host_work(900), raising=False
    )
    given = {"eval_dataset": Texts(20, ms=12), "compute_metrics": slow_metrics}
    often = {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10}
    monitor = train(trainer_for(Texts(70), given=given, **often))
    summary = monitor.summary
    assert phases(monitor) == {"forward": 20, "backward": 40, "optimizer": 10}
    assert summary.budget_s["validation"] == pytest.approx(7 * (0.1 + 20 * 0.032))
    assert (summary.budget_s["checkpoint"], summary.rank_zero.checkpoints) == (pytest.approx(7 * 0.9), 7)
    loading_s = sum(
        s for label, s in summary.rank_zero.seconds.items() if label.startswith("validation/data")
    )
    assert loading_s == pytest.approx(7 * 20 * 0.012)
    advice = {finding.code: finding.advice for finding in summary.findings}
    assert ("eval_steps=10" in advice["validation_heavy"], "save_steps=10" in advice["checkpoint_heavy"]) == (
        True,
        True,
    )


def test_a_slow_callback_is_named(clock):
    class Plotting(transformers.TrainerCallback):
        def on_step_end(self, *args, **keywords):
            host_work(50)

    hook = Plotting.on_step_end
    finding = train(trainer_for(Texts(70), given={"callbacks": [Plotting()]})).summary.findings[0]
    assert (finding.code, "Plotting" in finding.evidence, Plotting.on_step_end) == (
        "callback_heavy",
        True,
        hook,
    )


def test_a_step_with_two_backward_passes(clock):
    class Adversarial(transformers.Trainer):
        def training_step(self, model, inputs, *others):
            self.compute_loss(model, inputs).backward()
            return super().training_step(model, inputs, *others)

    monitor = train(trainer_for(Texts(10), kind=Adversarial))
    assert phases(monitor) == {"forward": 40, "backward": 80, "optimizer": 10}


def test_a_shallow_copy_evaluates_its_own_model(clock):
    class Comparing(transformers.TrainerCallback):
        def on_train_end(self, *args, **keywords):
            twin = copy.copy(trainer)
            twin.model = twin.model_wrapped = Net(seen.append)
            twin.evaluate(Texts(2))

    seen = []
    trainer = trainer_for(Texts(2), given={"callbacks": [Comparing()]})
    train(trainer)
    assert len(seen) == 2


def test_an_error_leaves_a_report_with_its_line(clock):
    def fail(input_ids):
        if trainer.state.global_step == 6:
            raise KeyError("planted")  # failing

    trainer = trainer_for(Texts(10), Net(fail))
    with pytest.raises(KeyError, match="planted"):
        train(trainer)
    summary = files.read("out")
    assert (summary.status, summary.verdict, summary.steps) == ("failed", "crash", 6)
    assert_names(summary.findings[0].where, fail, "failing")
    assert not hasattr(type(trainer).training_step, "__wrapped__")


def test_a_hang_is_named_with_its_line(said):
    def stick(input_ids):
        if trainer.state.global_step == 6:
            host_work(2500)

    trainer = trainer_for(Texts(8), Net(stick))
    train(trainer, hang_after_s=0.5)
    assert re.search(r"forward +\S+ in host_work", "".join(said))


def test_a_resumed_run_keeps_the_losss_axis(clock):
    train(trainer_for(Texts(20), save_strategy="steps", save_steps=8, logging_steps=4))
    charts = Charts()
    summary = train(trainer_for(Texts(20), logging_steps=4), "out/checkpoint-8", loggers=charts).summary
    assert (summary.steps, summary.step, list(charts["time/step_ms"])) == (12, 20, [12, 16, 20])


def test_a_resumed_run_adds_the_totals_up_to_its_checkpoint(clock):
    saving = {"save_strategy": "steps", "save_steps": 8, "logging_steps": 4}
    train(trainer_for(Texts(20), **saving))
    second = train(trainer_for(Texts(20), **saving), "out/checkpoint-8").summary
    assert (second.lineage.steps, second.lineage.runs) == (20, 2)
    assert second.lineage.wall_s - second.wall_s == pytest.approx(8 * 0.07, abs=0.05)
    third = train(trainer_for(Texts(20), **saving), "out/checkpoint-16").summary
    assert (third.steps, third.lineage.steps, third.lineage.runs) == (4, 20, 3)
    assert not list(Path("out").glob("checkpoint-*/*gpustats*"))


@pytest.mark.parametrize("stored", [None, "", "[]", '{"8": 1}'])
def test_a_resumed_run_says_where_the_earlier_totals_are_gone(clock, stored):
    train(trainer_for(Texts(20), save_strategy="steps", save_steps=8))
    totals = Path("out/_gpustats/checkpoint-totals.json")
    totals.unlink() if stored is None else totals.write_text(stored)
    summary = train(trainer_for(Texts(20)), "out/checkpoint-8").summary
    assert (summary.lineage.runs, "the runs before this one" in summary.not_measured) == (1, True)


@pytest.mark.parametrize("from_step", [0, 5])
def test_a_search_for_the_batch_size_reports_the_attempt_that_fitted(clock, from_step):
    def run_out(input_ids):
        if len(input_ids) > 3 and trainer.state.global_step >= from_step:
            raise RuntimeError("CUDA out of memory.")

    trainer = trainer_for(Texts(15), Net(run_out), auto_find_batch_size=True)
    monitor = train(trainer)
    summary = monitor.summary
    assert (summary.status, summary.steps) == ("finished", trainer.state.global_step)
    assert summary.settings["batch_size"] == trainer.state.train_batch_size < 4
    assert phases(monitor) == {"forward": 20, "backward": 40, "optimizer": 10}
    assert len(files.find("out")) == 1 + bool(from_step)


def test_predict_by_itself_is_a_run_and_training_keeps_the_summary(clock):
    trainer = trainer_for(Texts(6))
    with watch(trainer) as monitor:
        trainer.predict(Texts(70, ms=40))
        assert (monitor.summary.stage, monitor.summary.steps, monitor.summary.verdict) == (
            "predict",
            70,
            "input_bound",
        )
        assert phases(monitor) == {"data": pytest.approx(40, abs=1), "forward": 20}
        trainer.train()
        trainer.evaluate(Texts(2))
    assert (monitor.summary.stage, len(files.find("out"))) == ("fit", 3)


def test_where_never_stops_at_the_call_of_train(free_cores):
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=500)
    )
    summary = train(trainer_for(Texts(600), model, given={"optimizers": (None, None)})).summary
    lines = [linecache.getline(spot.file, spot.line) for spot in summary.rank_zero.hotspots]
    assert (any(lines), [line for line in lines if "trainer.train(" in line]) == (True, [])
    assert any(part.name.startswith("transformer.h.*") for part in summary.modules)


def test_a_watch_that_saw_no_batch_says_what_to_write(said):
    trainer = trainer_for(Texts(1))
    with watch() as monitor:
        trainer.train()
    assert "watch(trainer)" in monitor.summary.verdict
    with watch(trainer):
        pass
    assert ["saw no batch" in line for line in said[-2:]] == [True, True]


def test_what_the_trainer_tells_itself_is_refused():
    with pytest.raises(TypeError, match="leave device and first_step out"):
        watch(trainer_for(Texts(1)), first_step=3)


def test_on_the_simulated_gpu(gpu, monkeypatch):
    # transformers replaces its own module as it loads, so each file may hold another.
    monkeypatch.setattr(planted.transformers, "TrainingArguments", ArgumentsOnGpu)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda:0"
    model = Net(lambda input_ids: device_work(5))
    monitor = train(trainer_for(Texts(70), model, TrainerOnGpu, logging_steps=10))
    own = monitor.summary.rank_zero
    assert (monitor.summary.clock, own.phases_ms["forward"]) == ("device", pytest.approx(25))
    assert monitor.summary.gpus[0].util_readings >= 3  # A point has none if the last query is still out.
    assert (own.throughput.padding_pct, own.padded_rows.longest) == (25, REAL_TOKENS)


def test_a_loader_that_gives_more_than_a_step_trains_on_has_no_samples_a_second(clock):
    class Slicing(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(Texts(40), 16)

    own = train(trainer_for(Texts(40), kind=Slicing)).summary.rank_zero
    assert (own.steady_steps, own.samples_per_s) == (7, None)
