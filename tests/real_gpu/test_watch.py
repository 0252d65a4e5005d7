"""`watch` on real hardware. The card must be otherwise idle."""

import json

from tests.helpers import about
from tests.real_gpu import test_readings as real

pytestmark = real.pytestmark


def test_a_plain_loops_phases_agree_with_waiting_for_the_gpu():
    width = 8 if real.CHOSEN == "simulated" else 4096  # The stand-in computes on the CPU.
    output = real.on_gpu("tests.real_gpu.watch_script", width)
    print(output)
    for phase, (ours, waited) in json.loads(output.splitlines()[-1]).items():
        assert ours == about(waited), phase
