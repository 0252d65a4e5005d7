"""Finds the layout that TensorBoard would show for a folder, by a search of its event files from the end.

A writer does not remember a layout, and the user's writer is not ours to patch. So only the files can tell.
"""

import posixpath
import time
from importlib import import_module
from typing import Any

from lightning_gpustats._outputs.board_charts import Layout
from lightning_gpustats._util.filesystems import locate
from lightning_gpustats._util.signals import pass_on_if_signalled
from lightning_gpustats._util.units import MIB

MOST_SEARCH_S = 0.5

_BEFORE_TENSOR = b"\x0a\x18custom_scalars__config__\x42"
"""A layout's value in protobuf: its tag, and then the field that holds its tensor."""
_CHUNK_BYTES = 4 * MIB
_LONGEST_LENGTH_BYTES = 4


def _is_tensorboardx(writer: Any) -> bool:
    return any(kind.__module__.startswith("tensorboardX") for kind in type(writer).__mro__)


def folder_of(writer: Any) -> str:
    return str(writer.logdir if _is_tensorboardx(writer) else writer.get_logdir())


def last_layout(writer: Any) -> Layout | None:
    """Returns the layout, which is empty if there is none. None where the search could not be finished."""
    is_tensorboardx = _is_tensorboardx(writer)
    give_up_at = time.monotonic() + MOST_SEARCH_S
    try:
        writer.flush()
        fs, folder = locate(folder_of(writer))
        fs.invalidate_cache(folder)
        files = [
            each for each in fs.ls(folder, detail=True) if "tfevents" in posixpath.basename(each["name"])
        ]
        for file in sorted(files, key=lambda each: each["name"], reverse=True):
            for end in range(file["size"], 0, -_CHUNK_BYTES):
                if tensor := _last_tensor(fs, file["name"], max(0, end - _CHUNK_BYTES), end):
                    return _decode(tensor, is_tensorboardx=is_tensorboardx)
                if time.monotonic() > give_up_at:
                    return None
    except FileNotFoundError:  # An object store may show a file only once it is closed.
        return {}
    except (OSError, ImportError, ValueError) as error:
        pass_on_if_signalled(error)
        return None
    return {}


def _last_tensor(fs: Any, path: str, start: int, end: int) -> bytes | None:
    """Returns the tensor of the last whole layout that begins between these two places in the file."""
    with fs.open(path, "rb") as file:
        file.seek(start)
        place = file.read(end - start + len(_BEFORE_TENSOR) - 1).rfind(_BEFORE_TENSOR)
        if place < 0:
            return None
        file.seek(start + place + len(_BEFORE_TENSOR))
        length = 0
        for shift in range(0, 7 * _LONGEST_LENGTH_BYTES, 7):  # It is a varint.
            byte = int.from_bytes(file.read(1), "little")
            length |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        tensor: bytes = file.read(length)
    return tensor if len(tensor) == length else None


def _decode(tensor: bytes, *, is_tensorboardx: bool) -> Layout | None:
    homes = ("tensorboard.compat.proto", "tensorboard.plugins.custom_scalar")
    tensors_home, layouts_home = ("tensorboardX.proto",) * 2 if is_tensorboardx else homes
    try:
        strings = import_module(f"{tensors_home}.tensor_pb2").TensorProto.FromString(tensor).string_val
        stored = import_module(f"{layouts_home}.layout_pb2").Layout.FromString(b"".join(strings))
    except import_module("google.protobuf.message").DecodeError:
        return None
    layout: Layout = {}
    for category in stored.category:
        charts = layout.setdefault(category.title, {})
        for chart in category.chart:
            kinds = [["Margin", [each.value, each.lower, each.upper]] for each in chart.margin.series]
            for kind in kinds or [["Multiline", list(chart.multiline.tag)]]:
                title = chart.title
                while title in charts:  # A dict has room for each title only once.
                    title += " "
                charts[title] = kind
    return layout
