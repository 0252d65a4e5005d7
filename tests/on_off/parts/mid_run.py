"""Things that a program does in the middle of a run.

Each is called with the run, the moment ("batch end", "epoch end" or "run end") and the user's objects.
"""

import copy
import ctypes
import gc
import io
import pickle
import signal
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.on_off import journal
from tests.on_off.parts import Parts

MID_RUN = Parts()

IN_A_HANDLER = "read the summary in a signal handler"
SIGNALS_AFTER_BATCH = 15
SIGNAL_GAP_S = 0.00005
SHORT_FUNCTIONS_S = 0.03
BUSY_BATCH_S = 0.3
LONG_CALL_US = 600_000


def is_seldom(run, moment):
    """For things that are too slow to do after every batch."""
    return moment != "batch end" or run.batches == 5


def try_to_copy(how, copier, objects):
    """Some objects cannot be copied even without the monitor, so the outcome is what must be equal."""
    for name, value in objects.items():
        try:
            copier(value)
        except (AttributeError, NotImplementedError, RuntimeError, TypeError, pickle.PickleError) as error:
            journal.note("copies", f"{how} of the {name} raises {type(error).__name__}")
        else:
            journal.note("copies", f"{how} of the {name} works")


@MID_RUN.adding("deepcopy")
def copy_objects(run, moment, objects):
    if is_seldom(run, moment):
        try_to_copy("deepcopy", copy.deepcopy, objects)


@MID_RUN.adding("pickle")
def pickle_objects(run, moment, objects):
    if is_seldom(run, moment):
        try_to_copy("pickle", lambda value: pickle.loads(pickle.dumps(value)), objects)


@MID_RUN.adding("collect garbage")
def collect_garbage(run, moment, objects):
    if is_seldom(run, moment):
        journal.collect_garbage()


@MID_RUN.adding("switch gradients off")
def switch_gradients_off(run, moment, objects):
    if not is_seldom(run, moment):
        return
    for switch in (torch.no_grad, torch.inference_mode, lambda: torch.set_grad_enabled(False)):
        with switch() as entered:
            journal.called("switch", "enter", entered, torch.is_grad_enabled())
        journal.called("switch", "exit", torch.is_grad_enabled(), torch.is_inference_mode_enabled())


@MID_RUN.adding("save the weights")
def save_weights(run, moment, objects):
    if is_seldom(run, moment):
        file = io.BytesIO()
        torch.save(objects["model"].state_dict(), file)
        journal.note("checkpoints", f"{len(file.getvalue())} bytes of weights")


@MID_RUN.adding("change global settings")
def change_global_settings(run, moment, objects):
    """What the user sets during a run must still hold after it."""
    if run.batches == 5:
        gc.disable()
        sys.setswitchinterval(0.002)


@MID_RUN.adding("save and restore the switch interval")
def restore_switch_interval(run, moment, objects):
    """What it saves may be the sampler's short one."""
    saved_s = sys.getswitchinterval()
    sys.setswitchinterval(0.001)
    time.sleep(0.002)
    sys.setswitchinterval(saved_s + 1e-7)  # It is cut off at whole microseconds.


@MID_RUN.adding("hold the GIL in a long call")
def hold_the_gil(run, moment, objects):
    """Each of the monitor's threads falls due meanwhile, and the first to run copies the stack."""
    if moment == "batch end" and run.batches == 5:
        ctypes.PyDLL(None).usleep(LONG_CALL_US)


@MID_RUN.adding("keep another thread busy")
def keep_a_thread_busy(run, moment, objects):
    """For long enough that the monitor reads that thread's clock at its marks, and tries for the GIL."""
    if moment != "batch end":
        return
    if run.batches == 1:
        stop = threading.Event()
        thread = threading.Thread(target=poll, args=[stop])
        thread.start()
        run.cleanup.callback(thread.join)
        run.cleanup.callback(stop.set)
    until = time.monotonic() + BUSY_BATCH_S
    while 4 <= run.batches <= 8 and time.monotonic() < until:
        time.sleep(0.0005)


def poll(stop):
    while not stop.wait(0.001):
        sum(range(100_000))


@MID_RUN.adding("read the summary")
def read_summary(run, moment, objects):
    return run.side.monitor.summary


def prepare(program):
    """A Trainer ends by putting back the signal handlers that it found, which may be during a volley."""
    if IN_A_HANDLER in program.mid_run:
        signal.signal(signal.SIGALRM, lambda number, frame: None)


@MID_RUN.adding(IN_A_HANDLER)
def read_summary_in_handler(run, moment, objects):
    """A volley of signals follows each batch, which is when the monitor does most of its work."""
    if threading.current_thread() is not threading.main_thread():
        return
    gaps = iter([SIGNAL_GAP_S] * SIGNALS_AFTER_BATCH)

    def handler(number, frame):
        read_summary(run, moment, {})
        signal.setitimer(signal.ITIMER_REAL, next(gaps, 0))

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, SIGNAL_GAP_S)
    run.cleanup.callback(signal.setitimer, signal.ITIMER_REAL, 0)


def use_tensor(freed_on):
    tensor = torch.ones(1000)
    reference = weakref.ref(tensor, lambda _: freed_on.add(threading.current_thread().name))
    tensor.mul_(2)
    return reference


def write_without_closing(path):
    file = open(path, "w")  # noqa: SIM115  (Returning closes it.)
    file.write(str(list(range(300))))


@MID_RUN.adding("short functions")
def call_short_functions(run, moment, objects):
    """It goes on long enough for the stack sampler to meet them. How many calls fit is not noted."""
    path = Path(f"status-{run.name}.txt")
    freed_on = set()
    outliving = []
    was_file_empty = False
    until = time.monotonic() + SHORT_FUNCTIONS_S
    while True:
        for _ in range(30):
            reference = use_tensor(freed_on)
            if reference() is not None:
                outliving.append(reference)
        write_without_closing(path)
        was_file_empty |= not path.read_text()
        if time.monotonic() > until:
            break
    journal.note("locals", f"outlived their call: {bool(outliving)}")
    journal.note("locals", f"freed on: {sorted(freed_on)}")
    journal.note("locals", f"a file was read back empty: {was_file_empty}")


@MID_RUN.adding("export with a dynamic size")
def export(run, moment, objects):
    if moment == "batch end" and run.batches in (2, 3):  # One of these has its modules timed.
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4))
        graph = torch.export.export(layers, (torch.ones(8, 4),), dynamic_shapes=({0: torch.export.Dim("n")},))
        journal.called("export", "ranges", str(list(graph.range_constraints.values())))


class Nested(torch.nn.Module):
    def forward(self, levels):
        return self(levels - 1) if levels else len(list(traceback.walk_stack(None)))


@MID_RUN.adding("call modules on another thread")
def call_modules_on_another_thread(run, moment, objects):
    if moment == "batch end" and run.batches in (2, 3):  # One of these has its modules timed.
        with ThreadPoolExecutor(1) as other:
            journal.called("another thread", "frames", other.submit(Nested(), 20).result())


class Prying(type):
    """A metaclass that notes whatever is asked of its classes."""

    def __getattribute__(cls, name):
        journal.called("metaclass", name)
        return super().__getattribute__(name)

    def __eq__(cls, other):
        journal.called("metaclass", "==")
        return cls is other

    def __hash__(cls):
        journal.called("metaclass", "hash")
        return id(cls)


class Record(metaclass=Prying):
    pass


LEAKED = []


@MID_RUN.adding("leak memory")
def leak_memory(run, moment, objects):
    """Enough to set off the search for its holder, which must run none of our code and keep nothing."""
    if moment == "batch end":
        LEAKED.append(run.track(torch.ones(3 * 2**20), "leaked tensor"))
        LEAKED.append(Record())
    elif moment == "run end":
        LEAKED.clear()
