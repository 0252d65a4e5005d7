"""Words about a loader that keeps the loop waiting. They follow a finding's own first sentence."""

from lightning_gpustats._analysis.rules.loading import SlowLoader
from lightning_gpustats._analysis.wording.common import Words
from lightning_gpustats._base.units import count, duration, millis
from lightning_gpustats._records.summary import Summary

_MOSTLY_WAITING_CORES = 0.3


def explain(run: Summary, slow: SlowLoader | None) -> Words:
    is_one_of_many = len(run.rank_zero.loaders) > 1
    if slow is None and is_one_of_many:
        return " No one loader stood out.", "Give each slow loader more workers, or make its samples cheaper."
    if slow is None:
        return "", "Load batches ahead in other processes, or make each cheaper."
    loader, cores = slow.loader, run.settings.get("cpu_cores")
    workers = loader.settings.get("num_workers")
    kind = "validation" if loader.line == "validation" else "training" if run.stage == "fit" else run.stage
    which = f"The {kind} loader ({loader.name}) has " if is_one_of_many else ""
    keeping_up = f" Its workers keep up, at {millis(loader.fetch_ms or 0.0)} a batch each"
    # More workers on a stream that is not split repeat its data, and nothing shows whether it is.
    split = (
        " It is a stream: check that each worker reads only its own part (get_worker_info)."
        * loader.is_stream
    )
    match slow.cause:
        case "sampler":
            return (
                " Most of it was in the sampler, which the training process runs, with workers or without.",
                "Make the sampler cheaper: compute what it needs once, or with NumPy.",
            )
        case "restarts":
            evidence = f" Starting the loader each time took {duration(slow.restart_s)}."
            return evidence, _fewer_restarts(run, slow, which)
        case "threads":
            return (
                f" Each of {workers} workers keeps {loader.worker_threads} threads busy, on {cores:g} cores.",
                "Give each worker one thread: torch.set_num_threads(1) or cv2.setNumThreads(0) in "
                "worker_init_fn, and OMP_NUM_THREADS=1. If that gains little, make each sample cheaper.",
            )
        case "training_process":
            return (
                " Most of it ran in the training process, where workers cannot take it over.",
                "Make that line cheaper, or move its work into the data set or collate_fn, "
                "which workers run.",
            )
        case "bursts":
            return (
                f"{keeping_up}, but some batches take far longer.",
                f"{which}prefetch_factor={loader.settings.get('prefetch_factor')}: raise it.",
            )
        case "handing_over":
            return f"{keeping_up}, so the time goes in handing batches over.", _quicker_handover(
                run, slow, which
            )
        case "uneven":
            return (
                f" One of its {workers} workers loaded {loader.busiest_share:.0%} of the batches.",
                f"{which}num_workers={workers}: give each an equal part, as by splitting the data into "
                "more shards.",
            )
        case "few_workers" if (loader.worker_cores or 1.0) < _MOSTLY_WAITING_CORES:
            return (
                " Its workers mostly wait, as for a disk or a network.",
                f"{which}num_workers={workers}: raise num_workers, beyond the {cores:g} cores if need be."
                + split,
            )
    sharing = f", beside {count(slow.local_ranks - 1, 'other rank')}" if slow.local_ranks > 1 else ""
    cure = "make each sample cheaper, or get more cores" if slow.cause == "costly" else "raise num_workers"
    return (
        "",
        f"{which}num_workers={workers}, and this process may use {cores:g} cores{sharing}: {cure}.{split}",
    )


def _fewer_restarts(run: Summary, slow: SlowLoader, which: str) -> str:
    workers, is_persistent = map(slow.loader.settings.get, ("num_workers", "persistent_workers"))
    if reloads := slow.loader.line == "data" and run.settings.get("reload_dataloaders_every_n_epochs"):
        also = ", and set persistent_workers=True" if workers and not is_persistent else ""
        return f"reload_dataloaders_every_n_epochs={reloads}: reload less often{also}."
    if is_persistent:
        cure = "make its first batch cheaper, or its passes longer"
        return f"{which or 'It has '}persistent workers already: {cure}."
    return f"{which}num_workers={workers}, persistent_workers=False: set persistent_workers=True."


def _quicker_handover(run: Summary, slow: SlowLoader, which: str) -> str:
    loader = slow.loader
    if (loader.fetch_ms or 0.0) * run.rank_zero.steady_batches / 1000 < slow.waited_s / 2:
        return (
            f"{which}num_workers={loader.settings.get('num_workers')}: try 0, since loading costs less. "
            "DataLoader then takes no persistent_workers or prefetch_factor."
        )
    if run.clock == "device" and not loader.settings.get("pin_memory"):
        return f"{which}pin_memory=False: set it to True, so that another thread receives the batches."
    return "Put fewer and larger tensors in a batch, and fewer Python objects."
