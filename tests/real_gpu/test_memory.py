"""Memory that runs out on real hardware. The test starts this file in a process that sees the GPU."""

import json

import pytest
import torch

from tests.helpers import Fit, Model, loader
from tests.real_gpu import test_readings as real

pytestmark = [
    pytest.mark.gpu,
    *real.pytestmark[1:],
    pytest.mark.skipif(real.CHOSEN == "simulated", reason="the stand-in has no allocator"),
]


class Greedy(Model):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch.to(device)

    def validation_step(self, batch, batch_idx):
        if batch_idx == 2:
            torch.empty(2**42, dtype=torch.uint8, device=self.device)


def test_out_of_memory_in_validation():
    finding = json.loads(real.on_gpu("tests.real_gpu.test_memory").splitlines()[-1])
    assert (finding["phase"], finding["where"][0]["function"]) == ("validation", "validation_step")
    assert "GPU ran out of memory in validation, at batch 2, after 5 steps. torch had" in finding["evidence"]
    assert "accumulate" not in finding["advice"]


if __name__ == "__main__":
    run = Fit(Greedy(), loader(5), val=loader(5), accelerator="cuda", raises=RuntimeError)
    print(json.dumps(run.saved["findings"][0]))
