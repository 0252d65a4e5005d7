"""Follows every DataLoader that the run starts."""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from traceback import walk_stack
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_gpustats._core import sections
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context, StuckWorker, Workers
from lightning_gpustats._core.loader_info import describe_loader
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.totals import BATCHES, Totals, new_sums
from lightning_gpustats._private_api import data_loader, stack_signs
from lightning_gpustats._records.labels import VALIDATION
from lightning_gpustats._records.loading import LoadersOfRank
from lightning_gpustats._records.steps import StepsOfRank
from lightning_gpustats._topics.loading.shared_memory import WorkerSlots
from lightning_gpustats._topics.loading.tally import LoaderTally
from lightning_gpustats._topics.loading.worker import WorkerInit
from lightning_gpustats._topics.loading.worker_pools import WorkerPools
from lightning_gpustats._util import frames, safe_inspect
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.patch import FunctionWrapper, Patch

_MOST_LOADERS = 16


def collectors(context: Context) -> list[Collector]:
    options = context.options
    return [LoaderCollector(context)] if options.times_phases and options.stacks else []


class LoaderCollector(Collector, Workers):
    name = "the DataLoaders' workers"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tallies: list[LoaderTally] = []
        self._indices: dict[int, str] = {}
        """By the address of a live loader or iterator, its place in `_tallies`."""
        self._death_watches: dict[int, object] = {}
        self._pools = WorkerPools()
        self._patch: Patch | None = None

    def start(self) -> None:
        self.context.shared.workers = self
        self.context.tape.pause_listeners.append(self._on_pause)
        # Only as workers start can we step in, since Lightning seeds them only where worker_init_fn is None.
        self._patch = FunctionWrapper(DataLoader, "__iter__", self._iterate)

    def _iterate(self, iterate: Callable[[Any], Any], loader: Any) -> Any:
        # Not setattr: inside train_dataloader(), Lightning records each one on the loader for good.
        attributes = vars(loader)
        tally = None
        init = None
        with self.guard:
            tally = self._tally_for(loader)
            if tally and _is_starting_workers(attributes):
                init = WorkerInit(attributes["worker_init_fn"], WorkerSlots(attributes["num_workers"]))
                self._pools.set_period(tally, init.slots)
        try:
            if init:
                attributes["worker_init_fn"] = init
            iterator = iterate(loader)
        finally:
            if init and attributes.get("worker_init_fn") is init:
                attributes["worker_init_fn"] = init.users_function
        if tally:
            with self.guard:
                self._remember(iterator, tally)
                self._pools.follow(iterator, tally, init.slots if init else None)
        return iterator

    def _tally_for(self, loader: Any) -> LoaderTally | None:
        """Returns a loader's tally. Loaders that a run makes anew for each epoch share one."""
        dataset_type = type(safe_inspect.stored(loader, "dataset"))
        info = describe_loader(loader)
        name = dataset_type.__name__
        siblings = [sibling.address for sibling in self.context.job.loop.loaders()]
        if len(siblings) > 1 and info.address in siblings:
            name += f", {siblings.index(info.address) + 1} of {len(siblings)}"
        is_validating = self.context.tape.label.startswith(VALIDATION) or _is_in_sanity_check()
        line = VALIDATION if is_validating else "data"

        for tally in self._tallies:
            if (tally.name, tally.line, tally.settings) == (name, line, info.settings):
                break
        else:
            if len(self._tallies) >= _MOST_LOADERS:
                return None
            tally = LoaderTally(name, line, info.settings, is_stream=IterableDataset in dataset_type.__mro__)
            self._tallies.append(tally)
        tally.loaders += frames.address_of(loader) not in self._indices
        self._remember(loader, tally)
        return tally

    def _remember(self, owner: object, tally: LoaderTally) -> None:
        address = frames.address_of(owner)
        # The entry goes with its owner.
        # The callback is a built-in, since one written in Python would lose a signal handler's error.
        self._death_watches[address] = weakref.ref(owner, partial(self._indices.pop, address))
        self._indices[address] = str(self._tallies.index(tally))
        for dead in self._death_watches.keys() - self._indices.keys():
            del self._death_watches[dead]

    # What other topics ask.

    def index_of(self, owner: frames.MethodOwner) -> str | None:
        return self._indices.get(owner.address)

    def sample_for(self, lines: Set[str]) -> None:
        self._pools.sample_for(lines)

    def stuck_worker(self, index: int) -> StuckWorker:
        return self._pools.stuck_worker(self._tallies[index])

    # What the workers report.

    def probe(self, probe: Probe) -> None:
        if probe.is_steady:
            for pool in self._pools.running():
                pool.count_taken(self.context.tape.batches)

    def _on_pause(self, label: str) -> None:
        if label == VALIDATION:  # It may draw from the training loop's own iterator.
            for pool in self._pools.running():
                pool.counts_at_probe = None

    def tick(self) -> None:
        self._pools.tick()

    def values(self, steady: Totals, warmup: Totals) -> Mapping[str, float]:
        if not (self._pools.running() and self._pools.collect()):
            return {}
        sections_ms = self._sections_ms(steady, since_last_point=True)
        return {f"{sections.PREFIX}{name}_ms": ms for name, ms in sections_ms.items()}

    def evidence(self) -> Iterator[LoadersOfRank | StepsOfRank]:
        self._pools.collect()
        yield LoadersOfRank(loaders=tuple(tally.record() for tally in self._tallies.copy()))
        yield StepsOfRank(
            sections_ms=self._sections_ms(self.context.ledger.steady.copy(), since_last_point=False)
        )

    def _sections_ms(self, steady: Totals, *, since_last_point: bool) -> dict[str, float]:
        """Returns the workers' sections in the mean step.

        Workers run ahead of the steps, so their mean for a batch is taken times a step's batches.
        """
        found = new_sums()
        for tally in self._tallies.copy():
            if tally.line == "data" and steady.steps:
                batches = tally.taken_per_trained * steady.counts[BATCHES] / steady.steps
                for name, seconds in tally.sections_s(since_last_point=since_last_point).items():
                    found[name] += 1000 * seconds * batches
        return dict(found)

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        if self._patch:
            self._patch.remove()
        self._pools.sample_for(frozenset())
        self._pools.collect(wait_s=max(0.05, deadline.left_s))


def _is_starting_workers(attributes: Mapping[str, Any]) -> bool:
    """Tells by a loader's attributes whether to step in.

    Another run may share it, and have done so already.
    """
    if "worker_init_fn" not in attributes or type(attributes["worker_init_fn"]) is WorkerInit:
        return False
    if not attributes.get("num_workers") or data_loader.worker_parts() is None:
        return False
    return not data_loader.has_live_workers(attributes)


def _is_in_sanity_check() -> bool:
    """Tells whether the sanity check runs, which comes before the phases are marked."""
    return any(frame.f_code.co_name == stack_signs.SANITY_CHECK for frame, _ in walk_stack(sys._getframe(1)))
