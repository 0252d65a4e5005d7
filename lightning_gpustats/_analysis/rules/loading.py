"""Why a loader keeps the loop waiting."""

from collections import defaultdict
from typing import NamedTuple

from lightning_gpustats._analysis import account
from lightning_gpustats._analysis.account import Seconds
from lightning_gpustats._records import evidence
from lightning_gpustats._records.evidence import Loader
from lightning_gpustats._records.phases import RESTART
from lightning_gpustats._records.summary import Rank, Summary

# Workers are short of cores once they use this share, and fight once each core has this many busy threads.
BUSY_CORES_SHARE, THREADS_PER_CORE = 0.6, 2
MAIN_LOADER_SHARE = 0.65
# Workers keep up while they need less than this share of a batch's whole time, or of its time less the wait.
SUPPLY_OF_WHOLE, SUPPLY_OF_WORK = 1 / 3, 0.8
UNEVEN_FACTOR = 1.6  # One worker loads this many times its part of the batches.


class SlowLoader(NamedTuple):
    loader: Loader
    cause: str
    """As `slow_loader` names them."""
    waited_s: float = 0.0
    restart_s: float = 0.0
    local_ranks: int = 1


def slow_loader(run: Summary, line: str, seconds: Seconds) -> SlowLoader | None:
    """None where there are several, and the samples do not tell which."""
    own, loader = run.rank_zero, _main_loader(run, line, seconds)
    sampling_s = sum(spot.seconds for spot in account.doing(own, evidence.SAMPLER) if spot.label in seconds)
    if sampling_s > sum(seconds.values()) / 2:
        return SlowLoader(Loader("", line), "sampler")
    if loader is None:
        return None
    workers, cores = loader.settings.get("num_workers"), run.settings.get("cpu_cores")
    if not isinstance(workers, int) or not isinstance(cores, int | float):
        return None
    local_ranks = max(1, sum(rank.host == own.host for rank in run.ranks))
    waited_s, threads = sum(seconds.values()), loader.worker_threads or 0
    restart_s = sum(span for label, span in seconds.items() if label.endswith(RESTART))
    cause = "costly"
    if restart_s >= waited_s / 2 and (workers or run.settings.get("reload_dataloaders_every_n_epochs")):
        cause = "restarts"
    elif threads > 2 and threads * workers * local_ranks > THREADS_PER_CORE * cores:
        cause = "threads"
    elif _is_outside_workers(own, seconds):
        cause = "training_process"
    elif line == "data" and _keeps_up(own, loader):
        cause = "bursts" if _burst_s(own, [loader]) > waited_s / 2 else "handing_over"
    elif (loader.busiest_share or 0.0) * workers >= UNEVEN_FACTOR:
        cause = "uneven"
    elif workers * local_ranks * min(1.0, (loader.worker_cores or 1.0) / BUSY_CORES_SHARE) < cores:
        cause = "few_workers"
    return SlowLoader(loader, cause, waited_s, restart_s, local_ranks)


def starved_s(run: Summary, slow: SlowLoader | None, waited_s: float) -> float:
    """How much of the wait for training batches may be the machine's doing, and none of the loaders'.

    To hand a ready batch over, two processes wake each other a dozen times, and each time needs a core.
    """
    own = run.rank_zero
    loaders = [loader for loader in own.loaders if loader.line == "data"]
    if slow and slow.cause not in ("bursts", "handing_over"):
        return 0.0
    if not (slow or (loaders and all(_keeps_up(own, loader) for loader in loaders))):
        return 0.0
    without_core_s = sum(point.starved_ms * point.steps for point in run.timeline) / 1000
    return max(0.0, min(without_core_s, waited_s - _burst_s(own, loaders)))


def _burst_s(rank: Rank, loaders: list[Loader]) -> float:
    """The wait for slow batches. Workers may hide theirs, and the loop's may be the machine's."""
    return min(rank.stall_s, sum(loader.burst_s for loader in loaders))


def _main_loader(run: Summary, line: str, seconds: Seconds) -> Loader | None:
    own, waited_s = run.rank_zero, defaultdict[int, float](float)
    loaders = [loader for loader in own.loaders if loader.line == line]
    for spot in account.doing(own, evidence.LOADER):
        if spot.label in seconds and (found := account.loader_of(own, spot)) in loaders:
            waited_s[loaders.index(found)] += spot.seconds
    if max(waited_s.values(), default=0.0) > MAIN_LOADER_SHARE * sum(waited_s.values()) or len(loaders) == 1:
        return loaders[max(waited_s, key=waited_s.__getitem__, default=0)]
    is_unwatched = line == "data" and not loaders and run.settings.get("loaders", 1) == 1
    return Loader("", line, run.settings) if is_unwatched else None


def _keeps_up(rank: Rank, loader: Loader) -> bool:
    if loader.fetch_ms is None or not loader.busiest_share:
        return False
    supply_ms = loader.fetch_ms * loader.busiest_share * rank.steady_batches / max(rank.steady_steps, 1)
    work_ms = rank.step_ms - rank.phases_ms.get("data", 0.0)
    return supply_ms < max(SUPPLY_OF_WHOLE * rank.step_ms, SUPPLY_OF_WORK * work_ms)


def _is_outside_workers(rank: Rank, seconds: Seconds) -> bool:
    """Whether most of the time is at lines that more workers would not take over, such as a sampler's."""
    spots = [spot for spot in rank.hotspots if spot.label in seconds]
    loaders = ((spot, account.loader_of(rank, spot)) for spot in spots if spot.file)
    outside = [spot for spot, loader in loaders if loader is None or loader.settings.get("num_workers")]
    is_most = sum(spot.seconds for spot in outside) > sum(spot.seconds for spot in spots) / 2
    return bool(rank.loaders) and is_most and sum(spot.samples for spot in outside) >= account.MIN_SAMPLES
