"""Puts a run together. A new probe or sink is added here."""

from collections.abc import Callable, Sequence

from lightning_gpustats._base.clock import Deadline
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._gpu.devices import UnknownGpu
from lightning_gpustats._options import Options
from lightning_gpustats._probes import throughput
from lightning_gpustats._probes.allocator import AllocatorProbe
from lightning_gpustats._probes.batches import BatchProbe
from lightning_gpustats._probes.garbage import GarbageProbe
from lightning_gpustats._probes.gpu import GpuProbe
from lightning_gpustats._probes.host import HostProbe
from lightning_gpustats._probes.loaders import LoaderProbe
from lightning_gpustats._probes.memory import MemoryProbe
from lightning_gpustats._probes.pauses import CompileProbe, DebugProbe
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._probes.settings import SettingsProbe
from lightning_gpustats._probes.stacks import StackProbe
from lightning_gpustats._probes.steps import StepProbe
from lightning_gpustats._probes.timeline import StallProbe, TimelineProbe
from lightning_gpustats._probes.waits import WaitProbe
from lightning_gpustats._probes.watchdog import Watchdog
from lightning_gpustats._ranks.channel import RankChannel
from lightning_gpustats._ranks.labels import GpuLabels, RankInfo
from lightning_gpustats._records.job import JobInfo
from lightning_gpustats._run.run import Run
from lightning_gpustats._run.saver import Saver
from lightning_gpustats._run.sink import Sink
from lightning_gpustats._timing.marks import CudaMarks, MarkSource
from lightning_gpustats._timing.timer import PhaseTimer

# Just under the promised 2 s, which must also hold the rest of the start.
WAIT_S, STRICT_WAIT_S = 1.8, 30.0


class Refusal(RuntimeError):
    """The options cannot be met here. The message is for the user."""


def start_run(job: JobInfo, options: Options, sinks: Callable[[Context], Sequence[Sink]]) -> Run:
    """Blocks until the driver's first answer, or the limit. Whatever it raises, it leaves nothing behind."""
    notices = Notices(job.rank, hold=job.stage != "fit")
    timer = PhaseTimer(CudaMarks(job.device) if job.device.type == "cuda" else MarkSource())
    context = Context(job, options, notices, timer, _channel(job, options, notices))
    gpu = GpuProbe(context)
    try:
        _check(context, gpu)
        own_sinks = [Saver(context)] if options.report else []
        run = Run(context, _probes(context, gpu), [*own_sinks, *sinks(context)] if job.rank == 0 else [])
    except BaseException:
        gpu.close(Deadline(0.0), None)
        timer.marks.close()
        raise
    try:
        run.open()
    except BaseException:
        run.close(None, discard=True)
        run.release()
        raise
    return run


def _probes(context: Context, gpu: GpuProbe) -> list[Probe]:
    """They are called in this order, and closed in the reverse."""
    job, options = context.job, context.options
    loaders, compiles = LoaderProbe(context), CompileProbe(context)
    kinds = (
        SettingsProbe,
        HostProbe,
        BatchProbe,
        StepProbe,
        MemoryProbe,
        StallProbe,
        GarbageProbe,
        DebugProbe,
    )
    probes: list[Probe] = [*(kind(context) for kind in kinds), compiles, gpu, AllocatorProbe(context, gpu)]
    probes += throughput.probes(context)
    if options.times_phases and job.rank == 0:
        probes.append(TimelineProbe(context, gpu, compiles))
    if options.times_phases and job.world_size > 1:
        probes.append(WaitProbe(context))
    if options.times_phases and options.stacks:
        probes += [loaders, StackProbe(context, loaders, gpu)]
    if options.hang_after_s != 0:
        probes.append(Watchdog(context, loaders))
    return probes


def _channel(job: JobInfo, options: Options, notices: Notices) -> RankChannel:
    labels, info = GpuLabels(options, job.world_size, job.nodes), RankInfo(job.rank, job.node, job.local_rank)
    if job.world_size > 1 and job.store is not None:
        from lightning_gpustats._ranks import store  # Some builds of torch have no stores.

        # Outside a fit, ranks may end far apart, and must hear in time that rank zero is leaving.
        beat_s = min(5.0 if job.stage == "fit" else 0.4, (options.hang_after_s or 60.0) / 4)
        return (store.Sender if job.rank else store.Collector)(labels, info, job, notices, beat_s)
    if job.world_size > 1:
        text = "this strategy has no torch.distributed store, so only rank zero is shown."
        notices.warn_once("no store", text, gap="the other ranks", every_rank=False)
    return RankChannel(labels, info)


def _check(context: Context, gpu: GpuProbe) -> None:
    """What is missing takes one line, or with `strict` is an error."""
    job, options, kind = context.job, context.options, context.job.device.type
    name = "GPUStatsMonitor" if job.front_end == "trainer" else "watch"
    failure = gpu.connect(STRICT_WAIT_S if options.strict else WAIT_S)
    if isinstance(failure, UnknownGpu):
        raise Refusal(f"{name}: {failure}")
    device = {"cuda": "ROCm", "cpu": "the CPU", "mps": "Apple silicon"}.get(kind, kind)
    has_no_gpu = not (gpu.has_cards or options.devices)
    missing = [f"there is no NVIDIA GPU to read (training is on {device})"] if has_no_gpu else []
    if not job.has_loggers and job.front_end == "trainer":
        missing.append("the Trainer has no logger, so nothing is charted")
    if options.strict and (missing or failure):
        missing += [f"the GPU cannot be read: {failure}"] if failure else []
        raise Refusal(f"{name}(strict=True): {'; '.join(missing)}")
    if failure:
        gpu.complain(failure)
    if kind not in ("cpu", "cuda"):
        missing.append(
            "times are on the host's clock, which runs ahead of this device, so phases may be wrong"
        )
    if missing:
        gap = f"GPU readings (training on {device})" if has_no_gpu else None
        text = f"{'; '.join(missing)}. Timings and training go on."
        context.notices.warn_once("start", text, gap=gap, every_rank=False)
