"""Opens the monitors that earlier releases pickled. Users' saved models hold them.

Today's pickles name only a public class, and hold plain values. Those of 0.1.0 and 0.2.0 name private
modules that are gone, and hold their objects. tests/stored/ has a sample of each.
"""

import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_PACKAGE = "lightning_gpustats"

State = dict[str, Any]
OURS = "lightning_gpustats"
"""The key of the monitor's own part of its state. The other keys are what a user has set on the instance."""


class OldObject:
    """Stands in for any private class of an earlier release, and only takes its attributes."""

    def __init__(self, *arguments: object) -> None:
        pass


_OLD_MODULES: dict[str, dict[str, str]] = {
    # Both releases.
    "_callback": {
        "GPUStatsMonitor": ":GPUStatsMonitor",
        "GpuUsageLogger": ":GpuUsageLogger",
        "AutomaticGPUStatsMonitor": ":GPUStatsMonitor",
    },
    "_options": {},
    "_run": {},
    "_run.mailbox": {},
    # 0.1.0.
    "_report": {},
    "_report.summary": {"Summary": "._outputs.summary:Summary"},
    # 0.2.0. Its pickles also name _records.memory and _records.throughput, whose classes still stand there.
    "_base": {},
    "_base.patch": {"_call_class_method": "._util.pickled:call_class_method"},
    "_lightning": {},
    "_lightning.profiler": {"Listener": "._util.pickled:PassingListener"},
    "_records.evidence": {},
    "_records.summary": {"Summary": "._outputs.summary:Summary"},
    "_timing": {},
    "_timing.sections": {"section": ":section"},
    "_watch": {},
    "_watch.monitor": {"watch": ":watch"},
}
"""For each module that is gone, where its names are now in this package. Any other class is an OldObject."""

_OLD_SWITCHES = (
    *("memory_utilization", "gpu_utilization", "intra_step_time", "inter_step_time"),
    *("fan_speed", "temperature", "step_breakdown"),
)
_OLD_ARGUMENTS_OF_WATCH = ("fabric", "device", "loggers", "log_dir", "first_step")


def answer_for_old_modules() -> None:
    """Lets pickle import the old names. It imports our package first, and then finds these in place."""
    for name, new_homes in _OLD_MODULES.items():
        module = ModuleType(f"{_PACKAGE}.{name}")
        vars(module)["__getattr__"] = _finder(new_homes)
        sys.modules.setdefault(module.__name__, module)


def _finder(new_homes: dict[str, str]) -> Callable[[str], object]:
    def find(name: str) -> object:
        if name in new_homes:
            return pkgutil.resolve_name(_PACKAGE + new_homes[name])
        if name[:1].isupper():
            return OldObject
        raise AttributeError(name)

    return find


def upgrade_monitor(state: State) -> State:
    """Returns a pickled monitor's state of any release, in today's form."""
    if not isinstance(state.get("_options"), OldObject):
        return state
    users = dict(state)
    ours = {"options": _upgrade_options(vars(users.pop("_options"))), "summary": users.pop("_last", None)}
    if "_is_entered" in users:  # It is a watch.
        ours |= {name: users.pop(f"_{name}") for name in _OLD_ARGUMENTS_OF_WATCH}
        live_parts = ["_run", "_live", "_is_entered"]
    else:
        ours["last_fit_state"] = users.pop("_last_fit_state", None)
        ours["is_automatic"] = str(users.get("state_key")).startswith("GPUStatsMonitor[")
        live_parts = ["_session" if "_session" in users else "_run", "_mailbox"]  # 0.1.0 had `_run`.
    return {name: value for name, value in users.items() if name not in live_parts} | {OURS: ours}


def _upgrade_options(old: dict[str, Any]) -> dict[str, Any]:
    """Returns old options in today's form.

    Both releases kept the switches that were on in one set with the groups of `stats`.
    """
    options = dict(old)
    groups = options.pop("groups")
    options["stats"] = sorted(groups - set(_OLD_SWITCHES))
    return options | {switch: switch in groups for switch in _OLD_SWITCHES}
