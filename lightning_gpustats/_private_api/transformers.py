"""The inside of transformers' configurations."""

from lightning_gpustats._util import safe_inspect


def attention_of(config: object) -> str | None:
    """Returns the kind of attention that a model's configuration has chosen, such as "sdpa"."""
    name = safe_inspect.attributes(config).get("_attn_implementation_internal")
    return name if type(name) is str else None
