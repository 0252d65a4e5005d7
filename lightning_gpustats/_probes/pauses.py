"""What torch does behind the loop's back: compiling again, and debugging."""

import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lightning_gpustats._base import frames
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.evidence import Compiles
from lightning_gpustats._records.job import Work
from lightning_gpustats._timing.timer import TimedBatch


def compiled_graphs() -> int:
    """A count that grows whenever torch.compile builds a graph."""
    stats = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("stats")
    return int(stats.get("unique_graphs", 0)) if stats else 0


class CompileProbe(Probe):
    """A step in which torch.compile works is warm-up. Dynamo is never imported for a user who has not."""

    name = "torch.compile's work"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.recompiles = 0
        self._functions: dict[str, Compiles] = {}
        self._last: object = None

    def _log(self) -> Any:
        return getattr(sys.modules.get("torch._dynamo.utils"), "_compilation_metrics", None) or [None]

    def open(self) -> None:
        self._last = self._log()[-1]

    def end_batch(self, work: Work, step: int | None) -> None:
        if self._log()[-1] is not self._last:
            self.context.timer.skip_step()
            self._read_log(step if step is not None else self.context.timer.step)

    def _read_log(self, step: int | None) -> None:
        log = list(self._log())
        start = next((n + 1 for n, entry in enumerate(log) if entry is self._last), 0)
        self._last = log[-1]
        for entry in filter(None, log[start:]):
            function, _, attempt = str(entry.compile_id).rpartition("/")
            if entry.co_name and function not in self._functions and len(self._functions) < 256:
                where = frames.shown(entry.co_filename or ""), entry.co_firstlineno or 0, entry.co_name
                self._functions[function] = Compiles(*where)
            hit_limit = bool(
                re.search(r"(recompile|cache.size).limit", str(entry.fail_reason), re.IGNORECASE)
            )
            known = self._functions.get(function)
            if known and (hit_limit or (entry.co_name and attempt.split("_")[0] != "0")):
                self.recompiles += 1
                self._functions[function] = replace(
                    known,
                    recompiles=known.recompiles + (not hit_limit),
                    seconds=known.seconds + (entry.entire_frame_compile_time_s or 0.0),
                    reason=_bare(getattr(entry, "recompile_reason", None) or "") or known.reason,
                    hit_limit=known.hit_limit or hit_limit,
                    step=step if known.step is None else known.step,
                )

    def report(self) -> Mapping[str, object]:
        again = [known for known in self._functions.copy().values() if known.recompiles]
        utils: Any = sys.modules.get("torch._dynamo.utils")
        if again and "cache_size_limit reached" in utils.counters.get("unimplemented", ()):
            # An older torch only counts that some function met the limit.
            limit = utils.config.cache_size_limit
            again = [replace(known, hit_limit=known.recompiles + 1 >= limit) for known in again]
        return {"compiles": tuple(sorted(again, key=lambda known: (not known.hit_limit, -known.seconds))[:5])}


def _bare(reason: str) -> str:
    """torch's reason, without the source text and the values that it quotes."""
    guard = re.sub(r"^[\d/_]+: ", "", reason.partition("\n")[0].partition("  #")[0]).strip()
    return re.sub(r" == .*", " changed", guard)[:200]


class DebugProbe(Probe):
    """Which of torch's aids to debugging are on for most of the run."""

    name = "debugging modes"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looks = 0
        self._seen = Counter[str]()
        self._has_cprofile = False

    def begin_loop(self) -> None:
        self._has_cprofile = self.context.job.loop.settings().get("profiler") == "AdvancedProfiler"

    def tick(self) -> None:
        if self.context.timer.steady:
            self._looks += 1
            self._seen["anomaly"] += torch.is_anomaly_enabled()
            self._seen["profiler"] += bool(getattr(torch.autograd.profiler, "_is_profiler_enabled", False))

    def batch_timed(self, batch: TimedBatch) -> None:
        if batch.step and not batch.step % 16:
            self.tick()

    def report(self) -> Mapping[str, object]:
        modes = [mode for mode, seen in self._seen.copy().items() if seen >= max(3, 0.6 * self._looks)]
        if (
            self.context.job.device.type == "cuda"
            and os.environ.get("CUDA_LAUNCH_BLOCKING", "").strip() == "1"
        ):
            modes.append("launch_blocking")
        if self._has_cprofile:
            modes.append("cprofile")
        return {"debug_modes": tuple(modes)}
