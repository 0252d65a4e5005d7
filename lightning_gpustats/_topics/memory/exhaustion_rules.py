"""The finding that memory ran out."""

from typing import NamedTuple

from lightning_gpustats._account.claims import Claim, Message
from lightning_gpustats._records.cures import Advice, Change, Cure
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.framework import Framework
from lightning_gpustats._records.labels import CHECKPOINT, COMPUTE, OTHER, VALIDATION
from lightning_gpustats._records.memory import Failure, Owner
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._topics import phrases
from lightning_gpustats._topics.memory import holder_words
from lightning_gpustats._topics.memory.growth_rules import DURING, growth_of
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import count, memory

FRAGMENTED_SHARE = 0.2
"""Of what torch had reserved, this much was never in use."""
OTHERS_SHARE = 0.2
"""Of the card, this much was not torch's."""
CAPPED_SHARE = 0.85
"""A cap is worth raising where it allows less than this much of the room on the card."""


GATHERED_MIB = 256.0

_SHARD_OR_SHRINK = "Shard the model (FSDP), keep its weights in bf16, or train fewer of them, as with LoRA."
_CURES_BY_USE = {
    "weights": f"{_SHARD_OR_SHRINK} A smaller batch would free little.",
    "gradients": f"{_SHARD_OR_SHRINK} A smaller batch would free little.",
    "optimizer": "Shrink the optimizer's state: use an 8-bit optimizer or Adafactor, or shard it (FSDP).",
}


class _Card(NamedTuple):
    evidence: str = ""
    is_fragmented: bool = False
    is_crowded: bool = False
    is_capped: bool = False
    """Whether torch met its cap, on a card with more room."""


def out_of_memory(run: Summary, context: RuleContext) -> Claim | None:
    rank = next((rank for rank in run.ranks if rank.out_of_memory), None)
    if rank is None:
        return None
    failure = rank.memory.failure or Failure()
    is_on_gpu = rank.out_of_memory == "gpu"
    card = _state_of_card(run, rank) if is_on_gpu else _Card()

    uses = _uses_at_failure(run, rank, failure.phase)
    evidence = f"Memory held {phrases.memory_uses(uses)}. " if uses else ""
    evidence += f"The {'GPU' if is_on_gpu else 'host'} ran out of memory"
    if failure.phase in DURING:
        evidence += f" {DURING[failure.phase]}"
    if failure.batch is not None:
        evidence += f", at batch {failure.batch:,},"
    evidence += f" after {count(run.steps, 'step')}.{card.evidence}"

    advice = _cure(run, context.framework, failure.phase, is_on_gpu=is_on_gpu)
    largest = max(uses, key=uses.__getitem__, default="activations")
    are_activations_known = "activations" in uses or failure.phase == "optimizer"
    if failure.phase in COMPUTE and are_activations_known and largest in _CURES_BY_USE:
        advice = _CURES_BY_USE[largest]
    if holder := _gatherer(failure, uses, is_on_gpu=is_on_gpu):
        held_mib = holder.gpu_mib if is_on_gpu else holder.host_mib
        evidence += f" {holder_words.named(holder)} held {memory(held_mib)}."
        advice = holder_words.cure_for(holder, failure.phase)
    if card.is_fragmented:
        advice = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, against fragmentation. " + advice
    growth = growth_of(run, rank)
    has_grown = growth is not None and growth.is_on_gpu == is_on_gpu
    if has_grown and holder:
        advice += " See memory_growth too."
    elif has_grown:
        advice = "Stop the growth of memory first (see memory_growth). Failing that: " + advice
    elif card.is_capped:
        advice = "Raise that cap, if the rest of the card is yours to use. Failing that: " + advice
    elif card.is_crowded:
        advice = "See with nvidia-smi what else holds the card, and free it. Failing that: " + advice

    where = (Place(failure.file, failure.line, failure.function, rank=rank.rank),) if failure.file else ()
    return Claim(
        Message(evidence, advice), rank=rank.rank, phase=failure.phase, step=failure.step, where=where
    )


def _uses_at_failure(run: Summary, rank: Rank, phase: str | None) -> dict[str, float]:
    """Returns the memory's uses in MiB. Empty where it was not the training device's memory that ran out."""
    if (rank.out_of_memory == "gpu") != (run.settings.get("accelerator") == "cuda"):
        return {}
    uses = rank.memory_by_use_mib.known()
    peak_mib = rank.allocator_mib.get("torch_peak_mib")
    if phase not in ("forward", "backward"):
        uses.pop("activations", None)
    elif peak_mib and "weights" in uses and not growth_of(run, rank):
        # The batch that did not fit had come this far.
        uses["activations"] = peak_mib - sum(mib for name, mib in uses.items() if name != "activations")
    return {name: mib for name, mib in uses.items() if mib >= phrases.LEAST_SHOWN_MIB}


def _gatherer(failure: Failure, uses: dict[str, float], *, is_on_gpu: bool) -> Owner | None:
    """Returns a variable that held more than the model did, outside a step's own work."""
    holder = failure.holder
    if holder is None or failure.phase in COMPUTE:
        return None
    # A single tensor is only the work under way, unless an object keeps it.
    is_kept = holder.kind != "tensor" or bool(holder.package)
    held_mib = holder.gpu_mib if is_on_gpu else holder.host_mib
    return holder if is_kept and held_mib >= max(GATHERED_MIB, sum(uses.values()) / 2) else None


def _state_of_card(run: Summary, rank: Rank) -> _Card:
    allocated = rank.allocator_mib.get("torch_allocated_mib")
    peak = rank.allocator_mib.get("torch_peak_mib")
    reserved = rank.allocator_mib.get("torch_reserved_mib")
    if allocated is None or peak is None or reserved is None:
        return _Card()
    evidence = (
        f" torch had {memory(allocated)} allocated (peak {memory(peak)}) of {memory(reserved)} reserved."
    )
    # Tensors are freed while the exception unwinds, so only the peak shows that the reserve went unused.
    is_fragmented = reserved - peak >= FRAGMENTED_SHARE * reserved > 0
    cap = rank.gpu_cap_mib
    if cap:
        evidence += f" set_per_process_memory_fraction caps torch at {memory(cap)}."
    gpu = run.gpu_of(rank)
    if not (gpu and gpu.mem_last_mib is not None and gpu.mem_usable_mib):
        return _Card(evidence, is_fragmented)
    others = max(0.0, gpu.mem_last_mib - reserved)
    evidence += f" CUDA's context and others held {memory(others)} of {memory(gpu.mem_usable_mib)}."
    is_capped = cap is not None and cap < CAPPED_SHARE * (gpu.mem_usable_mib - others)
    return _Card(evidence, is_fragmented, others >= OTHERS_SHARE * gpu.mem_usable_mib, is_capped)


def _cure(run: Summary, framework: Framework, phase: str | None, *, is_on_gpu: bool) -> Advice:
    size = run.settings.get("batch_size")
    smaller = Cure("Lower ", Change("batch_size", now=size)) if size else Cure("Use smaller batches")
    if phase == VALIDATION or run.stage != "fit":
        smaller = Cure("Use smaller validation batches") if run.stage == "fit" else smaller
        outputs = "outputs on the GPU" if is_on_gpu else "outputs"
        further = f" {framework.validate_without_gradients}" if framework.validate_without_gradients else ""
        return smaller + f", and keep no {outputs} between them.{further}"
    if phase == CHECKPOINT:
        return "Save the weights alone, or a sharded checkpoint, so that less is gathered at once."
    if phase == OTHER:
        return "Make that hook work on smaller pieces, under torch.no_grad()."
    if phase == "optimizer":
        return "Try foreach=False, an 8-bit optimizer, or sharding (FSDP): the optimizer's state may not fit."
    if not is_on_gpu:
        workers = run.settings.get("num_workers")
        fewer = Cure(", or use fewer workers (now ", Change("num_workers", workers), ")")
        return Cure(smaller, fewer if workers else "", ".")
    if phase == "data":
        return Cure("Let the data set return CPU tensors. ", smaller, ".")
    if phase == "transfer":
        return smaller + ", or copy only what the step needs."
    mixed = f", use {framework.use_bf16}" if run.settings.get("precision") == "32-true" else ""
    return smaller + f" and accumulate gradients{mixed}, or checkpoint activations."
