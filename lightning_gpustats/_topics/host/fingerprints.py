"""Turns a hyperparameter that is text into something that only tells whether two runs had the same.

A plain hash would not do, since anyone could hash guesses until one fits. So the hash has a key, which is
the user's alone and never goes into a report.
"""

import functools
import hmac
import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

from lightning_gpustats._util.signals import ignoring

KEY_VARIABLE = "LIGHTNING_GPUSTATS_KEY"
SHORTEST_KEY = 32
"""In characters. A shorter one might be guessed."""
_DIGITS = 12


def is_given_key_too_short() -> bool:
    return 0 < len(os.environ.get(KEY_VARIABLE, "")) < SHORTEST_KEY


def of(texts: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """Returns each text's fingerprint by name, and the key's id. It may read or make a small file."""
    if not texts:
        return {}, ""
    key = os.environ.get(KEY_VARIABLE, "")
    if len(key) < SHORTEST_KEY:
        key = _users_key(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    # With its name in it, a fingerprint does not show that two hyperparameters are the same text.
    return {name: _digest(key, f"{name}\0{text}") for name, text in texts.items()}, _digest(key, "")


def _digest(key: str, text: str) -> str:
    secret, message = (each.encode(errors="backslashreplace") for each in (key, text))
    return hmac.new(secret, message, "sha256").hexdigest()[:_DIGITS]


@functools.cache
def _users_key(state_folder: str) -> str:
    """Reads the key, or makes it. Where no file can be kept, the key lasts only as long as the process."""
    fresh = secrets.token_hex(SHORTEST_KEY)
    with ignoring(OSError, RuntimeError, ValueError):
        path = Path(state_folder, "lightning-gpustats", "key").expanduser()
        if not path.exists():
            _keep(fresh, path)
        stored = path.read_text("ascii").strip()
        if len(stored) >= SHORTEST_KEY:
            return stored
    return fresh


def _keep(key: str, path: Path) -> None:
    """Writes a file that only the user can read. Of several runs that start together, the first wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(key)
        with ignoring(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
