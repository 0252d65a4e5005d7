"""Notes the state that a whole process shares."""

import gc
import logging
import multiprocessing
import operator
import os
import re
import signal
import sys
import threading
import time
import types
import warnings

import psutil
import torch
from torch._dynamo.utils import counters

from tests.on_off import journal

PACKAGES = {
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
    *("atexit", "builtins", "copy", "gc", "logging", "multiprocessing", "os", "pickle", "random"),
    *("signal", "sys", "threading", "time", "warnings"),
}
"""Every attribute of their modules and classes is compared."""

BOOKKEEPING = (
    r"torch\.autograd\.profiler\.KinetoStepTracker\._current_step",  # Any profiler's steps raise it.
    r".*\.__slotnames__",  # copy's cache for a class.
    r"torch\._dynamo\.utils\._unpack_fast_types_cache",
    r"torch\._opaque_base\._FakeScriptObject_cls",  # An import that waits for its first use.
    r".*\.__warningregistry__",
    r"torch\.utils\.hooks\.RemovableHandle\.next_id",  # It numbers all hooks that were ever registered.
    # Dynamo numbers the frames that it looks at, also those with no graph. Graphs are counted apart.
    r"torch\._dynamo\.(utils\.curr_frame|utils\.CleanupManager\.count|.*\.generation|.*\.FRAME_COUNTER)",
    # And its attempts. With a global step hook, it looks at the graphless end of `step` for each optimizer.
    r"torch\._subclasses\.meta_utils\.DESCRIBER_NEXT_ID",
    r".*\.__(builtins_dict|resume_at|compiled_fn|import)_.*",  # What Dynamo adds to a traced module.
)
"""Attributes that may differ, since they only cache or count."""
STRAGGLERS_S = 20
MISSING = object()


def is_in_packages(module_name):
    return str(module_name).partition(".")[0] in PACKAGES


def namespaces():
    """Each module and each class of the packages, by name."""
    modules = {name: module for name, module in sys.modules.items() if is_in_packages(name)}
    classes = {
        id(value): value
        for module in modules.values()
        for value in vars(module).values()
        if issubclass(type(value), type) and is_in_packages(value.__module__)
    }
    yield from modules.items()
    for kind in classes.values():
        yield f"{kind.__module__}.{kind.__qualname__}", kind


def is_registry(name):
    """Hooks are added to a container in place, so the attribute that holds it does not change."""
    name = name.lower()
    return "cache" not in name and any(word in name for word in ("hook", "callback", "handler"))


class Attributes:
    """The packages' attributes as they stand now, to be held against a later time."""

    def __init__(self):
        self._saved = [(name, vars(owner), dict(vars(owner))) for name, owner in namespaces()]
        self._registries = [
            (f"{name}.{key}", value, len(value))
            for name, _, saved in self._saved
            for key, value in saved.items()
            if issubclass(type(value), dict | list | set) and is_registry(key)
        ]

    def note_changes(self):
        for name, current, saved in self._saved:
            if len(current) == len(saved) and all(map(operator.is_, current.values(), saved.values())):
                continue
            for key in sorted(current.keys() | saved.keys()):
                self._note_change(f"{name}.{key}", saved.get(key, MISSING), current.get(key, MISSING))
        for name, registry, length in self._registries:
            if len(registry) != length:
                journal.note("global hooks", f"{name} holds {len(registry)}, and held {length}")

    def _note_change(self, name, old, new):
        is_import = old is MISSING and isinstance(new, types.ModuleType)
        if new is old or is_import:
            return
        if not any(re.fullmatch(pattern, name) for pattern in BOOKKEEPING):
            journal.note("global attributes", f"{name} is {origin(new)}")


def origin(value):
    """A function by its code, since a wrapper takes the name of what it wraps."""
    if value is MISSING:
        return "gone"
    if isinstance(value, types.FunctionType):
        return f"{value.__code__.co_name} of {value.__globals__['__name__']}"
    if isinstance(value, bool | int | str | None):
        return repr(value)
    return f"a {type(value).__name__}"


def other_threads():
    """Without autograd's, which the simulated GPU keeps for good, as a real one does."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and not thread.name.startswith("pt_autograd")
    ]


def wait_for_stragglers():
    """A thread or a worker that has been told to end may take a moment to do so."""
    deadline = time.monotonic() + STRAGGLERS_S
    for straggler in [*multiprocessing.active_children(), *other_threads()]:
        straggler.join(max(0, deadline - time.monotonic()))


def note_state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    state = {
        "gc is enabled": gc.isenabled(),
        "gc thresholds": gc.get_threshold(),
        "gc callbacks": [origin(callback) for callback in gc.callbacks],
        "gc debug flags": gc.get_debug(),
        "switch interval": sys.getswitchinterval(),
        "trace and profile functions": [origin(sys.gettrace()), origin(sys.getprofile())],
        "signal handlers": {int(n): origin(signal.getsignal(n)) for n in sorted(signal.valid_signals())},
        "blocked signals": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "threads": sorted(thread.name for thread in other_threads()),
        "children": len(psutil.Process().children()),
        "working folder": os.getcwd(),
        "warning filters": len(warnings.filters),
        "grad mode": [torch.is_grad_enabled(), torch.is_inference_mode_enabled()],
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "function modes": torch._C._len_torch_function_stack(),
        "default dtype": torch.get_default_dtype(),
        "torch threads": torch.get_num_threads(),
        "start method": torch.multiprocessing.get_start_method(allow_none=True),
        "logging levels": {logger.name: logger.level for logger in loggers if getattr(logger, "level", 0)},
        "logging disabled up to": logging.root.manager.disable,
    }
    for name, value in state.items():
        journal.note(name, str(value))


def note_environment(before):
    """Only the changes, so that a failure prints no secret."""
    for name in sorted(before.keys() | os.environ.keys()):
        if os.environ.get(name) != before.get(name):
            journal.note("environment", f"{name} is {os.environ.get(name)}")


def note_compiled_graphs():
    journal.note("compiling", f"graphs: {counters['stats']['unique_graphs']}")
    journal.note("compiling", f"operators in them: {counters['stats']['calls_captured']}")
    journal.note("compiling", f"graph breaks: {sum(counters['graph_break'].values())}")
