"""Runs each test in a forked process. This one imports torch once, and never starts CUDA."""

import logging
import os

os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")

import pytest
import torch

from lightning_gpustats._util.notices import FAILED
from tests.helpers import hearing_warnings
from tests.real_gpu.card import PASSED, SKIPPED, Child, do_kernels_compute

MOST_TELLING_FIRST = (
    *("harmless", "readings", "phases", "findings", "queue", "streams", "memory"),
    *("examples", "cuda", "throughput", "ranks", "sharded"),
)


def pytest_collection_modifyitems(items):
    """A loan of a card may end early. A file that is not listed runs last."""
    places = {f"test_{name}": place for place, name in enumerate(MOST_TELLING_FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_runtest_setup(item):
    if not (torch.version.cuda and torch.cuda.device_count()):
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
    if item.get_closest_marker("two_cards") and torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    if item.get_closest_marker("computed_values") and not do_kernels_compute():
        pytest.skip("needs kernels that compute, and a probe found that they do not")


def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    warnings = pyfuncitem.funcargs["said"]

    def call():
        pyfuncitem.obj(**arguments)
        assert not [line for line in warnings if FAILED in line]

    outcome = Child(call).outcome()
    if outcome.startswith(SKIPPED):
        pytest.skip(outcome.removeprefix(SKIPPED))
    if outcome != PASSED:
        print(outcome, flush=True)  # At once, since the suite may never get to its summary.
        pytest.fail(outcome.strip().splitlines()[-1], pytrace=False)
    return True


@pytest.fixture(autouse=True)
def said(monkeypatch, tmp_path):
    """The monitor's warnings. It also gives the test a folder of its own, and quietens Lightning."""
    monkeypatch.chdir(tmp_path)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with hearing_warnings() as lines:
        yield lines
