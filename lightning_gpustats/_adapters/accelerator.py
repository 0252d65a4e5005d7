"""What is read from an accelerate.Accelerator, in a loop of the user's own or under transformers."""

from typing import Any

_PRECISIONS = {"no": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def settings_of(accelerator: Any) -> dict[str, object]:
    """Returns its settings in Lightning's words, which the rules read."""
    precision = str(accelerator.mixed_precision)
    return {
        "strategy": accelerator.distributed_type.value.lower(),
        "precision": _PRECISIONS.get(precision, precision),
    }


def splits_a_batchs_work(accelerator: Any) -> bool:
    """Tells whether several ranks may work on one batch, as under tensor parallelism."""
    has_layout = getattr(accelerator.state, "parallelism_config", None) is not None
    return has_layout or accelerator.distributed_type.value == "MEGATRON_LM"
