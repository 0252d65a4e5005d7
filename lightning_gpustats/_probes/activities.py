"""What a stack is doing, read from the frames of torch, Lightning and torchmetrics in it."""

import functools
import linecache
from collections.abc import Callable, Sequence
from itertools import pairwise
from types import FrameType

from lightning_gpustats._base import frames
from lightning_gpustats._records import evidence

# The end of the module's name and the functions in it, where none means all. The first that fits wins.
_SIGNS = (
    (evidence.METRIC, "torchmetrics.metric", ("wrapped_func", "forward")),
    (evidence.SYNC_DIST, "logger_connector.result", ("update", "compute")),
    (evidence.LOADER, "torch.utils.data.dataloader", ("__iter__", "__next__")),
    (evidence.COMPILE, "torch._dynamo.convert_frame", ()),
    (evidence.COMPILE, "torch._inductor.compile_fx", ()),
    (evidence.HYPERPARAMETERS, "loggers.utilities", ("_log_hyperparams",)),
    (evidence.HYPERPARAMETERS, "core.saving", ("save_hparams_to_yaml",)),
    (evidence.COLLECTIVE, "torch.distributed.distributed_c10d", ()),
    (evidence.COLLECTIVE, "torch.nn.parallel.distributed", ("_sync_buffers",)),
    (evidence.COLLECTIVE, "lightning.fabric.utilities.distributed", ("_sync_ddp",)),
    (evidence.COLLECTIVE, "lightning_fabric.utilities.distributed", ("_sync_ddp",)),
    (evidence.RESTORE, "checkpoint_connector", ("_restore_modules_and_callbacks", "restore_training_state")),
    (evidence.SANITY_CHECK, "trainer.trainer", ("_run_sanity_check",)),
)
_ORDER = tuple(dict.fromkeys(activity for activity, _, _ in _SIGNS))
_MOST_ABOVE_COLLECT = 4  # A collection lets us look only in a finalizer or a callback that it runs.

Namer = Callable[[object], str | None]


@functools.lru_cache(maxsize=4096)
def _sign(module: str, function: str) -> str | None:
    fits = (kind for kind, end, names in _SIGNS if module.endswith(end) and (not names or function in names))
    return next(fits, None)


def describe(
    stack: Sequence[tuple[FrameType, int]], name_loader: Namer, name_metric: Namer = lambda metric: None
) -> tuple[str, frames.Line | None]:
    """The activity and the line to blame. `name_loader` is asked about a loader or its iterator."""
    for depth, (frame, number) in enumerate(stack[:_MOST_ABOVE_COLLECT]):
        code, call = frame.f_code, "gc.collect(" if depth else "collect("
        if "collect" in code.co_names and call in linecache.getline(code.co_filename, number):
            return evidence.GC_COLLECT, frames.blame(stack[depth:])
    depths = {}
    for depth, (frame, _) in enumerate(stack):
        sign = _sign(frames.module_of(frame), frame.f_code.co_name)
        # Lightning keeps each logged number in a metric of its own.
        if sign and (
            sign != evidence.METRIC or type(frames.local(frame, "self")).__name__ != "_ResultMetric"
        ):
            depths[sign] = depth
    if evidence.COLLECTIVE not in depths:
        depths.pop(evidence.SYNC_DIST, None)
    activity = next((kind for kind in _ORDER if kind in depths), "")
    if activity == evidence.SYNC_DIST:  # The call of self.log, and not what it calls.
        stack = stack[depths[activity] :]
    elif activity in (evidence.METRIC, evidence.LOADER):
        frame = stack[depths[activity]][0]
        owner = frames.local(frame, "self")
        if activity == evidence.METRIC:
            call = next((n for n in ("compute", "update") if n in frame.f_code.co_freevars), "forward")
            activity += f"{name_metric(owner) or type(owner).__name__}.{call}()"
            if (line := frames.blame(stack)) and "torchmetrics" in line[0]:  # One line, and not its insides.
                stack = stack[max(0, depths[evidence.METRIC] - 1) :]
        else:
            # A loop's own `for batch in ...` is not what makes its loader slow.
            stack = stack[: depths[evidence.LOADER]]
            activity = f"{activity}{index}" if (index := name_loader(owner)) else ""
            activity = evidence.SAMPLER if _is_sampling(stack) else activity
    return activity, frames.blame(stack)


def _is_sampling(stack: Sequence[tuple[FrameType, int]]) -> bool:
    return any(
        frame.f_code.co_name in ("__iter__", "__next__")
        and caller.f_code.co_name in ("_next_index", "_reset", "__init__")
        and frames.module_of(caller) == "torch.utils.data.dataloader"
        for (frame, _), (caller, _) in pairwise(stack)
    )
