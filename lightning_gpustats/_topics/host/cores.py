"""How many cores computing, loading and saving need. Moving work to the background takes a free one."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._records.host import HostOfRank
from lightning_gpustats._records.labels import CHECKPOINT, COMPUTE
from lightning_gpustats._util import clock, host

_COMPUTING = "computing"


class _CpuTimes(NamedTuple):
    at: float
    process_s: float
    thread_s: float
    """With its wait for a free core."""


def _now() -> _CpuTimes:
    return _CpuTimes(clock.now(), clock.process_cpu_s(), clock.thread_cpu_s() + host.starved_s())


class CoreCollector(Collector):
    """Reads the CPU's clocks at each mark, in some probe steps and in every checkpoint."""

    name = "the use of the cores"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last: _CpuTimes | None = None
        self._is_probing = False
        self._wall_s = new_sums()
        self._cpu_s = new_sums()

    def start(self) -> None:
        self.context.tape.pause_listeners.append(self._on_pause)

    def probe(self, probe: Probe) -> None:
        if not (probe.is_steady and probe.is_thorough):
            return
        self._is_probing = True
        probe.listen(self._on_mark)
        probe.at_end(self.guard, self._end_look)

    def _end_look(self, step: int) -> None:
        self._is_probing = False
        self._last = None

    def _on_pause(self, label: str) -> None:
        if label == CHECKPOINT and not self._is_probing:
            self._last = _now()
            self.context.tape.listen(self._on_mark)

    def _on_mark(self, ended: str) -> None:
        tape = self.context.tape
        last = self._last
        now = self._last = _now()
        if last and ended in COMPUTE:
            self._wall_s[_COMPUTING] += now.at - last.at
            self._cpu_s[_COMPUTING] += now.process_s - last.process_s
        elif last and ended in ("data", CHECKPOINT):
            # Not the whole process's time, since torch's idle threads spin for a while after their work.
            self._wall_s[ended] += now.at - last.at
            self._cpu_s[ended] += now.thread_s - last.thread_s
        if not self._is_probing and tape.label != CHECKPOINT:
            self._last = None
            tape.stop_listening(self._on_mark)

    def _cores(self, what: str) -> float | None:
        wall_s = self._wall_s.get(what)
        return round(self._cpu_s.get(what, 0.0) / wall_s, 2) if wall_s else None

    def evidence(self) -> Iterator[HostOfRank]:
        yield HostOfRank(
            compute_cores=self._cores(_COMPUTING),
            loading_cores=self._cores("data"),
            saving_cores=self._cores(CHECKPOINT),
        )
