"""From a path or a URL to fsspec's file system."""

from typing import Any

import fsspec

_ARCHIVES = ("zip", "tar")
_COLONS = "\ue000"
"""Hides "::" from fsspec, which takes it for a chain of file systems."""


def locate(location: str) -> tuple[Any, str]:
    """Returns the file system and the path on it. "::" is part of a name, unless it joins protocols."""
    protocol, *rest = location.split("://")
    is_chain = len(rest) > 1 or (rest and ("::" in protocol or protocol in _ARCHIVES))
    fs, path = fsspec.core.url_to_fs(location if is_chain else location.replace("::", _COLONS))
    fs.invalidate_cache()  # Other processes write here too.
    return fs, path.replace(_COLONS, "::")
