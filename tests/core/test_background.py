"""The loop that runs our work beside the training thread."""

import signal
import sys
import threading

import pytest

from lightning_gpustats._util.background import UNTIL_WOKEN, BackgroundLoop


def test_waking_cuts_one_rest_short_however_often_it_came():
    turns = threading.Semaphore(0)
    loop = BackgroundLoop("test", lambda: turns.release() or UNTIL_WOKEN, first_rest_s=UNTIL_WOKEN)
    loop.wake()
    loop.wake()
    loop.start()
    assert turns.acquire(timeout=30)
    assert not turns.acquire(timeout=0.05)
    loop.ask_to_stop()
    assert loop.join(30)


def test_waking_passes_on_what_a_signal_handler_raises():
    class Preempted(RuntimeError):
        pass

    def handler(number, frame):
        raise Preempted

    class InterruptedBell:
        def locked(self):
            return True

        def release(self):
            handler(int(signal.SIGINT), sys._getframe())

    loop = BackgroundLoop("test", lambda: None)
    loop._bell = InterruptedBell()
    with pytest.raises(Preempted):
        loop.wake()
