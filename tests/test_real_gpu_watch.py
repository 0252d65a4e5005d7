"""`watch` on real hardware. The card must be otherwise idle."""

import json

from tests import test_real_gpu
from tests.helpers import about

pytestmark = test_real_gpu.pytestmark


def test_a_plain_loops_phases_agree_with_waiting_for_the_gpu():
    width = 8 if test_real_gpu.CHOSEN == "simulated" else 4096  # The stand-in computes on the CPU.
    output = test_real_gpu.on_gpu("tests.real_gpu_watch_script", width)
    print(output)
    for phase, (ours, waited) in json.loads(output.splitlines()[-1]).items():
        assert ours == about(waited), phase
