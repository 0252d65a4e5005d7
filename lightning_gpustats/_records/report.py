"""The typed report of a run. gpustats.json is these records, field for field.

`Rank` and `Summary` inherit each topic's evidence, so a topic adds a field in its own file.
"""

from dataclasses import dataclass

from lightning_gpustats._records.endings import EndingOfRank
from lightning_gpustats._records.findings import Account, Finding, Hint, Place
from lightning_gpustats._records.gpu import Gpu, GpuOfRank, GpusOfRun
from lightning_gpustats._records.hangs import HangsOfRank, HangsOfRun
from lightning_gpustats._records.host import HostOfRank, SettingsOfRun
from lightning_gpustats._records.labels import WARMUP
from lightning_gpustats._records.lineage import Lineage, Unsaved
from lightning_gpustats._records.loading import LoadersOfRank
from lightning_gpustats._records.memory import MemoryOfRank
from lightning_gpustats._records.modules import ModulesOfRun
from lightning_gpustats._records.pauses import PausesOfRank
from lightning_gpustats._records.ranks import WaitsOfRank
from lightning_gpustats._records.resources import ResourcesOfRank
from lightning_gpustats._records.stacks import StacksOfRank, StacksOfRun
from lightning_gpustats._records.steps import StepsOfRank, StepsOfRun
from lightning_gpustats._records.throughput import ThroughputOfRank, ThroughputOfRun
from lightning_gpustats._records.trace import TraceOfRun

FORMAT = 1


@dataclass(frozen=True)
class Rank(
    EndingOfRank,
    HangsOfRank,
    ResourcesOfRank,
    MemoryOfRank,
    ThroughputOfRank,
    WaitsOfRank,
    LoadersOfRank,
    PausesOfRank,
    StacksOfRank,
    StepsOfRank,
    GpuOfRank,
    HostOfRank,
):
    """What one process measured."""

    rank: int
    checkpoints: int = 0
    error: str | None = None
    """The type of the exception that ended it."""
    not_measured: tuple[str, ...] = ()


@dataclass(frozen=True)
class Summary(
    StacksOfRun, ModulesOfRun, TraceOfRun, StepsOfRun, HangsOfRun, ThroughputOfRun, GpusOfRun, SettingsOfRun
):
    """What a whole job measured, and the verdict on it."""

    format: int
    stage: str
    """One of "fit", "validate", "test" or "predict"."""
    status: str
    """One of "running", "finished", "interrupted" or "failed". A reader of its files may find it "dead"."""
    steps: int
    wall_s: float
    budget_s: dict[str, float]
    """Rank zero's wall time, by line."""
    lineage: Lineage = Lineage()
    account: Account | None = None
    """None where no step was timed, and in a hang."""
    findings: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    """What the run was warned of, and is no longer among its findings."""
    verdict: str = ""
    seen: str = ""
    """What follows a verdict that names no finding."""
    seen_where: tuple[Place, ...] = ()
    needs_trace: bool = False
    """Whether a trace would settle a verdict of "not enough to tell"."""
    hints: tuple[Hint, ...] = ()
    not_measured: tuple[str, ...] = ()
    unsaved: Unsaved | None = None
    """None where the monitor cannot know what was saved."""
    is_status_sure: bool = True
    """False for "dead" found only by its silence, and for "finished" with an exit code that nothing shows."""
    run_id: str = ""
    started: str = ""
    updated: str = ""
    """When this report was made. Both are in UTC."""
    step: int | None = None
    """The last that has ended, on the loggers' axis."""
    version: str = ""
    """Of lightning-gpustats. Empty in the files of 0.1.0."""
    front_end: str = "trainer"
    """The name of its adapter's `Framework`."""
    missing_ranks: tuple[int, ...] = ()
    """Those whose last figures never reached rank zero."""
    unlisted_ranks: int = 0
    """How many a file had no room for."""
    ranks: tuple[Rank, ...] = ()

    @property
    def rank_zero(self) -> Rank:
        return self.ranks[0] if self.ranks else Rank(0)

    @property
    def rank_count(self) -> int:
        return len({*(rank.rank for rank in self.ranks), *self.missing_ranks}) + self.unlisted_ranks

    @property
    def energy_j(self) -> float | None:
        """The energy of all cards. MIG slices share their board's counter, so each board counts once."""
        by_board = {gpu.board or gpu.uuid: gpu.energy_j for gpu in self.gpus if gpu.energy_j is not None}
        return sum(by_board.values()) if by_board else None

    @property
    def samples_per_step(self) -> float | None:
        """The samples in a step of the whole job. None unless every rank has told its own."""
        counts = [
            rank.samples_per_s * rank.step_ms / 1000 / rank.throughput.ranks_per_batch
            for rank in self.ranks
            if rank.samples_per_s and rank.throughput.ranks_per_batch
        ]
        if not counts or len(counts) + self.unlisted_ranks != self.rank_count:
            return None
        return sum(counts) * self.rank_count / len(counts)

    @property
    def awake_s(self) -> float:
        """The run's time, less that in which rank zero was suspended."""
        return self.wall_s - self.rank_zero.suspended_s

    @property
    def steps_per_s(self) -> float | None:
        """The rate of steps after warm-up, with validation and checkpoints."""
        own = self.rank_zero
        after_warmup_s = self.awake_s - self.budget_s.get(WARMUP, 0.0)
        return own.steady_steps / after_warmup_s if own.steady_steps and after_warmup_s > 0 else None

    @property
    def job_samples_per_s(self) -> float | None:
        """The rate of samples of all ranks after warm-up, with validation and checkpoints."""
        samples = self.samples_per_step
        return samples * self.steps_per_s if samples and self.steps_per_s else None

    def headroom_mib(self, gpu: Gpu) -> float:
        """Returns how much more the job could have taken on this card, at its peak."""
        on_card_mib = (gpu.mem_usable_mib or 0.0) - (gpu.mem_peak_mib or 0.0)
        under_caps_mib = [
            rank.gpu_cap_mib - (rank.reserved_peak_mib or 0.0)
            for rank in self.ranks
            if rank.gpu == gpu.uuid and rank.gpu_cap_mib
        ]
        return max(0.0, min([on_card_mib, *under_caps_mib]))

    def gpu_of(self, rank: Rank) -> Gpu | None:
        """Returns the card that a rank trains on, where it was read."""
        return next((gpu for gpu in self.gpus if gpu.uuid == rank.gpu), None)
