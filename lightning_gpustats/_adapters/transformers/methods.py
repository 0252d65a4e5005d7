"""Stands in front of the methods of one Trainer or Accelerator, and alters no class of the user's."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

from lightning_gpustats._util import safe_inspect
from lightning_gpustats._util.patch import FunctionWrapper, MethodWrapper, Patch, Wrapper
from lightning_gpustats._util.pickled import call_class_method

_LIBRARIES = ("transformers", "accelerate", "trl")


class WrappedMethods:
    """Wraps methods for one instance.

    A library's method is wrapped on its class. A stand-in for the user's override goes on the instance.

    Either way, a shallow copy of the instance calls its own methods. Where that cannot be ensured, or the
    user has put a function on the instance, only the library's method behind it is wrapped.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        bases = safe_inspect.bases_of(type(owner))
        homes = [base for base in bases if name in safe_inspect.members_of(base)]
        librarys_home = next(filter(_is_librarys, homes), None)
        if librarys_home is None:
            return
        is_users_attribute = name in vars(owner) and type(vars(owner)[name]) is not MethodWrapper
        if homes[0] is librarys_home or is_users_attribute or safe_inspect.declares(type(owner), "__copy__"):
            self._undo.callback(
                FunctionWrapper(librarys_home, name, partial(_if_owner, owner, wrapper)).remove
            )
            return
        patch = MethodWrapper(owner, name, wrapper)
        self._undo.callback(patch.remove)
        if patch.replaced is None:  # The user may give the class another method during the run.
            patch.original = update_wrapper(partial(call_class_method, owner, name), patch.original)
        without_ours = _without_stand_ins(librarys_home.__reduce_ex__)
        self._undo.callback(Patch(librarys_home, "__reduce_ex__", without_ours).remove)

    def remove(self) -> None:
        self._undo.close()


def _is_librarys(kind: type) -> bool:
    return safe_inspect.module_of(kind).partition(".")[0] in _LIBRARIES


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


def _without_stand_ins(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a `__reduce_ex__` that leaves ours out of a copy, on whichever thread that is made."""

    def reduce_bare(instance: object, protocol: int) -> Any:
        recipe = reduce(instance, protocol)
        if not (type(recipe) is tuple and len(recipe) > 2 and type(recipe[2]) is dict):
            return recipe
        state = dict(recipe[2])
        for name in recipe[2]:
            while type(state.get(name)) is MethodWrapper:
                replaced = state.pop(name).replaced
                if replaced is not None:
                    state[name] = replaced
        return (*recipe[:2], state, *recipe[3:])

    return reduce_bare
