"""What a program saw, in the order in which it saw it. There is one journal in each process."""

import gc
import hashlib
import json
import os
import random
import threading
import weakref
from functools import partial
from pathlib import Path

import numpy
import torch
from torch.utils.data import get_worker_info

entries = []
"""Pairs of a topic and a text."""

_tracked = {}
"""By id, the name of each tracked object that is alive, and a weak reference to it."""

_landmark = "the start"
_collected = None


def clear():
    entries.clear()
    _tracked.clear()


# A forked worker keeps a journal of its own.
os.register_at_fork(after_in_child=clear)


def note(topic, text):
    if threading.get_ident() == threading.main_thread().ident:
        entries.append((topic, text))
        return
    # An ending thread frees its locals last, when `current_thread` would register it anew and for good.
    name = {each.ident: each.name for each in threading.enumerate()}.get(threading.get_ident(), "(ending)")
    if name != "QueueFeederThread":  # It pickles a worker's batches, in a race with the worker.
        entries.append((topic, f"{text}, on thread {name}"))


def called(receiver, method, /, *args, **kwargs):
    """Note a call that one of the user's objects received."""
    arguments = [describe(value) for value in args]
    arguments += [f"{name}={describe(value)}" for name, value in kwargs.items()]
    note(f"calls to the {receiver}", f"{method}({', '.join(arguments)})")


def reached(landmark):
    """Note how far the program has come. Lifetimes are told by these landmarks."""
    global _landmark
    _landmark = landmark
    note("progress", landmark)


def track(value, name):
    """Note when `value` is freed, and on which thread. Returns `value`."""
    if id(value) not in _tracked:
        _tracked[id(value)] = (name, weakref.ref(value, partial(_note_freed, id(value))))
    return value


def _note_freed(key, reference):
    name, _ = _tracked.pop(key)
    if _collected is None:
        note("lifetimes", f"{name} is freed after {_landmark}")
    else:
        _collected.append(name)


def collect_garbage():
    """Collect, and note what went. The collector frees in no fixed order, so the names are sorted."""
    global _collected
    _collected = []
    while gc.collect():
        pass
    names = sorted(_collected)
    _collected = None
    note("lifetimes", f"the collector frees {names} after {_landmark}")


def note_survivors():
    names = sorted(name for name, _ in _tracked.values())
    note("lifetimes", f"still alive: {names}")


def describe(value):
    """A text that is the same in every process, made without a call to any of the user's objects."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return f"{kind.__name__} {digest(value)}"
    if id(value) in _tracked:
        return _tracked[id(value)][0]
    if kind in (bool, int, float, str, type(None)):
        return repr(value)
    if kind in (list, tuple):
        return f"{kind.__name__}({', '.join(map(describe, value))})"
    if kind is dict:
        return describe(list(value.items()))
    return f"a {kind.__name__}"


def digest(*tensors):
    """A short text that changes with any bit of the tensors. No subclass or simulated GPU sees the read."""
    with torch._C.DisableTorchFunction():
        return _hash(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors))


def _hash(data):
    return hashlib.sha256(data).hexdigest()[:12]


def note_random_states():
    _, numpy_keys, *numpy_position = numpy.random.get_state()
    states = {
        "random": _hash(repr(random.getstate()).encode()),
        "numpy": _hash(numpy_keys.tobytes() + repr(numpy_position).encode()),
        "torch": digest(torch.get_rng_state()),
    }
    note("random states", str(states))


def send_from_worker(features):
    """In a worker, leave the entries that led to this batch in a file that is named after it.

    How far a worker gets ahead of the loop is a matter of timing. So its entries count only once the loop
    has the batch.
    """
    if get_worker_info():
        note_random_states()
        _worker_file(features).write_text(json.dumps(entries))
        entries.clear()


def receive_from_worker(features):
    path = _worker_file(features)
    if path.exists():
        for topic, text in json.loads(path.read_text()):
            note(f"{topic}, in a worker", text)


def _worker_file(features):
    with torch._C.DisableTorchFunction():
        return Path(f"batch-{digest(features.float())}.json")  # The Trainer may have cast the batch.
