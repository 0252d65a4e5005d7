"""Recognises the library calls that often make a line slow, and for which a cure is known."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpustats._core.sampling.global_names import callee_of
from lightning_gpustats._private_api import bytecode
from lightning_gpustats._records import stacks
from lightning_gpustats._util import frames
from lightning_gpustats._util.frames import Frame

_BY_MODULE = {
    "torch._tensor_str": stacks.FORMATTING,
    "numpy._core.arrayprint": stacks.FORMATTING,
    "numpy.core.arrayprint": stacks.FORMATTING,
    "json.decoder": stacks.PARSING_JSON,
    "json.encoder": stacks.WRITING_CSV_OR_JSON,
}
"""Modules that do nothing else, so that any frame of theirs tells."""


class _CallInC(NamedTuple):
    call: str
    names: tuple[str, ...]
    homes: tuple[str, ...]
    """Modules that define such a function, or that call such a method. Empty where the name alone tells."""


_CODECS = ("gzip", "bz2", "lzma", "zlib", "zipfile", "tarfile", "_compression", "compression")
_CALLS_IN_C = (
    _CallInC(stacks.COMPRESSION, ("compress", "decompress"), _CODECS),
    _CallInC(stacks.DECODING_IMAGES, ("decode",), ("PIL.ImageFile",)),
    _CallInC(stacks.MAKING_A_TENSOR, ("tensor",), ("torch",)),
    _CallInC(stacks.RANDOM_CHOICE, ("choice",), ("numpy.random",)),
    _CallInC(stacks.WRITING_CSV_OR_JSON, ("writerows",), ()),
)
"""A frame of gzip's or Pillow's may be waiting for a disk, so for these only the call itself tells."""
_NAMES = frozenset(name for sign in _CALLS_IN_C for name in sign.names)


def call_at(line: frames.Line | None, stack: Sequence[Frame]) -> str:
    """Returns the known call, as in `_records.stacks`, that a line of this stack is in. Empty for none."""
    depth = next((depth for depth, frame in enumerate(stack) if frame.line == line), None)
    if depth is None:
        return ""
    for frame in stack[:depth]:
        if frame.module in _BY_MODULE:
            return _BY_MODULE[frame.module]
    return _call_in_c(stack[0])


def _call_in_c(frame: Frame) -> str:
    # The names come first, since to disassemble every function would cost more than the look.
    if frame.instruction is None or _NAMES.isdisjoint(frame.instruction[0].co_names):
        return ""
    home, name = callee_of(frame)
    if name:
        return _known_as(home, name)
    # A module of the user's own may have a library's name, such as "compression".
    is_users = frames.author_of(frame.file, frame.module) == frames.USER
    return _known_as("" if is_users else frame.module, bytecode.method_called(*frame.instruction))


@functools.lru_cache(maxsize=256)
def _known_as(module: str, name: str) -> str:
    for sign in _CALLS_IN_C:
        is_at_home = not sign.homes or any(f"{module}.".startswith(f"{home}.") for home in sign.homes)
        if name in sign.names and is_at_home:
            return sign.call
    return ""
