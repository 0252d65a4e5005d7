"""Keeps the totals of a Trainer's checkpoints beside the report, since checkpoints may be uploaded whole."""

import hashlib
import json
import os
from typing import Any

from lightning_gpustats._outputs import storing
from lightning_gpustats._util.filesystems import locate
from lightning_gpustats._util.signals import ignoring

_NAME = "checkpoint-totals.json"
_MOST_CHECKPOINTS = 1000
_TELLING_LOGS = 3


class CheckpointTotals:
    """One file in a local folder. Its methods take a TrainerState, and block."""

    def __init__(self, folder: str) -> None:
        self._folder = folder if "://" in folder else os.path.abspath(folder)

    def find(self, trainer_state: Any) -> object:
        return self._read().get(_key_of(trainer_state))

    def add(self, trainer_state: Any, totals: dict[str, object]) -> None:
        entries = [*self._read().items(), (_key_of(trainer_state), totals)]
        data = json.dumps(dict(entries[-_MOST_CHECKPOINTS:])).encode()
        fs, folder = locate(self._folder)
        fs.makedirs(folder, exist_ok=True)
        way = storing.way_of(fs, folder)
        if way is not storing.ReplaceMode.NEVER:
            storing.put(fs, f"{folder}/{_NAME}", data, way)

    def _read(self) -> dict[str, object]:
        fs, folder = locate(self._folder)
        with ignoring(FileNotFoundError, ValueError):
            stored = json.loads(fs.cat_file(f"{folder}/{_NAME}"))
            if isinstance(stored, dict):
                return stored
        return {}


def _key_of(trainer_state: Any) -> str:
    """Names a checkpoint by what it restores, so another run's at the same step is not taken for it."""
    numbers = [
        sorted((name, value) for name, value in entry.items() if isinstance(value, int | float))
        for entry in trainer_state.log_history[-_TELLING_LOGS:]
    ]
    digest = hashlib.sha256(json.dumps([numbers, float(trainer_state.total_flos)]).encode()).hexdigest()
    return f"{trainer_state.global_step}-{digest[:12]}"
