"""Where a run's files lie, on any file system that fsspec knows, and what they are called."""

import os
import posixpath
import re
from typing import Any

import fsspec

OWN_FOLDER = "_gpustats"
"""transformers uploads nothing whose name begins with an underscore."""
_NAME = re.compile(r"gpustats(?:-(\d{1,9}))?\.json")
_ARCHIVES = ("zip", "tar")
_COLONS = "\ue000"
"""Hides "::" from fsspec, which takes it for a chain of file systems."""


def locate(location: str) -> tuple[Any, str]:
    """The file system and the path on it. "::" is part of a name, unless it joins protocols."""
    protocol, *rest = location.split("://")
    is_chain = len(rest) > 1 or (rest and ("::" in protocol or protocol in _ARCHIVES))
    fs, path = fsspec.core.url_to_fs(location if is_chain else location.replace("::", _COLONS))
    fs.invalidate_cache()  # Other processes write here too.
    return fs, path.replace(_COLONS, "::")


def number_of(path: str) -> int:
    """1 for gpustats.json, 2 for gpustats-2.json, and 0 for any other file."""
    match = _NAME.fullmatch(posixpath.basename(path))
    return int(match[1] or 1) if match else 0


def heartbeat_of(report_path: str) -> str:
    return report_path.removesuffix(".json") + ".heartbeat"


def hidden_in(folder: str) -> str:
    return posixpath.join(folder, OWN_FOLDER)


def beside(uploaded: str, below: str = "") -> str:
    """Returns a place outside a folder that may be uploaded whole, for the run in its subfolder `below`.

    Only where there is no such place does it lie inside.
    """
    is_local = "://" not in uploaded
    top = os.path.abspath(uploaded) if is_local else uploaded.rstrip("/")
    parent, name = os.path.split(top)
    if is_local:
        is_closed = os.path.exists(parent) and not os.access(parent, os.W_OK)
        has_room = name and not is_closed and not f"{os.getcwd()}{os.sep}".startswith(top + os.sep)
    else:
        has_room = "://" in parent
    place = posixpath.join(hidden_in(parent), name) if has_room else hidden_in(top)
    return posixpath.join(place, below) if below else place


def places_for(folder: str) -> list[str]:
    """Returns where else the reports of the runs in this folder may lie. It is a path on a file system."""
    parent, name = posixpath.split(folder.rstrip("/"))
    grandparent, parents_name = posixpath.split(parent)
    places = [hidden_in(folder)]
    if parent and name:
        places.append(posixpath.join(hidden_in(parent), name))
    if grandparent and parents_name:
        places.append(posixpath.join(hidden_in(grandparent), parents_name, name))
    return places
