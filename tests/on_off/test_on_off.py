"""A program does the same with the monitor as without it. `.ci/on-off` runs the long form."""

import math
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.on_off.comparison import as_text, differences
from tests.on_off.examples import FAULTS, MIXTURES, SLOW
from tests.on_off.parts.loggers import REFUSAL
from tests.on_off.parts.options import UNCHANGED
from tests.on_off.program import FIELDS
from tests.on_off.search import programs
from tests.on_off.server import ROOT, Server

IS_LONG = "ON_OFF_EXAMPLES" in os.environ
EXAMPLES = int(os.environ.get("ON_OFF_EXAMPLES", "2"))
SEARCHES = 4 if IS_LONG else 2
"""They share the examples, and may run side by side."""
SEED = int(os.environ.get("ON_OFF_SEED", "0"))
SOURCE = Path(os.environ.get("ON_OFF_SOURCE", ROOT))

QUICK = FAULTS | MIXTURES
OWN_ERROR = "failed, and training goes on"
OFF_LIMIT_S = 300


@pytest.fixture(scope="session")
def server(built, tmp_path_factory):
    """Its processes find the simulated driver, and no job or GPU of the machine's."""
    folder = tmp_path_factory.mktemp("on_off")
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "LIGHTNING_"))
    }
    environment |= {
        "CUDA_VISIBLE_DEVICES": "",
        "SIM_NVML_STATE": str(folder / "driver"),
        "LD_LIBRARY_PATH": first_on_path("LD_LIBRARY_PATH", built / "lib"),
        "PATH": first_on_path("PATH", built / "bin"),
        "PYTHONHASHSEED": "0",
    }
    server = Server(folder, SOURCE, environment)
    yield server
    server.close()


def first_on_path(variable, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def run_without_monitor(server, program):
    """Checks that the program does what it says, since one that fails at once would prove nothing."""
    off = server.run(program, "off", OFF_LIMIT_S)
    assert off.exit == "exit code 0", f"{program} fails by itself:\n{off.stderr}"
    outcomes = [text for topic, text in off.entries if topic == "outcome"]
    if program.ending.startswith("error"):
        is_as_planned = any("planted" in text for _, text in off.entries)
    else:
        is_as_planned = all(outcome.startswith("finished") for outcome in outcomes)
    assert is_as_planned, f"{program} does not end as it says: {outcomes}"
    return off


def assert_repeats(server, program, off):
    found = differences(off, run_without_monitor(server, program))
    assert not found, f"{program} differs from itself, without the monitor:\n{as_text(found)}"


def assert_monitor_ran(program, on):
    assert on.steps and all(on.steps), f"the monitor saw {on.steps} steps in the stages of {program}"
    errors = [message for message in on.messages if OWN_ERROR in message]
    assert [message for message in errors if REFUSAL not in message] == [], program
    # A plain loop that is watched unchanged never hands its logger over.
    has_logger = not (program.front_end == "plain loop" and UNCHANGED in program.options)
    if program.logger == "refuses our keys" and has_logger and "no report" not in program.options:
        assert errors, f"a planted error is not recognised among {on.messages}"


def check(server, program):
    off = run_without_monitor(server, program)
    # The limit tells a deadlock from a run, and grows with the load on the machine.
    on = server.run(program, "on", limit_s=30 + 20 * off.seconds)
    found = differences(off, on)
    if found or IS_LONG:
        assert_repeats(server, program, off)
    if found:
        pytest.fail(
            f"{program} differs without (-) and with (+) the monitor:\n{as_text(found)}", pytrace=False
        )
    assert_monitor_ran(program, on)


@pytest.mark.parametrize("name", QUICK)
def test_example(server, name):
    check(server, QUICK[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_slow_example(server, name):
    check(server, SLOW[name])


@pytest.mark.parametrize("number", range(SEARCHES))
def test_search(server, number):
    # Shrinking takes minutes, so it is left to the long form.
    phases = [Phase.generate, Phase.shrink] if IS_LONG else [Phase.generate]

    @seed(f"{SEED} {number}")
    @settings(
        max_examples=math.ceil(EXAMPLES / SEARCHES),
        phases=phases,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs(with_slow=IS_LONG))
    def search(program):
        check(server, program)

    search()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a language model with every stage", "fits overlap"])
def test_a_program_repeats_itself(server, name):
    assert_repeats(server, QUICK[name], run_without_monitor(server, QUICK[name]))


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: field.name)
def test_the_examples_hold_every_part(field):
    parts = field.metadata["parts"]
    used = set()
    for examples, with_slow in ((QUICK, False), (SLOW, True)):
        for program in examples.values():
            assert set(program.names_in(field)) <= set(parts.fitting(program, with_slow=with_slow)), program
            used.update(program.names_in(field))
    assert used == set(parts)
