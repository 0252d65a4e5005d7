"""CUDA must pass the checks that test_stand_in.py makes of the Python model of it."""

import pytest

from tests.real_gpu.card import Card
from tests.real_gpu.cuda_checks import CHECKS, NEEDING_COMPUTED_VALUES, NEEDING_TWO_CARDS


def with_marks(name):
    needs = [
        (pytest.mark.two_cards, NEEDING_TWO_CARDS),
        (pytest.mark.computed_values, NEEDING_COMPUTED_VALUES),
    ]
    return pytest.param(name, marks=[mark for mark, names in needs if name in names])


@pytest.mark.parametrize("name", [with_marks(name) for name in CHECKS])
def test_cuda(name):
    CHECKS[name](Card())
