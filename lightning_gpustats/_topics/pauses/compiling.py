"""Notes what torch.compile compiles again, and counts each step in which it works as warm-up."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._private_api import dynamo
from lightning_gpustats._records.host import SettingsOfRun
from lightning_gpustats._records.pauses import Compiles, PausesOfRank
from lightning_gpustats._util import frames

_MOST_FOLLOWED = 256
_MOST_REPORTED = 5
_LIMIT = re.compile(r"(recompile|cache.size).limit", re.IGNORECASE)


class CompileCollector(Collector):
    name = "torch.compile's work"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._by_frame: dict[str, Compiles] = {}
        self._log: Sequence[object] | None = None
        self._latest: object = None

    def start(self) -> None:
        self._log = dynamo.compilation_log()
        self._latest = self._log[-1] if self._log else None

    def probe(self, probe: Probe) -> None:
        self._log = dynamo.compilation_log()  # Dynamo makes it anew where it is given another limit.

    def after_batch(self, size: BatchSize, step: int | None) -> None:
        if self._log is None:
            self._log = dynamo.compilation_log()
        latest = self._log[-1] if self._log else None
        if latest is self._latest:
            return
        tape = self.context.tape
        tape.skip_step()
        before = self._latest
        self._latest = latest
        for compilation in dynamo.compilations_since(before):
            self._note(compilation, tape.step if step is None else step)

    def _note(self, compilation: dynamo.Compilation, step: int | None) -> None:
        if compilation.function and len(self._by_frame) < _MOST_FOLLOWED:
            first = Compiles(frames.shown(compilation.file), compilation.line, compilation.function)
            self._by_frame.setdefault(compilation.frame, first)
        known = self._by_frame.get(compilation.frame)
        hit_limit = bool(_LIMIT.search(compilation.failure))
        if known is None or not (hit_limit or (compilation.function and compilation.is_repeat)):
            return
        self.context.shared.recompiles += 1
        self._by_frame[compilation.frame] = replace(
            known,
            recompiles=known.recompiles + (not hit_limit),
            seconds=known.seconds + compilation.seconds,
            reason=compilation.reason or known.reason,
            hit_limit=known.hit_limit or hit_limit,
            step=step if known.step is None else known.step,
        )

    def evidence(self) -> Iterator[PausesOfRank | SettingsOfRun]:
        if self._by_frame:  # A loop of the user's own has no setting that tells.
            yield SettingsOfRun(settings={"compiled": True})
        repeated = [known for known in self._by_frame.copy().values() if known.recompiles]
        if repeated and (limit := dynamo.limit_that_was_met()):
            repeated = [replace(known, hit_limit=known.recompiles + 1 >= limit) for known in repeated]
        repeated.sort(key=lambda known: (not known.hit_limit, -known.seconds))
        yield PausesOfRank(compiles=tuple(repeated[:_MOST_REPORTED]))
