"""Words about the GPUs."""

from lightning_gpustats._analysis import causes
from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.wording.common import Words, setting
from lightning_gpustats._base.units import count, memory
from lightning_gpustats._records.summary import Gpu, Job, Summary, Throttling

LOST = "The driver lost"


def gpu_not_used(run: Summary, found: Diagnosis, job: Job | None) -> Words:
    though = [f"this machine has {count(len(run.machine_gpus), 'GPU')}"] if run.machine_gpus else []
    though += [f"{job.kind} job {job.id} asked for {job.gpus_requested:g} GPUs"] if job else []
    built, driver, mask = (
        setting(run, name) for name in ("torch_cuda", "driver_cuda", "cuda_visible_devices")
    )
    why = causes.why_no_cuda(str(run.settings.get("torch")), built, driver, mask, run.machine_gpus)
    if not (why or run.machine_gpus):
        why = [
            causes.Cause("no NVIDIA driver answers here", "Run `lightning-gpustats doctor` inside the job.")
        ]
    elif not why and run.front_end == "loop":
        why = [causes.Cause("the watched device is 'cpu'", "Move the model and its batches to 'cuda'.")]
    elif not why:
        owner = "Fabric" if run.front_end == "fabric" else "the Trainer"
        why = [
            causes.Cause(
                f"{owner}'s accelerator is 'cpu'", "Set accelerator='gpu', which says why if it cannot."
            )
        ]
    evidence = f"Training is on the CPU, and {' and '.join(though)}: {'; '.join(c.problem for c in why)}."
    return evidence, " ".join(cause.fix for cause in why)


def gpu_unsupported(run: Summary, found: Diagnosis, cause: causes.Cause) -> Words:
    return f"{cause.problem}.", cause.fix


def gpu_fault(run: Summary, found: Diagnosis, gpu: Gpu, lost_cards: int) -> Words:
    if lost_cards:
        more = f", and {lost_cards - 1} more" if lost_cards > 1 else ""
        advice = "Look for Xid errors in dmesg. The card needs a reset, or the machine a reboot."
        return f"{LOST} {gpu.label} ({gpu.uuid}){more}.", advice
    return (
        f"{gpu.label} ({gpu.uuid}) had {gpu.ecc_uncorrected:g} uncorrected ECC errors during this run.",
        "Results may be corrupt. Resume from an earlier checkpoint on another card, and report this one.",
    )


def gpu_underused(run: Summary, found: Diagnosis, compute: float, util_pct: float) -> Words:
    size = run.settings.get("batch_size")
    compiling = "" if run.settings.get("compiled") else "try torch.compile, "
    return (
        f"Forward, backward and the optimizer fill {compute:.0%} of the step, "
        f"yet the GPU ran a kernel only {util_pct:.0f}% of the time: it waits for the host.",
        f"{f'batch_size={size}: raise it' if size else 'Use larger batches'}, {compiling}"
        "and keep .item() and CPU work out of the step.",
    )


def _clocks(gpu: Gpu, spell: Throttling) -> str:
    return (
        f"{gpu.label}'s clock at {spell.sm_clock_mhz:.0f} of {gpu.max_sm_clock_mhz:.0f} MHz "
        f"in {spell.readings} of {gpu.clock_readings} readings"
    )


def thermal_throttling(run: Summary, found: Diagnosis, gpu: Gpu, host: str, is_cap_lowered: bool) -> Words:
    heat = f", at up to {gpu.temp_peak_c:.0f} C" if gpu.temp_peak_c else ""
    advice = f"Check the fans and airflow of {host}, or move the job to another card."
    return f"Heat held {_clocks(gpu, gpu.throttling['thermal'])}{heat}.", advice


def power_throttling(run: Summary, found: Diagnosis, gpu: Gpu, host: str, is_cap_lowered: bool) -> Words:
    advice = f"Check the power limit (nvidia-smi -q -d POWER), supply and cables of {host}."
    if is_cap_lowered:
        limits = f"{gpu.power_limit_w:.0f} W, and the card's default is {gpu.default_power_limit_w:.0f} W"
        advice = f"The limit is {limits}: have it raised with nvidia-smi -pl."
    return f"Lack of power held {_clocks(gpu, gpu.throttling['power'])}.", advice


def gpu_shared(run: Summary, found: Diagnosis, gpu: Gpu, host: str, processes: int, mib: float) -> Words:
    others = "1 other process" if processes == 1 else f"{processes} other processes"
    return (
        f"{others} held at least {memory(mib)} of {gpu.label}. Its readings cover all.",
        f"See nvidia-smi on {host}, and give this run a card of its own.",
    )
