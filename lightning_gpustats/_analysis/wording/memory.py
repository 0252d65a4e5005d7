"""Words about memory."""

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.wording.common import Words
from lightning_gpustats._base.units import count, duration, memory, number
from lightning_gpustats._records.memory import Owner
from lightning_gpustats._records.summary import Summary

_DURING = {
    "data": "while loading data",
    "transfer": "while copying a batch to the device",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "validation": "in validation",
    "checkpoint": "while saving a checkpoint",
    "other": "in a hook or callback",
}


def _about_owner(owner: Owner | None, phase: str | None) -> Words:
    if owner is None:
        source = "validation" if phase == "validation" else "step"
        return "", f"Look for a list, metric or cache that keeps something of every {source}. Store .item()."
    name = owner.name
    if owner.kind == "tensor":
        return f" The autograd graph of {name} keeps growing.", f"Call .detach() on {name} after each step."
    if owner.kind == "metric":
        advice = f"Call {name}.reset() after each epoch, or use a metric of fixed size (thresholds=)."
        return f" The state of the metric {name} keeps growing.", advice
    evidence = f" The {owner.kind} {name} has grown to {count(owner.items, 'item')}"
    if owner.holds_graph:
        return f"{evidence}, which still hold their graph.", f"Put .item() or .detach() values in {name}."
    when = "validation" if phase == "validation" else "epoch"
    return f"{evidence}.", f"Clear {name} after each {when}, or keep less in it."


def memory_growth(
    run: Summary,
    found: Diagnosis,
    place: str,
    mib: tuple[float, float],
    steps: int,
    lasts_steps: float | None = None,
    lasts_s: float | None = None,
    is_first_epoch: bool = False,
    owner: Owner | None = None,
    workers: int = 0,
) -> Words:
    climbed = f"climbed from {memory(mib[0])} to {memory(mib[1])} over {count(steps, 'step')}"
    if place == "workers":
        return (
            f"The own memory of {count(workers, 'DataLoader worker')} {climbed}.",
            "If the data set holds a large Python list or dict, use a NumPy array or a tensor: a forked "
            "worker copies every object that it reads. Otherwise look for a cache in __getitem__.",
        )
    evidence = f"{'Allocated GPU' if place == 'gpu' else 'Host'} memory {climbed}"
    evidence += f" ({number((mib[1] - mib[0]) / steps)} MiB a step)"
    evidence += f", {_DURING[found.phase]}." if found.phase in _DURING else "."
    if lasts_steps is not None and lasts_s is not None:
        about = count(int(float(f"{lasts_steps:.2g}")), "step")
        evidence += f" At this rate it runs out in about {about} ({duration(lasts_s)})."
    held, advice = _about_owner(owner, found.phase)
    if is_first_epoch:
        held += " No second epoch has shown whether it is freed."
        advice = f"If the epoch's end frees it in time, nothing. Otherwise: {advice}"
    return evidence + held, advice


def _against_exhaustion(run: Summary, place: str, phase: str | None) -> str:
    size, is_trainer = run.settings.get("batch_size"), run.front_end == "trainer"
    smaller = f"batch_size={size}: lower it" if size else "Use smaller batches"
    if phase == "validation" or run.stage != "fit":
        smaller = "Use smaller validation batches" if run.stage == "fit" else smaller
        no_grad = "" if is_trainer else " Run it under torch.no_grad()."
        return f"{smaller}, and keep no outputs {'on the GPU ' * (place == 'gpu')}between them.{no_grad}"
    if phase == "checkpoint":
        return "Save the weights alone, or a sharded checkpoint, so that less is gathered at once."
    if phase == "other":
        return "Make that hook work on smaller pieces, under torch.no_grad()."
    if phase == "optimizer":
        return "The optimizer's state may not fit: try foreach=False, an 8-bit optimizer, or sharding (FSDP)."
    if phase == "data" and place == "gpu":
        return f"Let the data set return CPU tensors. {smaller}."
    if place == "host":
        workers = run.settings.get("num_workers")
        return f"{smaller}, or use fewer workers (num_workers={workers})." if workers else f"{smaller}."
    if phase == "transfer":
        return f"{smaller}, or copy only what the step needs."
    is_full = is_trainer and run.settings.get("precision") == "32-true"
    mixed = ", use bf16-mixed (precision=32-true)" if is_full else ""
    return f"{smaller} and accumulate gradients{mixed}, or checkpoint activations."


def out_of_memory(
    run: Summary,
    found: Diagnosis,
    place: str,
    batch: int | None,
    had_grown: bool,
    torch_mib: tuple[float, ...] = (),
    card_mib: tuple[float, ...] = (),
    is_fragmented: bool = False,
    is_crowded: bool = False,
) -> Words:
    evidence = f"The {'host' if place == 'host' else 'GPU'} ran out of memory"
    evidence += f" {_DURING[found.phase]}" if found.phase in _DURING else ""
    evidence += f"{'' if batch is None else f', at batch {batch:,},'} after {count(run.steps, 'step')}."
    advice = _against_exhaustion(run, place, found.phase)
    if torch_mib:
        evidence += " torch had {} allocated (peak {}) of {} reserved.".format(*map(memory, torch_mib))
    if card_mib:
        evidence += " CUDA's context and others held {} of {}.".format(*map(memory, card_mib))
    if is_fragmented:
        advice = f"Against fragmentation, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. {advice}"
    if had_grown:
        advice = f"Memory had been growing: stop that first (see memory_growth). Failing that: {advice}"
    elif is_crowded:
        advice = f"See with nvidia-smi what else holds the card, and free it. Failing that: {advice}"
    return evidence, advice
