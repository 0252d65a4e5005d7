"""Holds the stand-in to the card: CUDA must pass the checks that test_stand_in.py makes of the stand-in."""

import json

import pytest

from tests.real_gpu import test_readings as real
from tests.real_gpu.card import PASSED, SKIPPED
from tests.real_gpu.cuda_checks import CHECKS

pytestmark = [pytest.mark.gpu, *real.pytestmark[1:]]


@pytest.fixture(scope="module")
def outcomes():
    """One process for all, since importing torch takes longer than any check."""
    # It forks for each check, so no import may start CUDA by asking whether there is a GPU.
    ended = real.process_on_gpu("tests.real_gpu.cuda_checks", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    return json.loads(ended.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", CHECKS)
def test_cuda(outcomes, name):
    if outcomes[name].startswith(SKIPPED):
        pytest.skip(outcomes[name].removeprefix(SKIPPED))
    assert outcomes[name] == PASSED, outcomes[name]
