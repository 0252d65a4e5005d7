"""How many runs a program has at once. Each part takes a function that does one named run."""

import os
import threading
import time

from tests.on_off.parts import Parts

THREADS = Parts()


@THREADS.adding("one")
def alone(do_run):
    do_run("A", lambda: None)


class Turns:
    """Lets one of two threads run at a time, so that they draw random numbers in a fixed order."""

    def __init__(self):
        self._changed = threading.Condition()
        self._queue = ["A", "B"]

    def wait(self, name):
        with self._changed:
            self._changed.wait_for(lambda: self._queue[0] == name)

    def pass_on(self, name):
        with self._changed:
            self._queue.reverse()
            self._changed.notify_all()
        self.wait(name)

    def leave(self, name):
        with self._changed:
            self._queue.remove(name)
            self._changed.notify_all()


@THREADS.adding("two that overlap")
def overlapping(do_run):
    """The run that starts first also ends first, so what they patch is not undone in reverse order."""
    turns = Turns()

    def take_turns(name):
        turns.wait(name)
        try:
            do_run(name, lambda: turns.pass_on(name))
        finally:
            turns.leave(name)

    second = threading.Thread(target=take_turns, args=["B"], name="B")
    second.start()
    take_turns("A")
    second.join()
    # After an error in backward, autograd keeps part of the graph until the system's thread ends too.
    while os.path.exists(f"/proc/self/task/{second.native_id}"):
        time.sleep(0.001)
