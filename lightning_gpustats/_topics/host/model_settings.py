"""Reads the settings that move speed from the model and the optimizers. It calls none of their code."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from lightning_gpustats._core import weights
from lightning_gpustats._private_api import transformers
from lightning_gpustats._records.host import Settings
from lightning_gpustats._util import safe_inspect

_WRAPPERS_HOMES = (
    "torch.nn.parallel",
    "torch._dynamo",
    "torch.distributed",
    "lightning.fabric",
    "lightning_fabric",
    "deepspeed",
)


def of(objects: Mapping[str, object], layers: Sequence[Any]) -> Settings:
    """Returns those that the loop's objects tell. `layers` are all of its models', outermost first."""
    settings: Settings = {}
    if names := [name for model in weights.models_among(objects) if (name := _class_of_model(model))]:
        settings["model"] = ", ".join(names)
    if optimizers := [_describe(each) for each in objects.values() if safe_inspect.is_a(each, Optimizer)]:
        settings["optimizer"] = ", ".join(dict.fromkeys(optimizers))
    own = list(map(safe_inspect.attributes, layers))
    switches = [each["gradient_checkpointing"] for each in own if "gradient_checkpointing" in each]
    if switches:
        settings["gradient_checkpointing"] = any(switch is True for switch in switches)
    configs = (each["config"] for each in own if "config" in each)
    if attention := next(filter(None, map(transformers.attention_of, configs)), None):
        settings["attention"] = attention
    return settings


def _class_of_model(model: object) -> str | None:
    """Looks inside wrappers, since to compile a model or to spread it over ranks makes it no other model."""
    for layer in weights.layers_in(model):
        kinds = safe_inspect.bases_of(type(layer))
        own = next(kind for kind in kinds if not safe_inspect.module_of(kind).startswith(_WRAPPERS_HOMES))
        if own is not Module:
            return safe_inspect.name_of(own)
    return None


def _describe(optimizer: object) -> str:
    groups = safe_inspect.stored(optimizer, "param_groups") or ()
    is_fused = any(type(group) is dict and group.get("fused") is True for group in groups)
    return safe_inspect.name_of(type(optimizer)) + " (fused)" * is_fused
