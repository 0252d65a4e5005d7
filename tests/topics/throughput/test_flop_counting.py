"""flops="count", against values worked out on paper."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as modes
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_gpustats import GPUStatsMonitor, watch
from lightning_gpustats._adapters.loop.framework import PLAIN_LOOP
from lightning_gpustats._adapters.start import start_run
from lightning_gpustats._core.job import JobInfo
from lightning_gpustats._records.options import Options
from lightning_gpustats._topics.throughput.flop_formulas import flops_of, is_heavy
from lightning_gpustats._topics.throughput.flops import MOST_COUNTED_BATCHES
from tests.helpers import Fit, trainer_with
from tests.topics.throughput.flop_helpers import Trained, counted, flops, needs_counting

pytestmark = [needs_counting, pytest.mark.usefixtures("clock")]
ROWS = [torch.ones(4, 8)] * 8
# Forward, for 4 rows. Backward is twice that, but the batch needs no gradient.
FIRST, SECOND, THIRD = 2 * 4 * 8 * 16, 2 * 4 * 16 * 32, 2 * 4 * 32 * 2
MLP = 2 * FIRST + 3 * SECOND + 3 * THIRD


@pytest.fixture(autouse=True)
def leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    replay = torch.cuda.CUDAGraph.replay
    yield
    assert (is_counting(), torch.cuda.CUDAGraph.replay) == (False, replay)


def is_counting():
    key = torch._C.DispatchKey.PythonTLSSnapshot
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", key)
    return has_kernel or torch._C._dispatch_tls_is_dispatch_key_included(key)


@pytest.fixture
def graphs():
    import torch._dynamo

    counters = torch._dynamo.utils.counters
    counters.clear()
    yield counters
    torch._dynamo.reset()
    counters.clear()


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 32), nn.Mish(), nn.Linear(32, 2))


def withheld(run):
    assert flops(run) is None
    (gap,) = (gap for gap in run.summary.not_measured if gap.startswith("FLOPs"))
    return gap


def test_an_mlp_and_its_counted_steps_are_left_out():
    run = counted(mlp(), ROWS)
    assert flops(run) == MLP
    assert (run.summary.rank_zero.warmup_steps, run.summary.rank_zero.steady_steps) == (5, 3)


def test_accumulated_batches_add_up():
    assert flops(counted(mlp(), ROWS * 2, accumulate_grad_batches=2)) == MLP


def test_frozen_weights():
    net = mlp()
    net[:3].requires_grad_(False)
    assert flops(counted(net, ROWS)) == FIRST + SECOND + 2 * THIRD


def test_weights_that_an_epoch_unfreezes_are_counted_again():
    class Unfreeze(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.net[:3].requires_grad_(trainer.current_epoch > 0)

    data = DataLoader(ROWS + ROWS[:2], batch_size=None)
    run = Fit(Trained(mlp()), data, Unfreeze(), monitor={"flops": "count"}, max_epochs=2)
    charted = {step: round(value * 1e12) for step, value in run.series["throughput/tflops"].items()}
    assert charted == {9: FIRST + SECOND + 2 * THIRD, 14: MLP, 19: MLP}


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_adds_nothing(reentrant):
    def loss(net, batch):
        return checkpoint(net[1:], net[0](batch), use_reentrant=reentrant).sum()

    assert flops(counted(Trained(mlp(), loss), ROWS)) == MLP


def test_a_gradient_penalty_is_not_taken_for_recomputation():
    def loss(net, batch):
        batch = batch.clone().requires_grad_()
        return torch.autograd.grad(net(batch).sum(), batch, create_graph=True)[0].square().sum()

    # Forward, the batch's gradient, and the weight's gradient of that.
    assert flops(counted(Trained(nn.Linear(8, 16, bias=False), loss), ROWS)) == 3 * FIRST


@pytest.mark.parametrize(
    ("layer", "forward"),
    [
        (nn.Conv2d(32, 32, 3, padding=1, groups=32), 2 * (2 * 32 * 36) * 9),
        (nn.Conv2d(32, 16, 3, padding=1, groups=4), 2 * (2 * 16 * 36) * 8 * 9),
        (nn.ConvTranspose2d(32, 8, 2, stride=2, groups=2), 2 * (2 * 32 * 36) * 4 * 4),
    ],
    ids=["depthwise", "grouped", "transposed"],
)
def test_convolutions(layer, forward):
    net = nn.Sequential(nn.BatchNorm2d(32), layer)
    assert flops(counted(net, [torch.randn(2, 32, 6, 6)] * 6)) == 3 * forward


class Block(nn.Module):
    def __init__(self, wide, out, stride):
        super().__init__()
        first = (nn.Conv2d(wide, out, 3, stride, 1), nn.BatchNorm2d(out), nn.ReLU())
        self.main = nn.Sequential(*first, nn.Conv2d(out, out, 3, 1, 1), nn.BatchNorm2d(out))
        self.skip = nn.Conv2d(wide, out, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images):
        return (self.main(images) + self.skip(images)).relu()


def test_a_resnet():
    stem = (nn.Conv2d(3, 8, 7, 2, 3), nn.MaxPool2d(3, 2, 1))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    net = nn.Sequential(*stem, Block(8, 8, 1), Block(8, 16, 2), *head)
    in_stem = 16 * 16 * 8 * 3 * 49
    in_rest = 2 * (8 * 8 * 8 * 8 * 9) + 4 * 4 * 16 * (8 * 9 + 16 * 9 + 8) + 16 * 10
    assert flops(counted(net, [torch.randn(2, 3, 32, 32)] * 6)) == 2 * 2 * (2 * in_stem + 3 * in_rest)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"dropout_p": 0.1}], ids=str)
def test_attention_is_the_whole_square_on_any_kernel(options):
    def loss(net, batch):
        return scaled_dot_product_attention(*net(batch).chunk(3, -1), **options).sum()

    projection, square = 2 * (2 * 3 * 5) * 8 * 24, 4 * (2 * 3) * 5 * 5 * 8
    run = counted(Trained(nn.Linear(8, 24), loss), [torch.randn(2, 3, 5, 8)] * 6)
    assert flops(run) == 2 * projection + 3 * square


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_cudas_attention_operators_take_their_arguments_where_the_formula_looks(kernel):
    name = f"_scaled_dot_product_{kernel}_attention"
    shapes = {"query": (2, 4, 5, 8), "key": (2, 2, 7, 8), "value": (2, 2, 7, 16)}
    for operator, times in ((name, 1), (f"{name}_backward", 2)):
        arguments = getattr(torch.ops.aten, operator).default._schema.arguments
        args = [torch.empty(shapes.get(argument.name, ())) for argument in arguments]
        assert is_heavy("aten", operator)
        assert flops_of(operator, args, None)[0] == times * 2 * (2 * 4 * 5 * 7) * (8 + 16)


def test_a_teacher_in_inference_mode():
    def loss(net, batch):
        with torch.inference_mode():
            net(batch)
        return net(batch).sum()

    assert flops(counted(Trained(mlp(), loss), ROWS)) == MLP + FIRST + SECOND + THIRD


def test_the_optimizers_products_are_not_the_models():
    class Orthogonalizing(torch.optim.SGD):
        def step(self, closure):
            return super().step(closure), torch.eye(9) @ torch.eye(9)

    assert flops(counted(Trained(mlp(), optimizer=Orthogonalizing), ROWS)) == MLP


def test_a_few_shapes_are_each_counted():
    run = counted(mlp(), [torch.ones(4, 8), torch.ones(12, 8)] * 6)
    assert (flops(run), run.summary.rank_zero.steady_steps) == (2 * MLP, 6)


@pytest.mark.slow
def test_endless_shapes_that_no_formula_fits_are_withheld_after_a_bounded_number():
    class Erratic(torch.nn.Linear):
        def forward(self, rows):
            return super().forward(rows.repeat(1 + len(rows) ** 2 % 7, 1))

    run = counted(Erratic(8, 8), [torch.ones(rows, 8) for rows in range(1, 61)])
    assert "no formula" in withheld(run)
    assert run.summary.rank_zero.warmup_steps == 3 + MOST_COUNTED_BATCHES
    assert "throughput/tflops" not in run.series


def test_work_that_the_shape_does_not_settle_is_withheld():
    model = Trained(mlp(), lambda net, batch: net(batch[: int(batch[0, 0])]).sum())
    assert "different amounts" in withheld(counted(model, [torch.ones(4, 8), torch.full((4, 8), 3.0)] * 4))


@torch.library.custom_op("gpustats_tests::fused", mutates_args=())
def fused(rows: torch.Tensor) -> torch.Tensor:
    return rows.clone()


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (fused, "gpustats_tests::fused"),
        (nn.LSTM(8, 8), "aten::mkldnn_rnn_layer"),
        (lambda rows: torch.eye(4).to_sparse() @ rows, "aten::mm"),
        (lambda rows: torch.cuda.CUDAGraph.replay(None), "a CUDA graph"),
    ],
    ids=["custom", "lstm", "sparse", "graph"],
)
def test_unknown_work_is_named_and_the_figure_withheld(work, name, said):
    run = counted(Trained(mlp(), lambda net, batch: (work(batch), net(batch).sum())[1]), ROWS)
    assert name in withheld(run)
    assert sum(name in line for line in said) == 1


def test_an_old_torch_is_not_counted(monkeypatch):
    monkeypatch.delattr(torch.library, "get_kernel")
    assert "torch 2.9" in withheld(counted(mlp(), ROWS))


def test_a_step_that_fetches_its_own_batches_is_not_counted():
    class Fetching(Trained):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], 0)

    data = DataLoader(ROWS, batch_size=None)
    assert "own batches" in withheld(Fit(Fetching(mlp()), data, monitor={"flops": "count"}))


def trained_state(monitor, net=mlp, **options):
    torch.manual_seed(0)
    model = Trained(nn.Sequential(nn.Dropout(), net()), optimizer=torch.optim.AdamW)
    batches = [torch.randn(4, 3, 8) for _ in range(6)]
    Fit(model, iter(batches), monitor={"flops": monitor}, **options)
    return [*model.parameters(), *(weight.grad for weight in model.parameters()), torch.get_rng_state()]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_weights_gradients_and_random_state_stay_bit_for_bit(precision):
    ours, theirs = (trained_state(option, precision=precision) for option in ("count", None))
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize(
    "reduce",
    [
        lambda out: out.sigmoid().prod(-1).sum() * 1e3,
        lambda out: out.sigmoid().cumprod(-1).sum(),
        lambda out: out.sum() * torch.linalg.svdvals(out.detach()).sum(),
    ],
    ids=["prod", "cumprod", "svdvals"],
)
def test_operators_that_take_another_path_under_a_dispatch_mode_keep_their_bits(reduce):
    def gradients(option):
        torch.manual_seed(0)
        model, seen = Trained(nn.Linear(16, 16), lambda net, batch: reduce(net(batch))), []
        model.net.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        run = Fit(model, iter(torch.randn(8, 40, 16)), monitor={"flops": option})
        assert bool(flops(run)) == bool(option)
        return torch.stack(seen)

    assert torch.equal(gradients("count"), gradients(None))


def test_products_on_another_thread_are_neither_counted_nor_disturbed():
    stop = threading.Event()

    def multiply():
        weight = torch.ones(4, 4, requires_grad=True)
        while not stop.is_set():
            (weight @ weight @ weight).sum().backward()

    with ThreadPoolExecutor(1) as pool:
        helper = pool.submit(multiply)
        try:
            run = counted(mlp(), [torch.ones(rows, 8) for rows in (1, 2, 3, 4, 5, 6, 4, 4, 4)])
        finally:
            stop.set()
    assert (flops(run), helper.exception()) == (MLP, None)


def test_autocast_and_vmap_count_the_products_that_really_run():
    def loss(net, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.func.vmap(net)(batch.view(2, 2, 8)).float().sum()

    own = counted(Trained(mlp(), loss), ROWS).summary.rank_zero.throughput
    assert (round(own.tflops * 1e12), own.dtype) == (MLP, "bf16")


def test_a_dispatch_mode_that_ends_inside_the_step_leaves_no_partial_count():
    from torch.utils.flop_counter import FlopCounterMode

    def loss(net, batch):
        with FlopCounterMode(display=False):
            hidden = net[0](batch)
        return net[1:](hidden).sum()

    assert "dispatch mode" in withheld(counted(Trained(mlp(), loss), ROWS))


def test_peak_memory_stays():
    def peak(option):
        gc.collect()  # Or the last model is freed within this profile.
        model = Trained(nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.SiLU()) for _ in range(4))))
        with torch.profiler.profile(profile_memory=True) as profile:
            Fit(model, iter([torch.ones(512, 64)] * 5), monitor={"flops": option}, logger=False)
        events = profile.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        return int(torch.tensor([size for _, size in changes]).cumsum(0).max())

    assert peak("count") == pytest.approx(peak(None), abs=64)


def test_a_compiled_graph_is_counted_and_keeps_running(graphs):
    runs = []
    net = torch.compile(
        mlp(), fullgraph=True, backend=lambda graph, _: lambda *a: runs.append(1) or graph(*a)
    )
    assert flops(counted(net, ROWS)) == MLP
    assert (len(runs), graphs["stats"]["unique_graphs"]) == (len(ROWS), 1)


def test_autotuned_kernels_are_withheld(graphs):
    graphs["inductor"]["select_algorithm_autotune"] = 1
    assert "autotuned" in withheld(counted(mlp(), ROWS))


@pytest.mark.slow
def test_recomputation_inside_a_compiled_graph_is_withheld(graphs):
    net = nn.Sequential(nn.BatchNorm1d(8), mlp())
    loss = torch.compile(
        lambda net, x: checkpoint(net[1], net[0](x), use_reentrant=False).sum(), backend="aot_eager"
    )
    assert "checkpointing" in withheld(counted(Trained(net, loss), ROWS))


def test_counting_ends_after_an_error():
    def loss(net, batch):
        return 1 / 0 if is_counting() else net(batch).sum()

    assert counted(Trained(mlp(), loss), ROWS, raises=ZeroDivisionError).summary.steps == 3


def test_counting_ends_when_a_batch_is_skipped():
    seen = []

    class Skipping(Trained):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

        def on_train_epoch_end(self):
            seen.append(is_counting())

    assert counted(Skipping(mlp()), ROWS).summary.steps == 3
    assert seen == [False]


def test_a_mode_that_the_user_enters_in_a_counted_step_stays():
    from torch.utils.flop_counter import FlopCounterMode

    theirs, seen = FlopCounterMode(display=False), []

    class Counting(Trained):
        def on_train_batch_start(self, batch, batch_idx):
            theirs.__enter__()

        def on_train_batch_end(self, *_):
            seen.append([type(mode).__name__ for mode in modes()])
            theirs.__exit__(None, None, None)

    counted(Counting(mlp()), ROWS)
    assert seen == [seen[0]] * len(ROWS)


def test_a_count_that_ends_under_inference_mode_leaves_nothing_on():
    net = mlp()
    with watch(flops="count") as monitor:
        for batch in monitor.batches(ROWS):
            net(batch).sum().backward()
            with torch.inference_mode():
                assert len(list(monitor.batches(ROWS[:1]))) == 1
    assert not is_counting()


def test_only_a_fit_is_counted():
    class Tested(Trained):
        test_step = Trained.training_step

    monitor = GPUStatsMonitor(flops="count")
    trainer_with(monitor).test(Tested(mlp()), DataLoader(ROWS, batch_size=None), verbose=False)
    assert (monitor.summary.rank_zero.throughput.tflops, monitor.summary.rank_zero.steady_steps) == (None, 5)


def test_under_ddp_a_rank_counts_its_own_work():
    data = DataLoader(ROWS * 2, batch_size=None)
    run = Fit(Trained(mlp()), data, monitor={"flops": "count"}, strategy="ddp_fork", devices=2)
    assert [round(rank.throughput.tflops * 1e12) for rank in run.summary.ranks] == [MLP, MLP]


@pytest.mark.slow
@pytest.mark.parametrize("style", ["columns", "rows"])
def test_under_tensor_parallelism_a_rank_counts_its_own_shard(style):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = ColwiseParallel() if style == "columns" else RowwiseParallel(input_layouts=Replicate())

    class Sharded(Trained):
        def on_fit_start(self):
            parallelize_module(self.net, init_device_mesh("cpu", (2,)), plan)

    class Unwrapped(pl.strategies.DDPStrategy):
        def configure_ddp(self):
            pass

    data, strategy = DataLoader(ROWS * 2, batch_size=None), Unwrapped(start_method="fork")
    model = Sharded(nn.Linear(8, 16))
    model.on_train_end = lambda: setattr(model, "net", nn.Linear(8, 16))  # The parent is sent its weights.
    assert flops(Fit(model, data, monitor={"flops": "count"}, strategy=strategy, devices=2)) == FIRST


@pytest.mark.parametrize("batches", [4, 8], ids=["a break in a counted step", "to its end"])
def test_without_a_trainer(clock, batches):
    run = start_run(JobInfo(PLAIN_LOOP, torch.device("cpu")), Options(flops="count"), [], {})
    net = mlp()
    run.begin_loop()
    for step in range(batches):
        run.show_batch(ROWS[0])
        run.tape.enter("forward")
        net(ROWS[0]).sum().backward()
        clock.sleep(1)
        if step == 3 == batches - 1:
            assert is_counting()
            break
        run.tape.leave("forward")
        run.end_batch(run.measure(ROWS[0]), step)
    tflops = run.end(None).rank_zero.throughput.tflops
    assert tflops == (MLP / 1e12 if batches == 8 else None)
