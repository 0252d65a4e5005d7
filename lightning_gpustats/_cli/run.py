"""`lightning-gpustats run`: this process becomes the program, and every Python in it is watched."""

import argparse
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from lightning_gpustats._cli import run_flags
from lightning_gpustats._cli.startup import sitecustomize
from lightning_gpustats._records import launch
from lightning_gpustats._util.errors import BadInput

_FROM_A_TERMINAL = ("SIGINT", "SIGQUIT")
_OF_TIMERS_AND_LIMITS = ("SIGALRM", "SIGVTALRM", "SIGPROF", "SIGXCPU")
_OTHERS_THAT_END = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGIO", "SIGPWR", "SIGSTKFLT")
_PR_SET_PDEATHSIG = 1
_ISOLATING = re.compile(r"-[a-zA-Z]*[IES][a-zA-Z]*")
"""Under these options of Python's, it does not import our startup file."""


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [--OPTION VALUE]... (SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]"
    command.allow_abbrev = False
    command.add_argument("--log-dir", metavar="FOLDER", help="for the report, and for TensorBoard's charts")
    command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    # One argument for both, or argparse would take a "--" of the script's for its own.
    command.add_argument("script", nargs=argparse.REMAINDER, help="a Python script, and its arguments")
    run_flags.add_to(command)


def run(options: argparse.Namespace) -> int:
    log_dir = options.log_dir
    if log_dir and "://" not in log_dir:
        log_dir = os.path.abspath(os.path.expanduser(log_dir))
    told = {"options": run_flags.given_in(options), "log_dir": log_dir}
    command = _command(options)
    # On Windows, exec would end this process while the program goes on.
    takes_our_place = os.name != "nt" and _is_python(command[0]) and not _is_isolated(command)
    notes = os.path.join(tempfile.gettempdir(), f"gpustats-{uuid.uuid4().hex}.notes")
    told |= {"notes": notes, "first_pid": os.getpid(), "host": sitecustomize.host()}
    search_path = (str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH"))
    environment = {
        **os.environ,
        "LIGHTNING_GPUSTATS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        launch.VARIABLE: json.dumps(told),
    }
    if takes_our_place:
        # Python ignores these, and an ignored signal would stay so in the program.
        for name in ("SIGPIPE", "SIGXFSZ"):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        if takes_our_place:
            os.execvpe(command[0], command, environment)
        child = _start_child(command, environment)
    except OSError as error:
        raise BadInput(f"cannot run {command[0]}: {error.strerror}") from None
    return _end_as(child, notes)


def _command(options: argparse.Namespace) -> list[str]:
    python = [sys.executable, *_interpreters_options()]
    if options.module:
        return [*python, "-m", *options.module, *options.script]
    first, *rest = options.script or [""]
    if first == "--" and rest:
        if shutil.which(rest[0]):
            return rest
        if not rest[0].endswith(".py"):
            raise BadInput(f"there is no command {rest[0]}")
        first, *rest = rest
    if first in ("", "--"):
        raise BadInput("name the script to run, as in `lightning-gpustats run train.py --epochs 3`")
    if not os.path.exists(first):
        raise BadInput(f"there is no script {first}. For a command, write `run -- {first} ...`")
    return [*python, first, *rest]


def _interpreters_options() -> list[str]:
    """Returns those of our own Python, such as torchrun's -u. pipx's -E is for us alone."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1].endswith("m"):  # As in -m, or -um.
        options[-1] = options[-1].removesuffix("m")
    return [option for option in options if option not in ("-", "-E")]


def _is_python(program: str) -> bool:
    """Tells whether it is a Python, which can say by itself as it ends that nothing was watched."""
    if program == sys.executable or os.path.basename(program).startswith("python"):
        return True
    try:
        with open(shutil.which(program) or program, "rb") as file:
            first_line = file.readline(512)
    except OSError:
        return False
    return first_line.startswith(b"#!") and b"python" in first_line


def _is_isolated(command: list[str]) -> bool:
    pythons_options = takewhile(lambda word: word.startswith("-") and word not in ("-m", "-c"), command[1:])
    return any(map(_ISOLATING.fullmatch, pythons_options))


def _has_the_terminal() -> bool:
    """Tells whether Ctrl-C reaches the program by itself. On Windows it always does."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _numbers_of(*signals: str) -> list[int]:
    return [getattr(signal, name) for name in signals if hasattr(signal, name)]


def _signals_to_pass_on() -> list[int]:
    """Returns those that would end `run`, and with it a program that handles them to save its work."""
    numbers = _numbers_of(*_FROM_A_TERMINAL, *_OF_TIMERS_AND_LIMITS, *_OTHERS_THAT_END)
    if sys.platform == "linux":
        numbers += [signal.SIGABRT, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)]
    return numbers


def _start_child(command: list[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    """Starts the program, and passes signals on to it. One that comes before it has started is kept."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif not (number in _numbers_of(*_FROM_A_TERMINAL) and _has_the_terminal()):
            child.send_signal(number)

    numbers = _signals_to_pass_on()
    # The program must inherit an ignored signal as ignored, as under nohup.
    ignored = [number for number in numbers if signal.getsignal(number) is signal.SIG_IGN]
    for number in set(numbers).difference(ignored):
        signal.signal(number, pass_on)
    before_exec = _die_with_parent if sys.platform == "linux" else None
    child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=before_exec)
    for number in ignored:
        signal.signal(number, pass_on)
    for number in early:
        child.send_signal(number)
    return child


def _die_with_parent() -> None:
    """Has Linux kill the calling process when `run` is killed, since SIGKILL cannot be passed on."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _end_as(child: "subprocess.Popen[bytes]", notes: str) -> int:
    """Ends as the program did, by the same signal too."""
    code = child.wait()
    sitecustomize.say_if_nothing_was_watched(notes)
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code
