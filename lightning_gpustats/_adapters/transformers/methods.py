"""Stands in front of the methods of one Trainer or Accelerator, and alters no class of the user's."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_gpustats._util import passive
from lightning_gpustats._util.patch import FunctionWrapper, MethodWrapper, Wrapper

_LIBRARIES = ("transformers", "accelerate", "trl")


class WrappedMethods:
    """A library's method is wrapped on its class, and the user's override on the instance.

    Either way, a shallow copy of the instance calls its own methods.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        bases = passive.bases_of(type(owner))
        home = next((base for base in bases if name in passive.members_of(base)), None)
        if home and _is_librarys(home) and name not in vars(owner):
            self._undo.callback(FunctionWrapper(home, name, partial(_if_owner, owner, wrapper)).remove)
            return
        is_only_inherited = name not in vars(owner)
        patch = MethodWrapper(owner, name, wrapper)
        self._undo.callback(patch.remove)
        if is_only_inherited and (root := next(filter(_is_librarys, reversed(bases)), None)):
            self._undo.callback(FunctionWrapper(root, "__reduce_ex__", partial(_without, patch)).remove)

    def remove(self) -> None:
        self._undo.close()


def _is_librarys(kind: type) -> bool:
    return passive.module_of(kind).partition(".")[0] in _LIBRARIES


def _if_owner(
    owner: object,
    wrapper: Wrapper,
    function: Callable[..., Any],
    instance: object,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if instance is not owner:
        return function(instance, *args, **kwargs)
    return wrapper(partial(function, instance), *args, **kwargs)


def _without(patch: MethodWrapper, reduce: Callable[..., Any], instance: object, protocol: int) -> Any:
    """Returns what a copy is made from, without our stand-in."""
    recipe = reduce(instance, protocol)
    if not (type(recipe) is tuple and len(recipe) > 2 and type(recipe[2]) is dict):
        return recipe
    state = {name: value for name, value in recipe[2].items() if value is not patch}
    return (*recipe[:2], state, *recipe[3:])
