"""The words for each cause of a slow loader. Their evidence follows a finding's own first sentence."""

from dataclasses import replace

from lightning_gpustats._account.claims import Message
from lightning_gpustats._records.cures import Advice, Change, Cure
from lightning_gpustats._records.labels import VALIDATION
from lightning_gpustats._records.loading import Loader
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, phrases
from lightning_gpustats._topics.accounting import MOSTLY_WAITING_CORES
from lightning_gpustats._topics.loading.causes import (
    LoadingCause,
    SlowLoader,
    cores_of_a_worker,
    fetch_ms_per_step,
)
from lightning_gpustats._util.units import count, duration, millis

_PERSISTENT = Change("persistent_workers", True)
_NO_SPARE_CORE = " Loading needs a CPU core, and forward and backward already keep every core busy."


def explain(run: Summary, slow: SlowLoader | None) -> Message:
    """Words the cause of a loader's wait, and its cure. The evidence begins with a space, or is empty."""
    if run.fetch_calls_model and (slow is None or slow.loader.line == "data"):
        return Message(
            " Fetching a batch runs the model, of which a worker would have only a frozen copy.",
            "Keep it in the training process, and make that line cheaper, or do more samples at once there.",
        )
    if slow is None:
        return _about_an_unknown_loader(run)
    loader = slow.loader
    cores = run.settings.get("cpu_cores")
    workers = loader.settings.get("num_workers")
    which = _which(run, loader)
    keeping_up = f" Its workers keep up, at {millis(loader.fetch_ms or 0.0)} a batch each"
    match slow.cause:
        case LoadingCause.SAMPLER:
            return Message(
                " Most of it was in the sampler, which the training process runs, with workers or without.",
                "Make the sampler cheaper: compute what it needs once, or with NumPy.",
            )
        case LoadingCause.CHEAP:
            return Message(
                " A worker would take as long to hand a batch over.",
                f"Index whole batches at once{which}, as with __getitems__, or keep the data in one tensor.",
            )
        case LoadingCause.STREAM:
            return Message(
                " It is a stream, whose data each further worker would repeat unless it is split.",
                f"Make each sample cheaper{which}. Or first give each worker a shard of its own "
                "(get_worker_info), and only then add workers.",
            )
        case LoadingCause.RESTARTS:
            return Message(
                f" Starting the loader each time took {duration(slow.restart_s)}.",
                _fewer_restarts(run, slow),
            )
        case LoadingCause.THREADS:
            return Message(
                f" Each of {workers} workers keeps {loader.worker_threads} threads busy, on {cores:g} cores.",
                "Give each worker one thread: torch.set_num_threads(1) or cv2.setNumThreads(0) in "
                "worker_init_fn, and OMP_NUM_THREADS=1. If that gains little, make each sample cheaper.",
            )
        case LoadingCause.TRAINING_PROCESS:
            return Message(
                " Most of it ran in the training process, where workers cannot take it over.",
                "Make that line cheaper, or move its work into the data set or collate_fn, "
                "which workers run.",
            )
        case LoadingCause.BURSTS:
            return Message(
                f"{keeping_up}, but some batches take far longer.",
                Cure(
                    "Raise ",
                    Change("prefetch_factor", now=loader.settings.get("prefetch_factor")),
                    f"{which}.",
                ),
            )
        case LoadingCause.HANDING_OVER:
            return Message(
                f"{keeping_up}, so the time goes in handing batches over.", _quicker_handover(run, slow)
            )
        case LoadingCause.UNEVEN:
            return Message(
                f" One of its {workers} workers loaded {loader.busiest_share:.0%} of the batches.",
                f"Give each worker an equal part{which}, as by splitting the data into more shards.",
            )
        case LoadingCause.FEW_WORKERS if (
            workers and cores_of_a_worker(run.rank_zero, loader) < MOSTLY_WAITING_CORES
        ):
            return Message(
                " Its workers mostly wait, as for a disk or a network.",
                _more_workers(run, slow),
            )
        case LoadingCause.FEW_WORKERS:
            return Message("", _more_workers(run, slow))
        case LoadingCause.TORCH_HAS_THE_CORES:
            threads = int(accounting.cores_of_rank(run)) - slow.better_workers
            return Message(
                _NO_SPARE_CORE,
                Cure("Set ", Change("num_workers", slow.better_workers, now=workers))
                + f" together with torch.set_num_threads({threads}), so that each has cores of its own.",
            )
        case LoadingCause.COSTLY_SAMPLES if (
            run.clock != "device" and accounting.spare_cores(run) < accounting.A_FREE_CORE
        ):
            return Message(
                f"{_NO_SPARE_CORE} More workers would only slow them down.",
                "Make each sample cheaper, for example by preparing the data once beforehand. "
                "Or get more cores.",
            )
        case LoadingCause.COSTLY_SAMPLES:
            advice = Cure(f"Make each sample cheaper{which}, or get more cores.")
            could_persist = not (loader.settings.get("persistent_workers") or loader.is_made_anew)
            if workers and run.rank_zero.epochs > 1 and could_persist:
                advice += Cure(" If the data set has a cache, keep it with ", _PERSISTENT, ".")
            return Message(_about_cores(run, slow), advice)


def _about_an_unknown_loader(run: Summary) -> Message:
    loaders = run.rank_zero.loaders
    evidence = " No one loader stood out." if len(loaders) > 1 else ""
    has_a_free_core = accounting.spare_cores(run) >= accounting.A_FREE_CORE
    if not has_a_free_core or any(loader.is_stream for loader in loaders):
        return Message(evidence, "Make each sample cheaper.")
    if len(loaders) > 1:
        return Message(evidence, "Give each slow loader more workers, or make its samples cheaper.")
    return Message(evidence, "Load batches ahead in another process, or make each cheaper.")


def _which(run: Summary, loader: Loader) -> str:
    """Names the loader, as in " for the validation loader (Images)".

    Empty where the run has no other loader.
    """
    if len(run.rank_zero.loaders) <= 1:
        return ""
    kind = "training" if run.stage == "fit" else run.stage
    if loader.line == VALIDATION:
        kind = "validation"
    return f" for the {kind} loader ({loader.name})"


def _more_workers(run: Summary, slow: SlowLoader) -> Cure:
    change = Change("num_workers", slow.better_workers, now=slow.loader.settings.get("num_workers"))
    return Cure("Set ", change, f"{_which(run, slow.loader)}.{phrases.saving(slow.saved_s)}")


def _about_cores(run: Summary, slow: SlowLoader) -> str:
    workers = count(int(slow.loader.settings.get("num_workers") or 0), "worker")
    text = f" It has {workers}, and no core is free for more: "
    text += f"this process may use {run.settings.get('cpu_cores'):g}"
    if slow.local_ranks > 1:
        text += f", beside {count(slow.local_ranks - 1, 'other rank')}"
    return f"{text}."


def _fewer_restarts(run: Summary, slow: SlowLoader) -> Advice:
    loader = slow.loader
    which = _which(run, loader)
    is_persistent = loader.settings.get("persistent_workers")
    reloads = run.settings.get("reload_dataloaders_every_n_epochs")
    if reloads and loader.line == "data":
        return f"Reload less often (now reload_dataloaders_every_n_epochs={reloads})."
    # Persistent workers would not outlive their loader, and pinned ones would leave their pipes open.
    if loader.is_made_anew:
        return f"Make the DataLoader once{which}, and not anew for each pass."
    if is_persistent:
        advice = f"Make the first batch cheaper{which}, or each pass longer."
        if loader.is_stream:
            advice += " If it first fills a shuffle buffer, a smaller one starts sooner, but mixes less."
        return f"{advice} Its workers are persistent already."
    return Cure("Set ", replace(_PERSISTENT, now=False), f"{which}.{phrases.saving(slow.restart_s)}")


def _quicker_handover(run: Summary, slow: SlowLoader) -> Advice:
    loader = slow.loader
    which = _which(run, loader)
    loading_s = fetch_ms_per_step(run.rank_zero, loader) * run.rank_zero.steady_steps / 1000
    if loading_s < slow.waited_s / 2:
        return Cure(
            "Set ",
            Change("num_workers", 0, now=loader.settings.get("num_workers")),
            f"{which}, since loading costs less. DataLoader then takes no ",
            Change("persistent_workers"),
            " or ",
            Change("prefetch_factor"),
            ".",
        )
    if run.clock == "device" and not loader.settings.get("pin_memory"):
        return Cure(
            "Set ",
            Change("pin_memory", True, now=False),
            f"{which}, so that another thread receives the batches.",
        )
    return "Put fewer and larger tensors in a batch, and fewer Python objects."
