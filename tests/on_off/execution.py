"""Runs one side of one program in this process, which is of no use afterwards."""

import gc
import os
import random
import warnings

import numpy
import torch

from tests.on_off import journal, process, sides
from tests.on_off.parts import mid_run
from tests.on_off.parts.front_ends import front_end
from tests.on_off.parts.options import DEVICES
from tests.on_off.parts.threads import THREADS
from tests.on_off.run import Run


def train(program, side):
    """Returns the program's runs, which hold their monitors."""
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)
    gpu = DEVICES[program.device]()
    mid_run.prepare(program)
    runs = []

    def do_run(name, pass_turn):
        run = Run(name, program, side, gpu)
        run.pass_turn = pass_turn
        runs.append(run)
        try:
            with run.cleanup:
                front_end(program.front_end)(run)
        except BaseException as error:  # noqa: BLE001
            journal.note("outcome", describe_error(error))
        else:
            journal.note("outcome", "finished")
        journal.reached(f"the end of run {name}")

    THREADS[program.threads](do_run)
    return runs


def describe_error(error):
    """With its causes. Only the last line of each text counts, as a worker's error quotes a traceback."""
    last_line = str(error).strip().rpartition("\n")[2]
    text = f"{type(error).__name__}: {last_line}"
    earlier = error.__cause__ or error.__context__
    return f"{text}, after {describe_error(earlier)}" if earlier else text


def note_warning(message, category, *place):
    if category is not ResourceWarning:  # The short functions cause one in each call.
        journal.note("warnings", f"{category.__name__}: {message}")


def observe(program, side, attributes):
    """Run the program, and return all that was seen."""
    environment = dict(os.environ)
    messages = sides.divert_messages()
    warnings.showwarning = note_warning
    # The collector stays enabled, and never starts by itself: the monitor's allocations would move its start.
    gc.set_threshold(0)
    # An iterator that the collector frees cannot reach its workers, and waits this long for each to end.
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.2

    runs = train(program, side)

    journal.collect_garbage()
    journal.note_survivors()
    journal.note_random_states()
    process.wait_for_stragglers()
    process.note_state()
    process.note_environment(environment)
    process.note_compiled_graphs()
    attributes.note_changes()
    steps = [count for run in runs for count in run.side.steps]
    return {"entries": journal.entries, "steps": steps, "messages": messages}
