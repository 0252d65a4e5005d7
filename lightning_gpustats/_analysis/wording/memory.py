"""Words about memory."""

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.wording.common import Words
from lightning_gpustats._base.units import count, memory
from lightning_gpustats._records.summary import Summary


def memory_growth(
    run: Summary, found: Diagnosis, place: str, first_mib: float, last_mib: float, steps: int
) -> Words:
    return (
        f"{'Allocated GPU' if place == 'gpu' else 'Host'} memory climbed steadily from "
        f"{memory(first_mib)} to {memory(last_mib)} over {count(steps, 'step')}.",
        "Look for a list, metric or cache that keeps something of every step. Store .item().",
    )


def out_of_memory(
    run: Summary,
    found: Diagnosis,
    place: str,
    torch_mib: tuple[float, ...] = (),
    card_mib: tuple[float, ...] = (),
    is_fragmented: bool = False,
    is_crowded: bool = False,
) -> Words:
    size = run.settings.get("batch_size")
    smaller = f"batch_size={size}: lower it" if size else "Use smaller batches"
    evidence = (
        f"The {'host' if place == 'host' else 'GPU'} ran out of memory after {count(run.steps, 'step')}."
    )
    if place == "host":
        return evidence, f"{smaller}, or use fewer workers (num_workers={run.settings.get('num_workers')})."
    mixed = f", use bf16-mixed (precision={p})" if (p := run.settings.get("precision")) == "32-true" else ""
    advice = f"{smaller} and accumulate gradients{mixed}, or checkpoint activations."
    if torch_mib:
        evidence += " torch had {} allocated (peak {}) of {} reserved.".format(*map(memory, torch_mib))
    if card_mib:
        evidence += " CUDA's context and others held {} of {}.".format(*map(memory, card_mib))
    if is_fragmented:
        advice = f"Against fragmentation, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. {advice}"
    if is_crowded:
        advice = f"See with nvidia-smi what else holds the card, and free it. Failing that: {advice}"
    return evidence, advice
