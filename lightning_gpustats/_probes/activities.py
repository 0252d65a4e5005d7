"""What a stack is doing, read from the frames of torch, Lightning and torchmetrics in it."""

import functools
import linecache
from collections.abc import Callable, Sequence
from itertools import pairwise

from lightning_gpustats._base import frames
from lightning_gpustats._base.frames import Frame, Receiver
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

Namer = Callable[[Receiver], str | None]
Description = tuple[str, frames.Line | None]
"""The activity, and the line to blame."""


def describe(stack: Sequence[Frame], name_loader: Namer, name_metric: Namer = lambda _: None) -> Description:
    """`name_loader` is asked about a loader or its iterator."""
    for depth, frame in enumerate(stack[:_MOST_ABOVE_COLLECT]):
        if _calls_collector(frame, is_innermost=depth == 0):
            return evidence.GC_COLLECT, frames.blame(stack[depth:])
    depths = _outermost_depths(stack)
    activity = next((kind for kind in _ORDER if kind in depths), "")
    if activity == evidence.SYNC_DIST:  # The call of self.log, and not what it calls.
        return activity, frames.blame(stack[depths[activity] :])
    receiver = stack[depths[activity]].receiver if activity else None
    if activity == evidence.METRIC and receiver:
        return _describe_metric(stack, depths[activity], receiver, name_metric(receiver))
    if activity == evidence.LOADER:
        # A loop's own `for batch in ...` is not what makes its loader slow.
        return _describe_loader(stack[: depths[activity]], name_loader(receiver) if receiver else None)
    return activity, frames.blame(stack)


def _calls_collector(frame: Frame, *, is_innermost: bool) -> bool:
    is_lightnings_helper = frame.module.endswith("utilities.memory")
    if frames.author_of(frame.file, frame.module) == frames.PLUMBING and not is_lightnings_helper:
        return False
    call = "collect(" if is_innermost else "gc.collect("
    return call in linecache.getline(frame.file, frame.number)


@functools.lru_cache(maxsize=4096)
def _sign(module: str, function: str) -> str | None:
    fits = (kind for kind, end, names in _SIGNS if module.endswith(end) and (not names or function in names))
    return next(fits, None)


def _outermost_depths(stack: Sequence[Frame]) -> dict[str, int]:
    """For each activity that the stack shows, the depth of its outermost frame."""
    depths = {}
    for depth, frame in enumerate(stack):
        sign = _sign(frame.module, frame.function)
        if sign == evidence.METRIC and not _is_users_metric(frame.receiver):
            continue
        if sign:
            depths[sign] = depth
    if evidence.COLLECTIVE not in depths:
        depths.pop(evidence.SYNC_DIST, None)
    return depths


def _is_users_metric(receiver: Receiver | None) -> bool:
    """Lightning keeps each logged number in a metric of its own."""
    return receiver is not None and receiver.kind.__name__ != "_ResultMetric"


def _describe_metric(stack: Sequence[Frame], depth: int, metric: Receiver, name: str | None) -> Description:
    call = next((method for method in ("compute", "update") if method in metric.variables), "forward")
    line = frames.blame(stack)
    if line and "torchmetrics" in line[0]:  # One line, and not its insides.
        line = frames.blame(stack[max(0, depth - 1) :])
    return f"{evidence.METRIC}{name or metric.kind.__name__}.{call}()", line


def _describe_loader(inside: Sequence[Frame], index: str | None) -> Description:
    if _is_sampling(inside):
        return evidence.SAMPLER, frames.blame(inside)
    return f"{evidence.LOADER}{index}" if index else "", frames.blame(inside)


def _is_sampling(stack: Sequence[Frame]) -> bool:
    return any(
        frame.function in ("__iter__", "__next__")
        and caller.function in ("_next_index", "_reset", "__init__")
        and caller.module == "torch.utils.data.dataloader"
        for frame, caller in pairwise(stack)
    )
