"""A thread and a child process that wait for each other, beside the nearest waits that are no deadlock."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from lightning_gpustats._topics.hangs.full_pipes import PipeWatch
from tests.helpers import Fit, Model, loader, wait_until


def shows_waits():
    """Other systems do not, and nor does a Linux that hides its kernel's names or its children's calls."""
    with subprocess.Popen(["cat"], stdin=PIPE) as child, contextlib.suppress(OSError):
        wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
        task = Path("/proc", str(child.pid))
        return bool((task / "syscall").read_text()) and (task / "wchan").read_text() != "0"
    return False


@pytest.fixture(autouse=True)
def only_where_waits_show():
    if not shows_waits():
        pytest.skip("this system does not show what a process waits for")


@contextlib.contextmanager
def shell(command, **options):
    with subprocess.Popen(["sh", "-c", command], stdout=PIPE, stderr=PIPE, **options) as child:
        try:
            yield child
        finally:
            parent = psutil.Process(child.pid)
            for each in (*parent.children(recursive=True), parent):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def is_deadlock(wait, meanwhile=lambda: None):
    """Looks twice, each time once the thread waits and some child has filled a pipe."""

    def is_in(task, *functions):
        with contextlib.suppress(OSError):
            return Path("/proc", task, "wchan").read_text().endswith(functions)

    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    watch = PipeWatch(thread.native_id)

    def look():
        wait_until(lambda: is_in(f"self/task/{thread.native_id}", "pipe_read", "do_wait"))
        wait_until(
            lambda: any(is_in(str(each.pid), "pipe_write") for each in psutil.Process().children(True))
        )
        time.sleep(0.1)  # A writer that has just been woken may not have run yet.
        return watch.sees_deadlock()

    assert not look()
    meanwhile()
    return look()


@pytest.mark.parametrize("command", ["exec cat /dev/zero 3>&1 >&2", "cat /dev/zero 3>&1 >&2; true"])
@pytest.mark.parametrize("how", ["reads its answer", "waits for its end"])
def test_a_child_whose_errors_are_never_read(command, how):
    """File 3 keeps its stdout open."""
    with shell(command) as child:
        assert is_deadlock(child.wait if how == "waits for its end" else child.stdout.readline)


@pytest.mark.parametrize("how", ["reads its answer", "waits for its end"])
def test_a_stream_that_is_blocked_while_the_thread_waits_for_another_child(how):
    with shell("exec cat /dev/zero"), shell("exec sleep 60") as slow:
        assert not is_deadlock(slow.wait if how == "waits for its end" else slow.stdout.readline)


def test_a_blocked_child_that_has_inherited_the_pipe_of_a_slow_one():
    with contextlib.ExitStack() as stack:
        reading, writing = os.pipe()
        stack.callback(os.close, reading)
        stack.callback(os.close, writing)
        stack.enter_context(shell("exec sleep 60", pass_fds=[writing]))
        stack.enter_context(shell("exec cat /dev/zero", pass_fds=[writing]))
        assert not is_deadlock(lambda: os.read(reading, 1))


def test_a_pipeline_that_waits_for_its_own_slow_end():
    with shell("cat /dev/zero | sleep 60") as child:
        assert not is_deadlock(child.wait)


def test_a_pipeline_whose_pipe_this_process_has_kept_open():
    with shell("exec cat /dev/zero") as source, shell("exec sleep 60", stdin=source.stdout):
        assert not is_deadlock(source.wait)


def test_a_pipe_that_is_read_slowly():
    with shell("exec cat /dev/zero") as child:
        assert not is_deadlock(child.wait, meanwhile=lambda: child.stdout.read(200_000))


def test_a_thread_that_runs_or_has_ended():
    for watch in (PipeWatch(threading.get_native_id()), PipeWatch(0)):
        assert not (watch.sees_deadlock() or watch.sees_deadlock())


@pytest.mark.slow
def test_a_fit_that_hangs_so_is_told_why(said):
    def score():
        with shell("exec cat /dev/zero 3>&1 >&2") as scorer:
            scorers.append(scorer)
            give_up = threading.Timer(60, scorer.kill)
            give_up.start()
            scorer.stdout.readline()
            give_up.cancel()

    def end_scorer(summary):
        hung.append(summary)
        os.kill(scorers[0].pid, signal.SIGKILL)

    scorers, hung = [], []
    Fit(Model(at={60: score}), loader(70), monitor={"hang_after_s": 1.5, "on_hang": end_scorer})
    (finding,) = hung[0].findings
    assert finding.where[0].function == "score"
    assert finding.evidence.endswith("waiting for a child process that is blocked on a full pipe.")
    assert "subprocess.DEVNULL" in finding.advice
