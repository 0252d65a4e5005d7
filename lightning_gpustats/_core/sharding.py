"""Tells whether a model's weights are split over the ranks. It calls none of the user's code."""

from lightning_gpustats._core import weights
from lightning_gpustats._core.job import Loop
from lightning_gpustats._private_api import tensors
from lightning_gpustats._util import safe_inspect

FSDP1 = "FSDP1"
FSDP2 = "FSDP2"
DEEPSPEED = "DeepSpeed"
_BY_CLASS = {"FullyShardedDataParallel": FSDP1, "FSDPModule": FSDP2, "DeepSpeedEngine": DEEPSPEED}


def kind_of(loop: Loop) -> str | None:
    """Returns FSDP1, FSDP2, DEEPSPEED or None. It walks through all the model's layers."""
    objects = loop.objects()
    models = [*weights.models_among(objects), *loop.wrappers()]
    classes = {id(type(layer)): type(layer) for model in models for layer in weights.layers_in(model)}
    names = {safe_inspect.name_of(base) for each in classes.values() for base in safe_inspect.bases_of(each)}
    for name, kind in _BY_CLASS.items():
        if name in names:
            return kind
    if models:
        return None
    # A plain loop may show only its optimizer, since backward sees other tensors than the model holds.
    trained = weights.among(objects)
    if any(map(tensors.is_flattened_by_fsdp, trained)):
        return FSDP1
    return FSDP2 if any(map(tensors.is_distributed, trained)) else None


def count_weights(loop: Loop) -> weights.Count | None:
    """Returns the whole model's, in elements. None where a rank sees only its own share."""
    objects = loop.objects()
    kind = kind_of(loop)
    if kind == FSDP1:
        return None
    models = {f"module{number}": model for number, model in enumerate(weights.models_among(objects))}
    if kind and models:  # The optimizer holds other tensors for the same weights, such as a part in fp32.
        return weights.count(weights.among(models))
    return None if kind == DEEPSPEED else weights.count(weights.among(objects))
