"""Where a run's files lie, on any file system that fsspec knows, and what they are called."""

import os
import posixpath
import re

OWN_FOLDER = "_gpustats"
"""transformers uploads nothing whose name begins with an underscore."""
ENDINGS = ("finished", "interrupted", "failed")
_MOST_LEVELS_UP = 4
_NAME = re.compile(r"gpustats(?:-(\d{1,9}))?\.json")


def is_remote(location: str) -> bool:
    return "://" in location and not location.startswith("file:")


def number_of(path: str) -> int:
    """Returns 1 for gpustats.json, 2 for gpustats-2.json, and 0 for any other file."""
    match = _NAME.fullmatch(posixpath.basename(path))
    return int(match[1] or 1) if match else 0


def heartbeat_of(report_path: str) -> str:
    return report_path.removesuffix(".json") + ".heartbeat"


def request_of(report_path: str) -> str:
    return report_path.removesuffix(".json") + ".request"


def answer_of(report_path: str, request_id: str) -> str:
    return f"{report_path.removesuffix('.json')}.answer-{request_id}"


def ending_of(report_path: str, status: str) -> str:
    """Returns the file whose name alone tells how a run ended, where its last report could not be written."""
    return f"{report_path.removesuffix('.json')}.{status}"


def hidden_in(folder: str) -> str:
    return posixpath.join(folder, OWN_FOLDER)


def beside(uploaded: str, below: str = "") -> str:
    """Returns a place outside a folder that may be uploaded whole, for the run in its subfolder `below`.

    Only where there is no such place does it lie inside.
    """
    is_local = "://" not in uploaded
    top = os.path.abspath(uploaded) if is_local else uploaded.rstrip("/")
    parent, name = os.path.split(top)
    has_room = _has_room_beside(top) if is_local else "://" in parent
    place = posixpath.join(hidden_in(parent), name) if has_room else hidden_in(top)
    return posixpath.join(place, below) if below else place


def _has_room_beside(folder: str) -> bool:
    """Tells whether a folder beside this one would last.

    What lies beside a container's volume is lost with the container.
    """
    parent = os.path.dirname(folder)
    is_closed = any(
        os.path.exists(each) and not os.access(each, os.W_OK) for each in (parent, hidden_in(parent))
    )
    holds_working_folder = f"{os.getcwd()}{os.sep}".startswith(os.path.join(folder, ""))
    return not (is_closed or holds_working_folder or os.path.ismount(folder))


def places_beside(folder: str) -> list[str]:
    """Returns where `beside` may have put the reports of this folder's runs, on the same file system."""
    places = []
    parent, below = posixpath.split(folder.rstrip("/"))
    for _ in range(_MOST_LEVELS_UP):
        if not (parent and below):
            break
        places.append(posixpath.join(hidden_in(parent), below))
        parent, name = posixpath.split(parent)
        below = name and posixpath.join(name, below)
    return places
