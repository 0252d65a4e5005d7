"""Why a loader keeps the loop waiting."""

import math
from collections import defaultdict
from enum import Enum, auto
from typing import NamedTuple

from lightning_gpustats._account.claims import Seconds
from lightning_gpustats._records import stacks
from lightning_gpustats._records.labels import RESTART
from lightning_gpustats._records.loading import Loader
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._topics import accounting, blame

BUSY_CORES_SHARE = 0.6
"""A worker that is on a core for this share of its time needs a core to itself."""
THREADS_PER_CORE = 2
"""With more busy threads than this, workers fight over the cores."""
MAIN_LOADER_SHARE = 0.65
# Workers keep up while they need less than this share of a step's whole time, or of its time less the wait.
SUPPLY_OF_WHOLE = 1 / 3
SUPPLY_OF_WORK = 0.8
UNEVEN_FACTOR = 1.6
"""One worker loads this many times its part of the batches."""
WORTH_SHARING = 0.75
"""Cores are moved from torch's threads to workers only where that should cut a step to this share."""
HANDOVER_MS = 1.0
"""To get a batch from a worker takes about this long."""
_MOST_CORES = 1024
_MOST_WAITING_WORKERS_PER_CORE = 4
_SPARE_SUPPLY = 1.2
"""Workers that only just keep up fall behind at each slow batch."""


class LoadingCause(Enum):
    SAMPLER = auto()
    CHEAP = auto()
    STREAM = auto()
    RESTARTS = auto()
    THREADS = auto()
    TRAINING_PROCESS = auto()
    BURSTS = auto()
    HANDING_OVER = auto()
    UNEVEN = auto()
    FEW_WORKERS = auto()
    TORCH_HAS_THE_CORES = auto()
    COSTLY_SAMPLES = auto()


class SlowLoader(NamedTuple):
    loader: Loader
    cause: LoadingCause
    waited_s: float = 0.0
    restart_s: float = 0.0
    local_ranks: int = 1
    """How many ranks share this host's cores."""
    better_workers: int = 0
    """How many it should have, where more would help."""
    saved_s: float | None = None
    """About what that would save."""


def slow_loader(run: Summary, line: str, seconds: Seconds) -> SlowLoader | None:
    """Returns the one behind this wait. None where there are several, and the samples do not tell which."""
    own = run.rank_zero
    waited_s = sum(seconds.values())
    in_sampler = [spot for spot in accounting.doing(own, stacks.SAMPLER) if spot.label in seconds]
    if accounting.total_s(in_sampler) > waited_s / 2:
        return SlowLoader(Loader("", line), LoadingCause.SAMPLER)
    loader = _main_loader(run, line, seconds)
    if loader is None:
        return None
    workers = loader.settings.get("num_workers")
    cores = run.settings.get("cpu_cores")
    if not isinstance(workers, int) or not isinstance(cores, int | float):
        return None

    local_ranks = accounting.local_ranks(run)
    restart_s = sum(span for label, span in seconds.items() if label.endswith(RESTART))
    threads = loader.worker_threads or 0
    better_workers = 0
    saved_s = None
    if restart_s >= waited_s / 2 and (workers or run.settings.get("reload_dataloaders_every_n_epochs")):
        cause = LoadingCause.RESTARTS
    elif threads > 2 and threads * workers * local_ranks > THREADS_PER_CORE * cores:
        cause = LoadingCause.THREADS
    elif _is_outside_workers(own, seconds):
        cause = LoadingCause.TRAINING_PROCESS
    elif line == "data" and _keeps_up(own, loader):
        cause = LoadingCause.BURSTS if _burst_s(own, [loader]) > waited_s / 2 else LoadingCause.HANDING_OVER
    elif (loader.busiest_share or 0.0) * workers >= UNEVEN_FACTOR:
        cause = LoadingCause.UNEVEN
    elif loader.is_stream:
        cause = LoadingCause.STREAM
    elif not workers and line == "data" and waited_s < own.steady_batches * HANDOVER_MS / 1000:
        cause = LoadingCause.CHEAP
    elif _has_room_for_a_worker(run, loader, workers):
        cause = LoadingCause.FEW_WORKERS
        better_workers, saved_s = _more_workers(run, loader, workers)
        saved_s = saved_s and min(saved_s, waited_s)  # Another cause may have part of the loader's time.
    elif line == "data" and (better_workers := _workers_in_place_of_threads(run, loader, workers)):
        cause = LoadingCause.TORCH_HAS_THE_CORES
    else:
        cause = LoadingCause.COSTLY_SAMPLES
    return SlowLoader(loader, cause, waited_s, restart_s, local_ranks, better_workers, saved_s)


def cores_of_a_worker(rank: Rank, loader: Loader) -> float:
    """Returns how much of a core loading needs. Without workers, the training thread has shown that."""
    cores = loader.worker_cores
    if not loader.settings.get("num_workers") and loader.line == "data":
        cores = rank.loading_cores
    return 1.0 if cores is None else cores


def _has_room_for_a_worker(run: Summary, loader: Loader, workers: int) -> bool:
    busy_share = cores_of_a_worker(run.rank_zero, loader)
    each = min(1.0, busy_share / BUSY_CORES_SHARE)
    if busy_share < accounting.MOSTLY_WAITING_CORES:
        return workers * each < accounting.cores_of_rank(run)
    return accounting.spare_cores(run) - workers * each >= accounting.A_FREE_CORE * each


def _more_workers(run: Summary, loader: Loader, workers: int) -> tuple[int, float | None]:
    """Returns as many workers as would keep up and have cores, and the seconds that they would save."""
    own = run.rank_zero
    busy_share = cores_of_a_worker(own, loader)
    if busy_share < accounting.MOSTLY_WAITING_CORES:
        room = accounting.cores_of_rank(run) * _MOST_WAITING_WORKERS_PER_CORE
    else:
        room = accounting.spare_cores(run) + 1 - accounting.A_FREE_CORE
    most = max(workers + 1, int(min(room, _MOST_CORES)))
    loading_ms = _loading_ms(own, loader, workers)
    rest_ms = own.step_ms - own.phases_ms.get("data", 0.0)
    if loader.line != "data" or loading_ms <= 0 or rest_ms <= 0:
        return min(most, max(2, 2 * workers)), None
    better = min(most, max(workers + 1, math.ceil(_SPARE_SUPPLY * loading_ms / rest_ms)))
    saved_ms = own.step_ms - max(rest_ms, loading_ms / better)
    return better, accounting.over_all_steps_s(run, saved_ms) if saved_ms > 0 else None


def _loading_ms(rank: Rank, loader: Loader, workers: int) -> float:
    """Returns what one process takes to load a step's batches."""
    if not workers:
        return rank.phases_ms.get("data", 0.0)
    return fetch_ms_per_step(rank, loader)


def fetch_ms_per_step(rank: Rank, loader: Loader) -> float:
    """Returns the time that all its workers together spend on a step's batches."""
    trained = rank.steady_batches / max(rank.steady_steps, 1)
    return (loader.fetch_ms or 0.0) * trained * loader.taken_per_trained


def _workers_in_place_of_threads(run: Summary, loader: Loader, workers: int) -> int:
    """Returns the best number of workers if torch had that many threads fewer.

    0 where that would gain little.
    """
    own = run.rank_zero
    cores = int(min(accounting.cores_of_rank(run), _MOST_CORES))
    if run.clock == "device" or accounting.computing_cores(run) <= 1:
        return 0
    loading_ms = _loading_ms(own, loader, workers)
    computing_ms = accounting.compute_ms(own) * accounting.computing_cores(run)
    rest_ms = own.step_ms - own.phases_ms.get("data", 0.0) - accounting.compute_ms(own)
    steps_ms = {
        more: max(loading_ms / more, computing_ms / (cores - more) + rest_ms)
        for more in range(workers + 1, cores)
    }
    best = min(steps_ms, key=steps_ms.__getitem__, default=0)
    return best if best and steps_ms[best] <= WORTH_SHARING * own.step_ms else 0


def starved_s(run: Summary, slow: SlowLoader | None, waited_s: float) -> float:
    """Returns how much of the wait for training batches may be the machine's doing, and none of the loaders'.

    To hand a ready batch over, two processes wake each other a dozen times, and each time needs a core.
    """
    own = run.rank_zero
    loaders = [loader for loader in own.loaders if loader.line == "data"]
    if slow:
        do_workers_keep_up = slow.cause in (LoadingCause.BURSTS, LoadingCause.HANDING_OVER)
    else:
        do_workers_keep_up = bool(loaders) and all(_keeps_up(own, loader) for loader in loaders)
    if not do_workers_keep_up:
        return 0.0
    without_core_s = sum(point.starved_ms * point.steps for point in run.timeline) / 1000
    return max(0.0, min(without_core_s, waited_s - _burst_s(own, loaders)))


def _burst_s(rank: Rank, loaders: list[Loader]) -> float:
    """Returns the wait for slow batches, counted only as far as both the loop and the workers saw it."""
    return min(rank.stall_s, sum(loader.burst_s for loader in loaders))


def _main_loader(run: Summary, line: str, seconds: Seconds) -> Loader | None:
    own = run.rank_zero
    loaders = [loader for loader in own.loaders if loader.line == line]
    if len(loaders) == 1:
        return loaders[0]
    if not loaders:  # It was not followed, and the settings describe it.
        is_the_only_one = line == "data" and run.settings.get("loaders", 1) == 1
        return Loader("", line, run.settings) if is_the_only_one else None
    waited_s = defaultdict[int, float](float)
    for spot in accounting.doing(own, stacks.LOADER):
        loader = blame.loader_of(own, spot)
        if spot.label in seconds and loader in loaders:
            waited_s[loaders.index(loader)] += spot.seconds
    for index, span in waited_s.items():
        if span > MAIN_LOADER_SHARE * sum(waited_s.values()):
            return loaders[index]
    return None


def _keeps_up(rank: Rank, loader: Loader) -> bool:
    if loader.fetch_ms is None or not loader.busiest_share:
        return False
    supply_ms = fetch_ms_per_step(rank, loader) * loader.busiest_share
    work_ms = rank.step_ms - rank.phases_ms.get("data", 0.0)
    return supply_ms < max(SUPPLY_OF_WHOLE * rank.step_ms, SUPPLY_OF_WORK * work_ms)


def _is_outside_workers(rank: Rank, seconds: Seconds) -> bool:
    """Tells whether most of the time is at lines that more workers would not take over."""
    spots = [spot for spot in rank.hotspots if spot.label in seconds]
    outside = []
    for spot in spots:
        loader = blame.loader_of(rank, spot)
        if spot.file and (loader is None or loader.settings.get("num_workers")):
            outside.append(spot)
    is_most = accounting.total_s(outside) > accounting.total_s(spots) / 2
    return bool(rank.loaders) and is_most and accounting.total_samples(outside) >= accounting.MIN_SAMPLES
