"""Each finding and hint is planted by its mechanism, beside its nearest healthy twin."""

import pytest
from pytest import approx

from lightning_gpustats._records.findings import HEALTHY, UNDECIDED
from tests.traces.writing import A100, NO_WORKERS, WORKERS, Program, codes, healthy

ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::MulFunctor<float>>"


def loading(load_ms, kernel_ms, name=NO_WORKERS):
    program = Program()
    for _ in program.steps():
        with program.inside(name), program.frame("data.py(12): __getitem__"):
            program.work(load_ms)
        program.kernel(kernel_ms)
    return program


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        (NO_WORKERS, "Set the DataLoader's num_workers (now 0)"),
        (WORKERS, "Raise the DataLoader's num_workers"),
        ("gpustats/data", "Load the batches ahead"),
        ("[pl][profile][_TrainingEpochLoop].train_dataloader_next", "Load the batches ahead"),
    ],
)
def test_input_bound(name, cure):
    (finding,) = loading(30, 10, name).explained().findings
    assert (finding.code, finding.phase) == ("input_bound", "data")
    assert finding.lost_s == approx(0.06, rel=0.01)
    assert finding.advice.startswith(cure)
    assert [(at.file, at.line, at.share) for at in finding.where] == [("data.py", 12, 1)]


def test_as_slow_a_loader_costs_nothing_behind_a_busy_gpu():
    assert loading(30, 31).explained().verdict == HEALTHY


def test_a_loader_on_another_thread_is_not_blamed():
    program = Program()
    for _ in program.steps():
        program.thread = 2
        program.load(30)
        program.thread = 1
        program.kernel(10)
    assert program.explained().verdict == "gpu_underused"


def test_one_slow_batch_before_all_gpu_work_proves_nothing():
    program = Program()
    program.load(30)
    program.kernel(10)
    assert program.explained().verdict.startswith(f"{UNDECIDED}: the only batch took 30.0 ms")


def small_kernels(host_ms):
    program = Program()
    for _ in range(200):
        program.work(host_ms)
        program.kernel(0.02)
    return program.explained()


def test_one_pass_that_the_host_launches_too_slowly():
    (finding,) = small_kernels(host_ms=0.09).findings
    assert finding.code == "gpu_underused"
    assert "(65%)" in finding.evidence  # Of 80% in all. The rest may be the profiler's.
    assert "launching 200 kernels" in finding.evidence
    assert finding.advice.startswith("Compile")


def test_as_small_kernels_are_fine_where_the_host_keeps_ahead():
    assert small_kernels(host_ms=0).verdict == HEALTHY


def reading_the_loss(after_ms, reads=True):
    program = Program()
    for _ in program.steps():
        program.kernel(10)
        if reads:
            with program.frame("train.py(40): log_loss"):
                program.item()
        program.work(after_ms)
    return program.explained()


def test_a_sync_is_charged_with_the_idle_time_after_it():
    (finding,) = reading_the_loss(after_ms=6).findings
    assert finding.code == "gpu_underused"
    assert "18.1 ms followed a GPU sync, above all in .item()" in finding.evidence
    assert finding.where[0].function == "log_loss"
    assert finding.advice.startswith("Take the sync out")


def test_its_cure_works_and_a_long_wait_alone_is_no_loss():
    assert reading_the_loss(after_ms=6, reads=False).verdict == HEALTHY
    assert reading_the_loss(after_ms=0.1).verdict == HEALTHY


def test_a_sync_is_not_blamed_for_a_host_that_is_too_slow_anyway():
    (finding,) = reading_the_loss(after_ms=100).findings
    assert finding.advice.startswith("Move that work")


def test_long_work_on_the_host_is_named():
    program = Program()
    for _ in program.steps():
        program.kernel(10)
        with program.inside("[pl][profile][Callback]Plotter.on_train_batch_end"):
            program.work(30)
    assert "above all in [pl][profile][Callback]Plotter" in program.explained().findings[0].evidence


def copying(kind, stream="main"):
    program = Program()
    for _ in program.steps():
        program.copy(8, kind, stream=stream)
        program.kernel(10)
    return program.explained()


@pytest.mark.parametrize(
    ("kind", "cure"),
    [
        ("HtoD (Pageable -> Device)", "Set pin_memory=True"),
        ("HtoD (Pinned -> Device)", "Send fewer bytes"),
        ("DtoH (Device -> Pageable)", "Keep results on the GPU"),
    ],
)
def test_transfer_bound(kind, cure):
    (finding,) = copying(kind).findings
    assert finding.code == "transfer_bound"
    assert finding.lost_s == approx(0.032, rel=0.01)
    assert finding.advice.startswith(cure)


def test_copies_beside_compute_or_within_the_gpu_are_no_transfer():
    assert copying("HtoD (Pinned -> Device)", stream="side").verdict == HEALTHY
    assert copying("DtoD (Device -> Device)").verdict == HEALTHY


def pausing(pause, in_steps, has_marks=True):
    program = Program()
    for step in program.steps(6) if has_marks else range(6):
        program.kernel(5)
        if step in in_steps:
            pause(program)
        program.kernel(5)
    return program.explained()


def allocate(program):
    program.call("cudaMalloc", 100)


def compile_again(program):
    with program.inside("_compile.compile_inner (dynamo_timed)"):
        program.work(100)


@pytest.mark.parametrize("has_marks", [True, False])
@pytest.mark.parametrize(
    ("pause", "cure"), [(allocate, "Let torch reuse"), (compile_again, "Stop the recomp")]
)
def test_setup_is_a_slow_start_only_where_it_dies_down(pause, cure, has_marks):
    assert codes(pausing(pause, [0], has_marks).findings) == ["slow_start"]
    (finding,) = pausing(pause, range(6), has_marks).findings
    assert finding.code == "gpu_underused"
    assert finding.advice.startswith(cure)


def test_a_first_step_that_is_slow_in_python():
    assert codes(pausing(lambda program: program.work(100), [0]).findings) == ["slow_start"]
    assert pausing(lambda program: program.work(4), [0]).verdict == HEALTHY


def test_idle_time_while_work_is_queued_means_that_activity_is_missing():
    program = Program()
    for _ in program.steps():
        program.load(1)
        *lost, _ = program.graph(10, 10, 10)
        program.events = [event for event in program.events if event not in lost]
        program.item()
    trace = program.explained()
    assert trace.verdict.startswith(UNDECIDED)
    assert "incomplete" in trace.verdict
    assert trace.findings == trace.hints == ()


def test_a_sync_that_waits_for_an_idle_gpu_means_that_too():
    program = Program()
    for _ in program.steps():
        _, *lost = program.graph(10, 10, 10)
        program.events = [event for event in program.events if event not in lost]
        program.synchronize()
    assert "incomplete" in program.explained().verdict


def test_launches_without_kernels_are_no_idle_gpu():
    program = Program()
    for number in range(30):
        kernel = program.kernel(1)
        program.work(1)
        if 5 <= number < 25:
            program.events.remove(kernel)
    assert "67% of its launches have no kernel" in program.explained().verdict


def without(category, program):
    program.events = [event for event in program.events if event["cat"] != category]
    return program.explained()


def test_a_failed_capture_has_no_gpu_figures():
    trace = without("kernel", healthy())
    assert trace.verdict.startswith(f"{UNDECIDED}: the trace has launches but no kernels")
    assert trace.ranks[0].total_ms is trace.ranks[0].idle_ms is None


def test_idle_time_has_no_cause_without_launch_calls():
    assert without("cuda_runtime", loading(30, 10)).verdict.endswith("the trace has no launch calls")
    assert without("cuda_runtime", healthy()).verdict == HEALTHY


def test_a_few_tiny_kernels_get_no_verdict():
    assert "only 4 kernels" in loading(30, 0.01).explained().verdict


def running(*kernels, card=A100, host_ms=0, annotation="forward"):
    """Each kernel is its operator and its name."""
    program = Program(card=card)
    for _ in program.steps():
        program.work(host_ms)
        with program.inside(annotation):
            for operator, name in kernels:
                program.kernel(2, name, operator)
    return program.explained()


V100 = {"id": 0, "name": "Tesla V100", "computeMajor": 7}
GTX = {"id": 0, "name": "GeForce GTX 1660", "computeMajor": 7}
FP32 = ("aten::mm", "ampere_sgemm_128x64_nn")


@pytest.mark.parametrize(("card", "precision"), [(A100, '"bf16-mixed"'), (V100, '"16-mixed"')])
def test_unused_tensor_cores(card, precision):
    (hint,) = running(FP32, card=card).hints
    assert hint.code == "fp32_on_tensor_cores"
    assert precision in hint.advice


def test_no_such_hint_where_they_are_used_or_absent_or_would_not_help():
    assert not running(("aten::mm", "sm80_xmma_gemm_tf32f32_tf32f32_f32_nn")).hints
    assert not running(FP32, card=GTX).hints
    assert not running(FP32, host_ms=20).hints


def test_unfused_attention():
    product = ("aten::bmm", "gemm")
    softmax = ("aten::_softmax", "softmax_warp_forward")
    (hint,) = running(product, ("aten::mul", ELEMENTWISE), softmax, product, ("aten::mm", "gemm")).hints
    assert hint.code == "unfused_attention"
    assert "80% of the compute" in hint.evidence
    assert not running(("aten::_flash_attention_forward", "flash_fwd"), ("aten::mm", "gemm"), softmax).hints


def test_elementwise_kernels_in_a_row():
    chain = [("aten::mm", "gemm"), ("aten::mul", ELEMENTWISE), ("aten::add", ELEMENTWISE)]
    assert codes(running(*chain).hints) == ["unfused_elementwise"]
    assert not running(*chain[:2]).hints
    assert not running(*chain, ("fused", "triton_poi_fused_mul_0")).hints
    assert not running(*chain, annotation="Optimizer.step#Adam.step").hints
