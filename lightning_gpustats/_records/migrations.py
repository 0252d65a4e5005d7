"""Opens the monitors that earlier releases pickled. Users' saved models hold them.

Today's pickles name only a public class, and hold plain values. Those of 0.1.0 and 0.2.0 name private
modules that are gone, and hold their objects. tests/stored/ has a sample of each.
"""

import json
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

_PACKAGE = "lightning_gpustats"

State = dict[str, Any]


class OldObject:
    """Stands in for any private class of an earlier release, and only takes its attributes."""

    def __init__(self, *arguments: object) -> None:
        pass


_OLD_MODULES: dict[str, dict[str, str]] = {
    # Both releases.
    "_callback": {
        "GPUStatsMonitor": "GPUStatsMonitor",
        "GpuUsageLogger": "GpuUsageLogger",
        "AutomaticGPUStatsMonitor": "GPUStatsMonitor",
    },
    "_options": {},
    "_run": {},
    "_run.mailbox": {},
    # 0.1.0.
    "_report": {},
    "_report.summary": {},
    # 0.2.0. Its pickles also name _records.memory and _records.throughput, whose classes still stand there.
    "_records.evidence": {},
    "_records.summary": {},
    "_timing": {},
    "_timing.sections": {"section": "section"},
    "_watch": {},
    "_watch.monitor": {"watch": "watch"},
}
"""For each module that is gone, the public names of its classes. Any other class becomes an OldObject."""

_OLD_SWITCHES = (
    *("memory_utilization", "gpu_utilization", "intra_step_time", "inter_step_time"),
    *("fan_speed", "temperature", "step_breakdown"),
)
_OLD_ARGUMENTS_OF_WATCH = ("fabric", "device", "loggers", "log_dir", "first_step")
_OLD_LIVE_PARTS = ("_run", "_session", "_live", "_mailbox", "_is_entered", "_has_pointed_to_watch")


def answer_for_old_modules() -> None:
    """Lets pickle import the old names. It imports our package first, and then finds these in place."""
    for name, public_names in _OLD_MODULES.items():
        module = ModuleType(f"{_PACKAGE}.{name}")
        vars(module)["__getattr__"] = _class_finder(public_names)
        sys.modules.setdefault(module.__name__, module)


def _class_finder(public_names: dict[str, str]) -> Callable[[str], object]:
    def find(name: str) -> object:
        if name in public_names:
            return getattr(import_module(_PACKAGE), public_names[name])
        if name[:1].isupper():
            return OldObject
        raise AttributeError(name)

    return find


def upgrade_monitor(state: State) -> State:
    """A pickled monitor's state of any release, in today's form."""
    if "_options" not in state:
        return state
    old = {name: value for name, value in state.items() if name not in _OLD_LIVE_PARTS}
    summary = old.pop("_last", None)
    if isinstance(summary, OldObject):  # Only the callback of 0.2.0 kept it as text.
        summary = json.dumps(summary, default=vars)
    own = {name: old.pop(f"_{name}") for name in _OLD_ARGUMENTS_OF_WATCH if f"_{name}" in old}
    own["last_fit_state"] = old.pop("_last_fit_state", None)
    own["is_automatic"] = "state_key" in old
    return {
        "options": _upgrade_options(vars(old.pop("_options"))),
        "summary": summary,
        "own": own,
        "added": old,
    }


def _upgrade_options(old: dict[str, Any]) -> dict[str, Any]:
    """Both releases kept the switches that were on in one set with the groups of `stats`."""
    options = dict(old)
    groups = options.pop("groups")
    options["stats"] = sorted(groups - set(_OLD_SWITCHES))
    return options | {switch: switch in groups for switch in _OLD_SWITCHES}
