"""`lightning-gpustats run`. tests/extras has it with transformers and the launchers."""

import os
import signal
import sys
from pathlib import Path

import pytest

from lightning_gpustats._cli import run_flags
from lightning_gpustats._cli.main import main, parser
from lightning_gpustats._outputs import caveats, files
from lightning_gpustats._records.options import Options
from lightning_gpustats._records.report_json import to_json
from tests.helpers import python, read_tensorboard

SCRIPT = """
import multiprocessing, sys

def square(number):
    return number * number

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(square, [3]), sys.argv, __file__, __spec__, sys.path)
    print(sys.flags.optimize, sorted(globals()))
    print(getattr(sys, "own_start", None), [name for name in sys.modules if "gpustats" in name])
    raise SystemExit(7)
"""


def test_the_script_runs_as_it_would_by_itself():
    Path("my train.py").write_text(SCRIPT)
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.own_start = 1")
    arguments = ("my train.py", "--help", "--", "-x", "--version", "é")
    options = {"check": False, "env": {**os.environ, "PYTHONPATH": os.path.abspath("site")}}
    alone = python("-O", *arguments, **options)
    under_run = python("-O", "-m", "lightning_gpustats", "run", *arguments, **options)
    assert (under_run.stdout, under_run.returncode, alone.stderr) == (alone.stdout, 7, "")
    (line,) = under_run.stderr.splitlines()
    assert line.startswith("lightning-gpustats: nothing was watched on this machine, since no process")
    assert alone.stdout.endswith("1 []\n")


@pytest.mark.slow
def test_a_lightning_trainer_is_watched():
    Path("train.py").write_text("from tests.helpers import *; trainer_with().fit(Model(), loader(6))")
    python("-m", "lightning_gpustats", "run", "train.py")
    assert files.read("logs").steps == 6


TRAIN = """
import subprocess, sys, torch
subprocess.run([sys.executable, "-c", "print('a child that does not train')"])
leave = sys.exit
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.ones(24, 2), 2):
    model(batch).sum().backward()
    optimizer.step()
print(sys.argv[1:])
leave(3)
"""


@pytest.mark.slow
def test_a_plain_loop_as_a_module_with_flags():
    Path("train.py").write_text(TRAIN)
    flags = ("--log-dir", "out", "--log-every-n-steps=4", "--stacks", "false", "--stats", "host")
    done = python(
        "-m", "lightning_gpustats", "run", *flags, "-m", "train", "--stacks", "--", "x", check=False
    )
    run = files.read("out")
    assert (done.returncode, run.status, run.steps, run.settings["stacks"]) == (3, "failed", 12, False)
    assert done.stdout.startswith("a child that does not train\n['--stacks', '--', 'x']\ngpustats ")
    assert ("nothing was watched" in done.stderr, list(read_tensorboard("out")["host/rss_mib"])) == (
        False,
        [3, 7, 11],
    )


@pytest.mark.slow
def test_a_command_that_is_no_python():
    Path("train.py").write_text(TRAIN)
    done = python(
        "-m", "lightning_gpustats", "run", "--", "sh", "-c", f"{sys.executable} train.py; exit 5", check=False
    )
    assert (done.returncode, files.read(".").steps, "nothing was watched" in done.stderr) == (5, 12, False)


def test_a_python_that_ignores_our_startup_file_is_told_of():
    assert (
        "nothing was watched"
        in python("-m", "lightning_gpustats", "run", "--", sys.executable, "-Ic", "1").stderr
    )


def test_a_command_that_a_signal_ends_is_seen_to_end_so():
    done = python(
        "-m", "lightning_gpustats", "run", "--", "sh", "-c", "kill -TERM $PPID; exec sleep 9", check=False
    )
    assert (done.returncode, done.stderr.count("nothing was watched")) == (-signal.SIGTERM, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child of its parent's end")
def test_a_command_ends_with_a_run_that_is_killed():
    # The command holds the pipes open, so this returns only once it is gone.
    script = "kill -KILL $PPID; sleep 1; echo outlived"
    done = python("-m", "lightning_gpustats", "run", "--", "sh", "-c", script, check=False)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "")


@pytest.mark.skipif(sys.platform != "linux", reason="it has Linux's signals")
@pytest.mark.parametrize("name", ["XCPU", "ALRM", "ABRT", "RTMIN+3"])
def test_a_command_may_save_its_work_on_any_signal(name):
    # No $(...) here: bash 5.2 loses a trap that comes while it parses one.
    script = (
        f"trap 'echo saved; exit 0' {name}; kill -s {name} $PPID; for _ in {{1..200}}; do sleep 0.1; done"
    )
    assert python("-m", "lightning_gpustats", "run", "--", "bash", "-c", script).stdout == "saved\n"


def test_a_signal_that_comes_as_the_command_starts_reaches_it():
    signalled_early = """
import signal, subprocess
from lightning_gpustats._cli.main import main

start = subprocess.Popen
subprocess.Popen = lambda *args, **kwargs: signal.raise_signal(signal.SIGTERM) or start(*args, **kwargs)
main(["run", "--", "sleep", "200"])
"""
    done = python("-c", signalled_early, check=False)
    assert (done.returncode, done.stderr.count("nothing was watched")) == (-signal.SIGTERM, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["python", "train.py"],
        ["--", "no-such-command"],
        ["--stacks", "maybe", "train.py"],
        ["--log-every-n-steps", "-1", "train.py"],
        ["--stats", "pwoer", "train.py"],
        ["--devices", "0", "train.py"],
    ],
)
def test_a_wrong_line_is_refused_before_the_program_starts(capsys, monkeypatch, arguments):
    Path("train.py").touch()
    monkeypatch.setattr(os, "execvpe", None)
    assert (main(["run", *arguments]), len(capsys.readouterr().err.splitlines())) == (2, 1)


def test_every_option_is_a_flag():
    typed = {"hang-after-s": "1e2", "per-device": "none", "devices": "0,1", "flops": "count", "report": "Off"}
    flags = [word for name, value in typed.items() for word in (f"--{name}", value)]
    parsed = parser().parse_args(["run", *flags, "train.py"])
    options = Options(**run_flags.given_in(parsed))
    assert set(options.as_dict()) <= set(vars(parsed))
    assert (options.hang_after_s, options.devices, options.flops, options.report) == (
        100,
        (0, 1),
        "count",
        False,
    )


ENDINGS = """
import sys, torch

def train(steps):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()

def fail(rank):
    train(6)
    raise KeyError

train(5)
try:
    torch.multiprocessing.start_processes(fail, start_method="fork")
except Exception:
    try:
        sys.exit(2)
    except SystemExit:
        pass
"""


@pytest.mark.slow
def test_a_forked_rank_has_its_own_error_and_an_exit_that_is_caught_is_none():
    Path("train.py").write_text(ENDINGS)
    python("-m", "lightning_gpustats", "run", "train.py")
    runs = [report.read() for report in files.find(".")]
    assert {(run.steps, run.status, run.rank_zero.error) for run in runs} == {
        (5, "finished", None),
        (6, "failed", "KeyError"),
    }
    assert not any("exit code" in gap for run in runs for gap in run.not_measured)


LAST_WORDS = """
unclosed = open("closed.txt", "w")
unclosed.write("closed")
train(5)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "sys.exit(0)"])
def test_the_programs_globals_are_freed_as_without_it(ending):
    Path("train.py").write_text(ENDINGS.partition("train(5)")[0] + LAST_WORDS + ending)
    closed = Path("closed.txt")
    python("train.py")
    assert closed.read_text() == "closed"
    closed.unlink()
    python("-m", "lightning_gpustats", "run", "train.py")
    assert closed.read_text() == "closed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "status", "is_unknown"),
    [
        ("with suppress(SystemExit): sys.exit(2)\ntrain(5)\nraise SystemExit(0)", "finished", True),
        ("with suppress(SystemExit): sys.exit(0)\ntrain(5)\nraise SystemExit(1)", "finished", True),
        ("train(5)\nwith suppress(SystemExit): sys.exit(2)\nraise SystemExit(0)", "finished", True),
        ("train(5)\ntry: sys.exit(2)\nexcept SystemExit: raise", "failed", False),
        ("train(5)\ntry: sys.exit(2)\nfinally: gc.collect()", "failed", False),
        ("train(5)\ncode.InteractiveInterpreter().runsource('1/0')\nsys.exit(0)", "finished", False),
        ("train(5)\natexit.register(sys.exit, 0)\nsys.exit(2)", "failed", False),
        ("train(5)\natexit.register(sys.exit, 2)", "finished", False),
        ("train(5)\n1/0", "failed", False),
    ],
)
def test_only_what_ends_the_program_sets_its_status(program, status, is_unknown):
    imports = "import atexit, code, gc\nfrom contextlib import suppress\n"
    Path("train.py").write_text(imports + ENDINGS.partition("train(5)")[0] + program)
    python("-m", "lightning_gpustats", "run", "train.py", check=False)
    (run,) = [report.read() for report in files.find(".")]
    assert (run.status, any("exit code" in what for what in run.not_measured)) == (status, is_unknown)


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "is_unknown"), [("raise SystemExit(1)", True), ("", False)])
def test_an_exit_code_that_python_hides_is_said_to_be_unknown(ending, is_unknown, capsys):
    Path("train.py").write_text(f"{ENDINGS.partition('train(5)')[0]}train(5)\n{ending}")
    python("-m", "lightning_gpustats", "run", "train.py", check=False)
    (run,) = [report.read() for report in files.find(".")]
    assert any("exit code" in gap for gap in run.not_measured) == is_unknown
    assert ("fit finished or failed, 5 steps" in str(run)) == is_unknown
    assert not caveats.fault(run), "`raise SystemExit(main())` is a usual way to finish"
    for copy in "abc":
        Path(copy).mkdir()
        Path(copy, "gpustats.json").write_text(to_json(run))
    for command, doubt in (
        (["status", "a"], "finished?"),
        (["ask", "a"], "finished or failed"),
        (["compare", "a", "b"], "may have failed"),
        (["compare", "a", "b", "c"], "finished or failed"),
    ):
        main(command)
        assert (doubt in " ".join("".join(capsys.readouterr()).split())) == is_unknown, command
