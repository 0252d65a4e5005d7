"""What one loader's workers have reported, over all its epochs."""

from dataclasses import dataclass, field, replace

from lightning_gpustats._core import sections
from lightning_gpustats._core.sampling.held_lines import HeldLines
from lightning_gpustats._core.sampling.line_times import LineTimes
from lightning_gpustats._core.totals import Sums, new_sums
from lightning_gpustats._records.host import Settings
from lightning_gpustats._records.loading import Loader

_MOST_LINES = 6


@dataclass(eq=False)
class LoaderTally:
    name: str
    line: str
    settings: Settings
    is_stream: bool
    sums: Sums = field(default_factory=new_sums)
    """Of the workers' SUMS slots."""
    batches_by_worker: Sums = field(default_factory=new_sums)
    lines: LineTimes = field(default_factory=LineTimes)
    held_lines: HeldLines = field(default_factory=HeldLines)
    samples: int = 0
    loaders: int = 0
    """How many it has stood for."""
    threads: int | None = None
    taken: int = 0
    """The batches that the loop took from its workers, between probes that lay in one pass."""
    trained: int = 0
    """Those that it trained on meanwhile."""
    _sums_at_last_point: Sums = field(default_factory=new_sums)

    @property
    def taken_per_trained(self) -> float:
        return max(1.0, self.taken / self.trained) if self.trained else 1.0

    def sections_s(self, *, since_last_point: bool) -> dict[str, float]:
        """Returns the sections' seconds for one batch, by the section's name."""
        sums = self.sums.copy()
        before = self._sums_at_last_point if since_last_point else new_sums()
        batches = sums["batches"] - before["batches"]
        if not batches:
            return {}
        if since_last_point:
            self._sums_at_last_point = sums
        return {
            key.removeprefix(sections.PREFIX): (seconds - before[key]) / batches
            for key, seconds in sums.items()
            if key.startswith(sections.PREFIX)
        }

    def record(self) -> Loader:
        sums = self.sums.copy()
        loader = Loader(
            self.name,
            self.line,
            self.settings,
            self.lines.records(_MOST_LINES, self.held_lines),
            is_stream=self.is_stream,
            is_made_anew=self.loaders > 1,
        )
        if not (sums["fetch_s"] and sums["batches"]):
            return loader
        return replace(
            loader,
            fetch_ms=1000 * sums["fetch_s"] / sums["batches"],
            taken_per_trained=self.taken_per_trained,
            burst_s=sums["burst_s"],
            worker_cores=sums["cpu_s"] / sums["fetch_s"],
            worker_threads=self.threads,
            busiest_share=max(self.batches_by_worker.copy().values(), default=0.0) / sums["batches"],
        )
