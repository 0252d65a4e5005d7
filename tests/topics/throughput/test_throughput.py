"""Tokens, given FLOPs, MFU, spending and the time left."""

from collections import UserDict, namedtuple
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._outputs import files
from lightning_gpustats._private_api.operator_tap import can_tap
from lightning_gpustats._records.findings import Finding
from lightning_gpustats._records.gpu import Gpu
from lightning_gpustats._records.host import Job
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._topics import spending
from lightning_gpustats._topics.throughput import peaks
from tests.adapters.test_lightning_cli import lightning_cli
from tests.helpers import Fit, Model, SlowDisk, TwoOptimizers, loader, trainer_with

IDS = torch.ones(2, 10, dtype=torch.long)
MASK = (torch.arange(10) < torch.tensor([[10], [5]])).long()
PADDED = {"input_ids": IDS, "attention_mask": MASK}
H100 = "NVIDIA H100 80GB HBM3"


class Text(Model):
    """Takes any batch, and reads none of it."""

    def loss(self, batch):
        return super().loss(torch.ones(4, 2))


def texts(batch, count=10):
    return DataLoader([batch] * count, batch_size=None, collate_fn=lambda batch: batch)


def name_the_card(monkeypatch, name):
    ask = torch.cuda.get_device_properties
    monkeypatch.setattr(
        torch.cuda,
        "get_device_properties",
        lambda device: SimpleNamespace(**vars(ask(device)) | {"name": name}),
    )


def speed(run):
    return run.summary.rank_zero.throughput


@pytest.fixture
def h100(gpu, monkeypatch):
    name_the_card(monkeypatch, H100)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    return gpu


@pytest.mark.parametrize(
    ("batch", "tokens", "padding"),
    [
        (PADDED, 15, 25),
        (UserDict(PADDED), 15, 25),
        (namedtuple("Batch", PADDED)(**PADDED), 15, 25),
        ((PADDED, torch.ones(2)), 15, 25),
        ({"chosen": PADDED, "rejected": {**PADDED, "attention_mask": IDS}}, 35, 12.5),
        ({**PADDED, "attention_mask": MASK.bool()}, 15, 25),
        ({**PADDED, "attention_mask": MASK.bfloat16()}, 15, 25),
        ({**PADDED, "attention_mask": MASK * torch.arange(1, 11)}, 15, 25),
        ({**PADDED, "attention_mask": IDS}, 20, 0),
        ({"input_ids": IDS.view(1, 20), "position_ids": torch.arange(20) % 7}, 20, None),
        ({**PADDED, "attention_mask": torch.ones(2, 1, 10, 10)}, None, None),
        ({**PADDED, "attention_mask": MASK.view(2, 1, 1, 10)}, 15, 25),
        ({**PADDED, "attention_mask": (MASK - 1) * 10_000}, None, None),
        ({**PADDED, "attention_mask": (MASK - 1).flip(1)}, None, None),
        ({**PADDED, "attention_mask": MASK.tolist()}, None, None),
        ({"input_ids": IDS, "padding_mask": MASK == 0}, None, None),
        ({**PADDED, "attention_mask": MASK.log()}, None, None),
        ({**PADDED, "attention_mask": MASK.to("meta")}, None, None),
        ([IDS, MASK], None, None),
    ],
)
def test_tokens_and_padding(clock, batch, tokens, padding):
    run = Fit(Text(forward=1000), texts(batch))
    assert (speed(run).tokens_per_s, speed(run).padding_pct) == (tokens, padding)
    assert run.summary.job_tokens_per_s == tokens
    charted = {key: run.values(key) for key in run.series if key.startswith("throughput/")}
    expected = {"throughput/tokens_per_s": tokens, "throughput/padding_pct": padding}
    assert charted == {key: {value} for key, value in expected.items() if value is not None}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_mask_on_the_gpu_is_read_once_the_gpu_is_past_it(gpu, clock, monkeypatch, accumulate):
    on_gpu, count_nonzero = MASK.clone(), torch.Tensor.count_nonzero

    class Count(torch.Tensor):
        def to(self, device, non_blocking):
            assert non_blocking
            self.arrives_at = gpu.busy_until
            return self

        def __int__(self):
            assert self.arrives_at <= clock.now()
            return int(self.numpy())

    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: tensor is not on_gpu))
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor is on_gpu))
    monkeypatch.setattr(
        torch.Tensor, "count_nonzero", lambda mask, **k: count_nonzero(mask, **k).as_subclass(Count)
    )

    class RunsAhead(Text):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx % 4 == 3:
                gpu.wait()

    batch = {**PADDED, "attention_mask": on_gpu}
    run = Fit(RunsAhead(forward=1000, pinned=True), texts(batch, 20), accumulate_grad_batches=accumulate)
    assert (speed(run).tokens_per_s, speed(run).padding_pct) == (15, 25)
    assert run.values("throughput/tokens_per_s") == {15}


def large_batch():
    mask = (torch.arange(4096) < 3072).long().repeat(16, 1)
    return {"input_ids": mask, "attention_mask": mask}


@pytest.mark.parametrize("dtype", [torch.long, torch.bool])
def test_a_mask_that_was_counted_can_still_be_resized(clock, dtype):
    mask = MASK.to(dtype, copy=True)
    assert speed(Fit(Text(forward=1000), texts({**PADDED, "attention_mask": mask}))).tokens_per_s == 15
    assert mask.resize_(1000).numel() == 1000


class Overwriting(Text):
    def loss(self, batch):
        self.edit(batch["attention_mask"], self.global_step)
        return super().loss(batch)

    def test_step(self, batch, batch_idx):
        return self.loss(batch)


@pytest.mark.parametrize(
    "edit",
    [
        lambda mask, step: mask.zero_(),
        lambda mask, step: mask.numpy().fill(0),
        lambda mask, step: step == 6 and mask.zero_(),
    ],
    ids=["in place", "through numpy", "once after warm-up"],
)
@pytest.mark.parametrize("stage", ["fit", "test"])
def test_a_large_mask_that_the_step_overwrites_is_counted_as_it_came(gpu, edit, stage):
    model, monitor = Overwriting(forward=1000), GPUStatsMonitor()
    model.edit = edit
    getattr(trainer_with(monitor), stage)(model, DataLoader(range(10), collate_fn=lambda _: large_batch()))
    found = speed(monitor)
    assert (found.tokens_per_s, found.padding_pct) == (pytest.approx(16 * 3072), 25)


def test_validations_tokens_and_time_are_left_out(clock):
    val = texts({"input_ids": IDS.repeat(9, 1)}, 2)
    run = Fit(Text(forward=1000, validation=300), texts(PADDED), val=val, val_check_interval=4)
    assert (speed(run).tokens_per_s, speed(run).padding_pct) == (15, 25)


@pytest.mark.parametrize("replicas", [2, 1], ids=["data parallel", "tensor parallel"])
def test_the_whole_job(gpu, monkeypatch, replicas):
    sampling = {"num_replicas": replicas, "rank": 0}
    monkeypatch.setattr(pl.strategies.DDPStrategy, "distributed_sampler_kwargs", sampling)
    options = {"strategy": "ddp_fork", "devices": 2, "use_distributed_sampler": False}
    run = Fit(Text(forward=1000), texts(PADDED), **options).summary
    assert run.job_tokens_per_s == pytest.approx(15 * replicas, rel=0.01)
    assert run.gpu_hours == pytest.approx(2 * run.wall_s / 3600)


def test_flops_from_a_number_against_the_peak_of_the_precision(h100):
    run = Fit(Model(forward=500), loader(10), monitor={"flops": 98.9e12}, precision="bf16-mixed")
    assert run.values("throughput/tflops") == {197.8}
    assert list(run.values("throughput/mfu_pct")) == [pytest.approx(20)]
    assert "198 TFLOP/s, MFU 20% of bf16 peak" in str(run.summary)


def test_the_modules_flops_are_read_for_each_batch(clock):
    class Declaring(Model):
        flops_per_batch = property(lambda self: 1e12 if self.global_step <= 5 else torch.tensor(2.0**41))

    run = Fit(Declaring(forward=1000), loader(10))
    assert run.series["throughput/tflops"] == {4: 1, 9: pytest.approx(2.199, abs=1e-3)}
    assert speed(Fit(Declaring(forward=1000), loader(10), monitor={"flops": 3e12})).tflops == 3


@pytest.mark.parametrize("value", ["many", len, -1, float("nan")], ids=str)
def test_a_wrong_flops_per_batch_is_left_out_and_said_once(clock, said, value):
    model = Model(forward=100)
    model.flops_per_batch = value
    assert speed(Fit(model, loader(10))).tflops is None
    assert sum("flops_per_batch" in line for line in said) == 1


def test_a_training_batchs_flops_are_not_used_for_a_test(clock):
    monitor = GPUStatsMonitor(flops=1e12)
    trainer_with(monitor).test(Text(validation=1000), texts(PADDED), verbose=False)
    own = monitor.summary.rank_zero.throughput
    assert (own.tokens_per_s, own.tflops) == (15, None)


class OwnAutocast(Model):
    def loss(self, batch):
        with torch.autocast("cuda", torch.float16):
            return super().loss(batch)


def test_the_dtype_follows_tf32_the_weights_and_the_models_own_autocast(h100):
    def peak(model):
        own = speed(Fit(model, loader(5), monitor={"flops": 1e12}))
        return own.peak_dtype, own.peak_tflops

    enter, convolving, halved = torch.autocast.__enter__, Model(), Model()
    convolving.stem, halved.body = torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(9, 9).bfloat16()
    assert peak(Model()) == ("fp32", 67)
    assert peak(convolving) == ("tf32", 495)
    assert peak(halved) == ("bf16", 989)
    assert peak(OwnAutocast()) == ("fp16", 989)
    assert torch.autocast.__enter__ is enter
    torch.set_float32_matmul_precision("high")
    try:
        assert peak(Model()) == ("tf32", 495)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_where_a_compiled_graph_may_hide_an_autocast_there_is_no_peak(h100):
    torch._dynamo.utils.counters["stats"]["unique_graphs"] = 1  # The stand-in for CUDA cannot compile.
    run = Fit(OwnAutocast(forward=100), loader(60), monitor={"flops": 1e12})
    assert (speed(run).tflops, speed(run).mfu_pct) == (pytest.approx(10), None)
    assert "fp32_on_tensor_cores" not in [hint.code for hint in run.summary.hints]


@pytest.mark.parametrize("name", [f"{H100} MIG 1g.10gb", "NVIDIA GeForce GTX 1080"])
def test_an_unknown_card_has_no_mfu_unless_its_peak_is_given(gpu, monkeypatch, said, name):
    name_the_card(monkeypatch, name)
    own = speed(Fit(Model(forward=1000), loader(5), monitor={"flops": 5e12}))
    assert (own.tflops, own.mfu_pct) == (5, None)
    given = Fit(Model(forward=1000), loader(5), monitor={"flops": 5e12, "peak_tflops": 20})
    assert "MFU 25% of the given peak" in str(given.summary)
    assert sum("peak_tflops" in line for line in said) == 1


def test_a_slice_that_bears_its_cards_name_has_no_mfu(h100, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a0a00001")
    own = speed(Fit(Model(forward=1000), loader(5), monitor={"flops": 5e12}))
    assert (own.tflops, own.mfu_pct) == (5, None)


def test_peaks_go_by_whole_names(monkeypatch):
    def bf16(name, **more):
        return peaks.peak_tflops(SimpleNamespace(name=name, **more), "bf16")

    known = {"NVIDIA L4": 121, "NVIDIA L40": 181, "NVIDIA L40S": 362, "NVIDIA H100 NVL": 835}
    unknown = dict.fromkeys(["NVIDIA A10-4Q", "NVIDIA GeForce RTX 4090 Laptop GPU", "Tesla T4"])
    assert {name: bf16(name) for name in known | unknown} == known | unknown
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert bf16("AMD Radeon Graphics", gcnArchName="gfx942:sramecc+", multi_processor_count=304) == 1307
    assert bf16("AMD Instinct MI300X", gcnArchName="gfx942", multi_processor_count=38) is None


def test_gpu_hours_cost_and_a_findings_loss(gpu):
    run = Fit(Model(forward=6000), loader(20, ms=12000), monitor={"price_per_gpu_hour": 3})
    assert run.summary.gpu_hours == pytest.approx(run.summary.wall_s / 3600)
    assert run.summary.cost == pytest.approx(3 * run.summary.wall_s / 3600) == run.saved["cost"]
    found = run.finding("input_bound")
    assert (found.lost_gpu_hours, found.lost_cost) == pytest.approx(
        (found.lost_s / 3600, found.lost_s / 1200)
    )
    assert Fit().summary.cost is None


def test_the_cpu_spends_no_gpu_hours(clock):
    run = Fit(monitor={"price_per_gpu_hour": 3}).summary
    assert (run.gpu_hours, run.cost, run.remaining_s) == (None, None, None)


def forecast(clock, at, *callbacks, kind=Model, data=None, **options):
    """What a running report says is left as global step `at` begins, and what then was."""
    monitor, seen = GPUStatsMonitor(), []
    look = {at: lambda: seen.extend((monitor.summary.remaining_s, clock.now()))}
    model = kind(forward=100, validation=500, at=look)
    run = Fit(model, data or loader(10), *callbacks, monitor=monitor, **options)
    assert run.summary.remaining_s is None
    return seen[0], pytest.approx(clock.now() - seen[1], rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3},
        {"max_epochs": 3, "max_steps": 17},
        {"max_epochs": -1, "max_steps": 40, "kind": TwoOptimizers},
        {"max_epochs": 6, "accumulate_grad_batches": 2},
        {"max_epochs": 4, "val": loader(2)},
        {"max_epochs": 3, "val": loader(2), "val_check_interval": 5},
    ],
    ids=lambda options: ",".join(options),
)
def test_the_time_left(clock, options):
    said_s, real_s = forecast(clock, 14, **options)
    assert said_s == real_s


def test_the_time_left_includes_checkpoints(clock):
    saver = ModelCheckpoint(every_n_train_steps=4, save_top_k=-1)
    said_s, real_s = forecast(clock, 14, saver, max_epochs=3, plugins=[SlowDisk()])
    assert said_s == real_s


def test_a_resumed_run_waits_for_a_whole_interval_between_validations(clock):
    Fit(Model(), loader(10), max_epochs=2).trainer.save_checkpoint("two.ckpt")
    options = {"max_epochs": 6, "val": loader(2), "ckpt": "two.ckpt"}
    assert forecast(clock, 34, **options)[0] is None
    said_s, real_s = forecast(clock, 44, **options)
    assert said_s == real_s


def test_max_time_ends_a_run_sooner(clock):
    class Late(pl.callbacks.Timer):
        def time_remaining(self):
            return 1000.9 - clock.now()

    assert forecast(clock, 6, Late(), max_epochs=9)[0] == pytest.approx(0.3)
    assert forecast(clock, 6, max_epochs=-1, max_steps=8, max_time={"days": 1})[0] == pytest.approx(0.2)


def test_no_time_left_is_given_where_the_end_or_validations_cost_is_unknown(clock):
    assert forecast(clock, 8, data=(batch for batch in loader(10)))[0] is None
    assert forecast(clock, 8, EarlyStopping("loss"))[0] is None
    assert forecast(clock, 8, val=loader(2))[0] is None


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("flops", value) for value in ("auto", 0, -1, True, float("inf"), [1])),
        *(("peak_tflops", value) for value in ("count", 0, float("nan"))),
        *(("price_per_gpu_hour", value) for value in ("$3", -0.5)),
    ],
)
def test_a_wrong_option_is_refused_at_once(option, value):
    with pytest.raises(ValueError, match=f"^{option}: "):
        GPUStatsMonitor(**{option: value})


@pytest.mark.parametrize("flops", ["1e12", "1000000000000", "count"])
def test_from_yaml(gpu, clock, monkeypatch, tmp_path, flops):
    (tmp_path / "run.yaml").write_text(f"""
trainer:
  max_steps: 8
  devices: 1
  callbacks:
    - class_path: lightning_gpustats.GPUStatsMonitor
      init_args: {{flops: {flops}, peak_tflops: 989, price_per_gpu_hour: 2.5}}
""")
    monkeypatch.setattr(pl.Callback, "on_before_backward", lambda *_: clock.sleep(1))
    lightning_cli(monkeypatch, "--config", "run.yaml")
    run = files.read("lightning_logs")
    assert run.cost == pytest.approx(2.5 * run.gpu_hours)
    own = run.rank_zero.throughput
    if flops == "count" and not can_tap():
        assert own.tflops is None
    else:
        assert own.tflops > 0 and own.mfu_pct == pytest.approx(100 * own.tflops / 989)


def test_an_autocast_that_calls_no_module_is_seen(h100):
    class Functional(Model):
        def loss(self, batch):
            with torch.autocast("cuda", torch.bfloat16):
                self.layer.forward(batch)
            return super().loss(batch)

    assert speed(Fit(Functional(), loader(5), monitor={"flops": 1e12})).peak_dtype == "bf16"


def test_no_hook_is_put_on_all_modules_since_that_would_change_compiled_code(h100):
    hooks = torch.nn.modules.module._global_forward_pre_hooks
    seen = []
    Fit(Model(at=dict.fromkeys(range(6), lambda: seen.extend(hooks))), loader(6))
    assert seen == []


@pytest.mark.parametrize(
    ("board", "findings", "hours"),
    [("GPU-a", (), 1), ("GPU-of-a-slice", (), None), ("GPU-a", (Finding("gpu_shared", "", ""),), None)],
)
def test_a_part_of_a_card_is_not_billed_as_a_whole_one(board, findings, hours):
    on_gpu = {
        "settings": {"accelerator": "cuda"},
        "ranks": (Rank(0, gpu="GPU-a"),),
        "gpus": (Gpu("GPU-a", board),),
    }
    assert (
        spending.add(Summary(1, "fit", "finished", 5, 3600.0, {}, findings=findings, **on_gpu), 2.0).gpu_hours
        == hours
    )


@pytest.mark.parametrize(("requested", "hours"), [(0.25, None), (1, 1), (None, 1)])
def test_a_trial_with_a_fraction_of_a_card_is_not_billed_for_all_of_it(requested, hours):
    jobs = (Job("ray_tune", "trial", requested),)
    run = Summary(
        1, "fit", "finished", 5, 3600.0, {}, settings={"accelerator": "cuda"}, ranks=(Rank(0),), jobs=jobs
    )
    assert spending.add(run, 2.0).gpu_hours == hours
