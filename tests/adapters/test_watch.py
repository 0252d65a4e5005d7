"""`watch` in one process, on the modelled GPU unless a test asks only for the clock."""

import contextlib
import copy
import importlib
import itertools
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric, wrappers
from lightning.fabric.loggers import CSVLogger
from torch._dynamo.utils import counters
from torch.optim import optimizer as optimizer_module

from lightning_gpustats import GPUStatsMonitor, watch
from lightning_gpustats._adapters import start
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.loader_info import describe_loader
from lightning_gpustats._outputs import files
from tests.adapters.own_loop import Charts, Net, Training, phases
from tests.helpers import (
    about,
    device_work,
    host_work,
    loader,
    read_csv,
    wait_for_device,
    wait_until,
)
from tests.topics.throughput.flop_helpers import needs_counting


@pytest.fixture
def heard(monkeypatch):
    """What a collector is told."""
    events, stock = [], start.all_collectors

    class Listener(Collector):
        def before_batch(self, batch):
            loop = self.context.job.loop
            events.append(
                (batch, self.context.tape.label, loop.loaders(), loop.epoch_length(), loop.objects())
            )

        def end_epoch(self):
            events.append("epoch")

    monkeypatch.setattr(start, "all_collectors", lambda context: [*stock(context), Listener(context)])
    return events


def test_a_plain_loop_gets_its_phases_and_its_cards_readings(gpu, driver):
    driver.set_card(2, util=82)
    torch.cuda.set_device(2)
    training, charts = Training(), Charts()
    with watch(loggers=[charts], log_dir="run") as monitor:
        for batch in monitor.batches(loader(100, ms=5)):
            training.step(batch)
    assert phases(monitor) == {"data": 5, "forward": 20, "backward": 40, "optimizer": 10}
    assert charts["time/step_ms"] == {49: about(75), 99: about(75)}
    assert charts["gpu2/util_pct"] == {49: 82, 99: 82}
    assert charts["time/samples_per_s"][99] == pytest.approx(4 / 0.075)
    assert "time/transfer_ms" not in charts
    assert monitor.summary == files.read("run")
    assert (monitor.summary.front_end, monitor.summary.status) == ("loop", "finished")


def test_a_loader_that_the_gpu_hides_costs_nothing(gpu):
    training = Training()
    with watch() as monitor:
        for batch in monitor.batches(loader(60, ms=30)):
            wait_for_device()
            training.model(batch).backward()
            training.optimizer.step()
    assert phases(monitor) == {"forward": 20, "backward": 40, "optimizer": 10}


@pytest.mark.parametrize("namespace", ["lightning.fabric", "lightning_fabric"])
def test_fabric_gives_the_device_the_loggers_the_copy_and_the_save(
    gpu, driver, heard, monkeypatch, namespace
):
    driver.set_card(1, util=81)
    package = importlib.import_module(namespace)
    fabric = package.Fabric(accelerator="cuda", devices=[1], loggers=CSVLogger("logs"))
    training, rows = Training(fabric), loader(10, ms=5)
    data = fabric.setup_dataloaders(rows)
    monkeypatch.setattr(package.wrappers, "move_data_to_device", lambda batch, _: device_work(3) or batch + 1)
    monkeypatch.setattr(fabric.strategy, "save_checkpoint", lambda **_: host_work(400))
    with watch(fabric, first_step=100, log_every_n_steps=5) as monitor:
        for _ in range(2):
            for batch in monitor.batches(data):
                training.step(batch)
            fabric.save("last.ckpt", {})
    summary, series = monitor.summary, read_csv(fabric.logger.log_dir)
    assert phases(monitor) == {"data": 5, "transfer": 3, "forward": 20, "backward": 40, "optimizer": 10}
    assert series["gpu1/util_pct"] == dict.fromkeys([104, 109, 114, 119], 81)
    assert (summary.rank_zero.checkpoints, summary.budget_s["checkpoint"]) == (2, pytest.approx(0.8))
    assert (summary.front_end, summary.settings["precision"]) == ("fabric", "32-true")
    assert summary == files.read(fabric.logger.log_dir)
    assert torch.equal(heard[0][0], next(iter(rows)))
    assert [event if event == "epoch" else event[1] for event in heard] == [
        "data/restart",
        *["data"] * 9,
        "epoch",
    ] * 2
    objects = {"module": training.model.module, "optimizer": training.optimizer.optimizer}
    assert heard[1][2:] == ([describe_loader(rows)], None, objects)
    assert heard[12][2:] == (
        [describe_loader(rows)],
        10,
        objects,
    )  # The first epoch has shown the loader's length.


def test_batches_are_the_same_objects_and_keep_their_length(clock):
    items = [object(), object()]
    with watch() as monitor:
        batches = monitor.batches(items)
        assert (len(batches), list(batches), list(batches)) == (2, items, items)
        assert list(monitor.batches(iter(items))) == items


def test_no_batch_is_kept_alive(clock):
    with watch() as monitor:
        references = list(map(weakref.ref, monitor.batches(loader(4))))
        assert [reference() for reference in references] == [None] * 4


def test_accumulation_makes_one_step_of_several_batches(gpu):
    training, charts = Training(), Charts()
    with watch(loggers=charts, log_every_n_steps=2) as monitor:
        for index, batch in enumerate(monitor.batches(loader(32))):
            training.model(batch).backward()
            if index % 4 == 3:
                training.optimizer.step()
            wait_for_device()
    assert (monitor.summary.steps, list(charts["gpu0/mem_used_mib"])) == (8, [1, 3, 5, 7])
    assert phases(monitor) == {"forward": 80, "backward": 160, "optimizer": 10}


def test_two_optimizers_make_one_step(gpu, heard):
    first, second = Training(), Training()
    with watch() as monitor:
        for batch in monitor.batches(loader(10)):
            first.step(batch)
            second.step(batch)
    assert (monitor.summary.steps, phases(monitor)) == (10, {"forward": 40, "backward": 80, "optimizer": 20})
    assert (heard[1][-1]["optimizer"], heard[1][-1]["optimizer2"]) == (first.optimizer, second.optimizer)


def test_a_closures_work_is_not_the_optimizers(gpu):
    model, calls = Net(), []
    optimizer = torch.optim.LBFGS(model.parameters(), lr=1e-3, max_iter=3, tolerance_change=0)

    def closure():
        calls.append(monitor.summary.steps)
        optimizer.zero_grad()
        (loss := model(torch.ones(2)) + model.weight.exp().sum()).backward()
        wait_for_device()
        return loss

    with watch() as monitor:
        for index in monitor.batches(range(6)):
            optimizer.step(closure) if index % 2 else optimizer.step(closure=closure)
    assert calls == sorted(list(range(6)) * 3)
    assert phases(monitor) == {"forward": 60, "backward": 120}


def test_an_optimizer_of_the_users_gets_its_own_closure_and_its_phases(gpu):
    training, given = Training(), []
    training.optimizer.register_step_pre_hook(lambda optimizer, args, kwargs: given.append(args[1]))

    def closure():
        training.model(torch.ones(2)).backward()

    with watch() as monitor:
        for _ in monitor.batches(range(6)):
            training.optimizer.step(closure)
            wait_for_device()
    assert set(given) == {closure}
    assert phases(monitor) == {"forward": 20, "backward": 40, "optimizer": 10}


def test_a_closure_that_follows_the_optimizers_own_work_is_blamed_on_neither(gpu):
    class Perturbing(torch.optim.Optimizer):
        def step(self, closure):
            device_work(7)
            closure()
            device_work(10)

    model = Net()
    optimizer = Perturbing(model.parameters(), {})
    with watch() as monitor:
        for batch in monitor.batches(torch.ones(6, 2)):
            model(batch).backward()
            optimizer.step(lambda batch=batch: model(batch).backward())
            wait_for_device()
    assert phases(monitor) == {"forward": 20, "backward": 80, "optimizer": 10, "other": 27}
    assert "forward in the optimizer's closure" in monitor.summary.not_measured


def test_a_loop_may_go_on_after_a_bad_batch(gpu):
    training = Training()
    with watch() as monitor:
        batches = iter(monitor.batches(loader(10, ms=lambda index: 1 // (index != 4) and 5)))
        assert len(batches) == 10
        for _ in range(10):
            with contextlib.suppress(ZeroDivisionError):
                training.step(next(batches))
    assert (monitor.summary.steps, monitor.summary.rank_zero.epochs) == (9, 1)
    assert phases(monitor) == {"data": 5, "forward": 20, "backward": 40, "optimizer": 10}


def test_what_iter_does_is_a_restart_and_what_follows_it_is_not(gpu):
    class SlowToStart:
        def __iter__(self):
            host_work(300)
            return iter(torch.ones(5, 2))

    training = Training()
    with watch() as monitor:
        for _ in range(3):
            batches = iter(monitor.batches(SlowToStart()))
            host_work(100)
            for batch in batches:
                training.step(batch)
    assert monitor.summary.rank_zero.restart_s == pytest.approx(0.6)
    assert monitor.summary.budget_s["other"] == pytest.approx(0.2)


def test_a_copy_of_the_batches_or_the_monitor_holds_nothing_of_the_run(clock):
    with watch() as monitor:
        batches = monitor.batches([1, 2, 3])
        iterator = iter(batches)
        next(iterator)
        copies = pickle.loads(pickle.dumps((batches, iterator, monitor)))
        assert (copies[0], list(copies[1]), copies[2].summary) == ([1, 2, 3], [2, 3], None)
        assert list(copy.copy(iterator)) == list(iterator) == [2, 3]


def test_a_step_that_the_scaler_skips_counts(clock):
    training, scaler = Training(), torch.amp.GradScaler("cpu")
    with watch() as monitor:
        for index, batch in enumerate(monitor.batches(loader(10))):
            scaler.scale(training.model(batch) * (torch.inf if index % 2 else 1)).backward()
            scaler.step(training.optimizer)
            scaler.update()
            training.optimizer.zero_grad()
    assert (monitor.summary.steps, scaler.get_scale()) == (10, 2.0**11)


@pytest.mark.parametrize("has_backward", [False, True])
def test_without_an_optimizer_a_batch_is_a_step(gpu, has_backward):
    model, charts = Net(), Charts()
    with watch(loggers=charts, log_every_n_steps=10) as monitor, torch.set_grad_enabled(has_backward):
        for batch in monitor.batches(loader(10)):
            loss = model(batch)
            if has_backward:
                loss.backward()
            wait_for_device()
    assert (monitor.summary.steps, charts["time/forward_ms"]) == (10, {9: about(20)})
    assert ("time/backward_ms" in charts, "time/optimizer_ms" in charts) == (has_backward, False)


def test_inference_after_training_has_steps_of_its_own(gpu):
    training = Training()
    for batch in loader(20):
        training.step(batch)
    with watch() as monitor:
        training.evaluate(monitor.batches(loader(10)))
    assert (monitor.summary.steps, phases(monitor)) == (10, {"forward": 20})


def test_nothing_in_a_validation_is_a_step(gpu):
    training = Training()
    with watch() as monitor:
        for index, batch in enumerate(monitor.batches(loader(60))):
            training.step(batch)
            if index % 20 == 19:
                with monitor.phase("validation"):
                    for other in monitor.batches(loader(10, ms=30)):
                        training.step(other)
    summary = monitor.summary
    assert (summary.steps, summary.verdict) == (60, "validation_heavy")
    assert summary.budget_s["validation"] == pytest.approx(3.0)
    assert phases(monitor) == {"forward": 20, "backward": 40, "optimizer": 10}


def through_batches(training, monitor):
    training.evaluate(monitor.batches(loader(4, ms=480)))


def in_eval_mode(training, monitor):
    training.model.eval()
    training.evaluate(loader(4, ms=480))
    training.model.train()


def by_torch_save(training, monitor):
    host_work(2000)
    torch.save({}, "last.pt")


@pytest.mark.parametrize("place", ["before forward", "after the optimizer", "between epochs"])
@pytest.mark.parametrize("detour", [through_batches, in_eval_mode, by_torch_save])
def test_what_a_loop_does_not_announce_is_blamed_on_nothing(gpu, detour, place):
    training = Training()
    with watch() as monitor:
        for _ in range(4):
            for index, batch in enumerate(monitor.batches(loader(15))):
                if (index, place) == (7, "before forward"):
                    detour(training, monitor)
                training.step(batch)
                if (index, place) == (7, "after the optimizer"):
                    detour(training, monitor)
            if place == "between epochs":
                detour(training, monitor)
    summary, ms = monitor.summary, phases(monitor)
    assert (summary.steps, summary.findings, summary.budget_s["other"]) == (60, (), pytest.approx(8))
    assert 'monitor.phase("validation")' in summary.verdict
    assert ms == {"forward": 20, "backward": 40, "optimizer": 10, "other": ms["other"]}
    assert summary.rank_zero.samples_per_s


@pytest.mark.parametrize("flops", [16, pytest.param("count", marks=needs_counting)])
def test_batches_that_are_not_trained_on_add_no_tokens_or_flops(clock, flops):
    training, texts = Training(), [{"input_ids": torch.ones(2, 2)}] * 10
    with watch(flops=flops) as monitor:
        for _ in range(3):
            for batch in monitor.batches(texts):
                training.step(batch["input_ids"])
            training.evaluate(batch["input_ids"] for batch in monitor.batches(texts))
    own = monitor.summary.rank_zero
    assert own.throughput.tokens_per_s * own.step_ms / 1000 == pytest.approx(4)
    assert own.throughput.tflops * 1e12 * own.step_ms / 1000 == pytest.approx(16)


@needs_counting
def test_a_step_on_two_loaders_batches_has_no_tokens_or_flops(clock):
    training, texts = Training(), [{"input_ids": torch.ones(2, 2)}] * 12
    with watch(flops="count") as monitor:
        for first, second in zip(monitor.batches(texts), monitor.batches(texts), strict=True):
            training.step(torch.cat([first["input_ids"], second["input_ids"]]))
    rates = monitor.summary.rank_zero.throughput
    assert (monitor.summary.steps, rates.tokens_per_s, rates.tflops) == (12, None, None)


@pytest.mark.parametrize("is_announced", [False, True])
def test_a_validation_before_the_first_step_is_warm_up(gpu, is_announced):
    training = Training()
    with watch() as monitor:
        with monitor.phase("validation") if is_announced else contextlib.nullcontext():
            training.evaluate(monitor.batches([torch.ones(2)] * 60))
        for batch in monitor.batches(loader(10)):
            training.step(batch)
    assert (monitor.summary.steps, monitor.summary.settings["batch_size"]) == (10, 4)
    assert monitor.summary.budget_s["warmup"] == pytest.approx(60 * 0.02 + 3 * 0.07)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["before training", "announced before training", "copies alone"])
def test_a_validation_that_moves_is_no_hang_where_it_changes_no_label(said, shape):
    training, fabric = Training(), Fabric(accelerator="cpu")
    with watch(fabric, hang_after_s=1.5) as monitor:
        is_announced, batches = shape != "before training", [torch.ones(2)] * 140
        if shape == "copies alone":
            for batch in monitor.batches(loader(4)):
                training.step(batch)
        with monitor.phase("validation") if is_announced else contextlib.nullcontext():
            training.evaluate(
                map(fabric.to_device, batches) if shape == "copies alone" else monitor.batches(batches)
            )
    assert [line for line in said if "progress" in line] == []


def test_work_queued_after_the_optimizer_stays_in_its_own_step(gpu):
    training = Training()
    with watch() as monitor:
        for step, batch in enumerate(monitor.batches(loader(10))):
            training.backward(training.model(batch))
            training.optimizer.step()
            device_work(500 * (step == 2))
        wait_for_device()
    assert phases(monitor) == {"forward": 20, "backward": 40, "optimizer": 10}


def test_a_loop_may_call_next_and_break(gpu, heard):
    training = Training()
    with watch() as monitor:
        for batch in monitor.batches(loader(10)):
            training.step(batch)
            break
        batches = iter(monitor.batches(itertools.repeat(torch.ones(4, 2))))
        for _ in range(9):
            training.step(next(batches))
    assert (monitor.summary.steps, monitor.summary.status, heard.count("epoch")) == (10, "finished", 2)
    assert next(batches).shape == (4, 2)


def patchable():
    owners = (torch.autograd, torch.serialization, torch.amp.GradScaler, torch.nn.Module, Fabric, wrappers)
    hooks = optimizer_module._global_optimizer_pre_hooks, optimizer_module._global_optimizer_post_hooks
    return [dict(found) for found in (*map(vars, owners), *hooks)]


@pytest.mark.parametrize(
    ("error", "status"), [(ValueError(), "failed"), (KeyboardInterrupt(), "interrupted")]
)
@pytest.mark.parametrize("place", ["loader", "backward"])
def test_an_exception_comes_out_unchanged_and_all_is_put_back(clock, error, status, place):
    def fail(*_):
        raise copy.copy(error)

    fabric = Fabric(accelerator="cpu")
    training, before = Training(fabric), patchable()
    with pytest.raises(type(error)) as caught, watch(fabric) as monitor:
        for batch in monitor.batches(loader(6, ms=lambda index: index == 5 and place == "loader" and fail())):
            if monitor.summary.steps == 5:
                training.model.weight.register_hook(fail)
            training.step(batch)
    assert (caught.traceback[-1].name, caught.value.__context__) == ("fail", None)
    assert (monitor.summary.status, monitor.summary.steps) == (status, 5)
    assert patchable() == before


def test_misuse_gets_a_clear_error(clock):
    monitor = watch()
    for call in (lambda: monitor.batches([]), lambda: monitor.phase("validation")):
        with pytest.raises(RuntimeError, match="works only inside"):
            call()
    with monitor:
        with pytest.raises(RuntimeError, match="cannot be nested"), watch():
            pass
        with pytest.raises(ValueError, match="Did you mean 'validation'"):
            monitor.phase("validate")
    with pytest.raises(TypeError, match="not a Net"):
        watch(Net())
    with pytest.raises(TypeError, match="neither a logger nor a function"):
        watch(loggers="logs")
    with pytest.raises(ValueError, match="first_step"):
        watch(first_step=-1)
    with pytest.raises(RuntimeError, match=r"watch\(strict=True\)"), watch(strict=True):
        pass
    with pytest.raises(RuntimeError, match="launch"), watch(Fabric(accelerator="cpu", devices=2)):
        pass
    assert monitor.summary.not_measured[-1].startswith("step times")


def test_an_interval_of_zero_turns_it_off():
    before = patchable()
    with watch(log_every_n_steps=0) as monitor, monitor.phase("validation"):
        assert (list(monitor.batches([1])), patchable()) == ([1], before)
    assert monitor.summary is None


@pytest.mark.contained_error
def test_a_logger_that_fails_does_not_end_the_run(clock, said):
    with watch(loggers=lambda values, step: 1 / 0, log_every_n_steps=5) as monitor:
        assert sum(monitor.batches(range(10))) == 45
    assert sum("ZeroDivisionError" in line for line in said) == 1


@pytest.mark.slow
@pytest.mark.parametrize("compiled", ["model", "step"])
def test_compiled_code_keeps_its_graphs_and_its_numbers(clock, compiled):
    def train(monitor):
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled == "model" else model

        def step(batch):
            forward(batch).sum().backward()
            optimizer.step()

        step = torch.compile(step, backend="aot_eager") if compiled == "step" else step
        for batch in monitor.batches(loader(10)) if monitor else loader(10):
            step(batch)
            host_work(10)
        return model.weight.tolist(), dict(counters["stats"]), sum(counters["graph_break"].values())

    charts, unwatched = Charts(), train(None)
    with watch(loggers=charts, log_every_n_steps=10) as monitor:
        assert train(monitor) == unwatched
    assert monitor.summary.steps == 10
    assert "time/backward_ms" in charts
    is_hidden = "time in optimizer" in monitor.summary.not_measured
    assert is_hidden == ("time/optimizer_ms" not in charts) == (compiled == "step")


def test_the_callback_under_fabric_says_once_how_to_use_watch(clock, said):
    training = Training(Fabric(accelerator="cpu", callbacks=[GPUStatsMonitor()]))
    for batch in loader(2):
        training.step(batch)
    assert ["with watch(fabric) as monitor" in line for line in said] == [True]


def test_a_new_csv_logger_does_not_warn_of_our_file(recwarn):
    from lightning.fabric.loggers import CSVLogger

    with watch(loggers=CSVLogger("new"), log_every_n_steps=2) as monitor:
        for _ in monitor.batches(range(4)):
            wait_until(lambda: list(Path("new").rglob("gpustats.json")))
    assert not [warning for warning in recwarn if "not empty" in str(warning.message)]
