"""The inside of Lightning Fabric, in either namespace. It is never imported here."""

import sys
from typing import Any

from lightning_gpustats._private_api.access import Site, private, site

Fabric = Any


def _wrappers(fabric: Fabric) -> Any:
    """Returns the module of that name, in the namespace that this Fabric is from."""
    home = [kind.__module__ for kind in type(fabric).__mro__ if kind.__name__ == "Fabric"][-1]
    return sys.modules[f"{home.rpartition('.')[0]}.wrappers"]


@private(costs=None, otherwise=None)
def refuse_unless_launched(fabric: Fabric) -> None:
    """Raises Fabric's own RuntimeError. Before its launch, every rank takes itself for the only one."""
    fabric._validate_launched()


@private(costs="time in transfer", otherwise=None)
def copy_site(fabric: Fabric) -> Site:
    """Returns the site of the copy. Fabric's loader fetches a batch and copies it in one call."""
    return site(_wrappers(fabric), "move_data_to_device")


@private(costs="what Fabric's model holds", otherwise=None)
def model_wrapper(fabric: Fabric) -> type:
    """Returns the class of what `fabric.setup` returns.

    Fabric keeps no list of the models that it has set up.
    """
    wrapper: type = _wrappers(fabric)._FabricModule
    return wrapper


def without_wrapper(model: object) -> object:
    """Returns the user's own module, where this is what `fabric.setup` has made of it."""
    return vars(model).get("_modules", {}).get("_original_module", model)


def was_set_up_by(fabric: Fabric, model: object) -> bool:
    """Tells whether this Fabric has set that wrapper up.

    The wrappers of Fabric 2.2 do not know their strategy, and count as every Fabric's.
    """
    return vars(model).get("_strategy", fabric.strategy) is fabric.strategy


INNER_LOADER = "_dataloader"
"""The attribute in which Fabric's loader keeps torch's."""
