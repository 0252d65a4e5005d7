"""The runs behind the docs' pictures: `python -m tests.sim.showcase LOG_DIR [GPUS [STEPS]]`.

Simulated cards train the demo's model. Halfway through, the loader turns slow. Every reading is scripted.
"""

import ctypes
import math
import os
import random
import sys
import tempfile
from pathlib import Path

import pynvml
import torch
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from lightning_gpustats._cli.demo_training import HelpText, NextCharacter
from tests.helpers import Fit
from tests.sim import driver as sim
from tests.sim.cuda import FakeCuda

GPUS = int(sys.argv[2]) if sys.argv[2:] else 2
STEPS = int(sys.argv[3]) if sys.argv[3:] else 400


class Script(Callback):
    def __init__(self, driver, data):
        self.driver, self.data, self.temp_c = driver, data, 40.0

    def on_before_backward(self, trainer, module, loss):
        card, is_starved = trainer.local_rank, trainer.global_step >= STEPS // 2
        self.data._delay_s = 0.012 * is_starved
        util = (44 if is_starved else 96) - 4 * card + random.uniform(-3, 3)
        self.temp_c += (38 + 0.4 * util + 6 * card - self.temp_c) / 40
        watts = 90 + 5.5 * util
        self.driver.set_card(card, util=util, mem_busy=util / 2, temp=self.temp_c, power=watts)
        self.driver.set_card(card, mem_used=41000 + 900 * card, mem_temp=self.temp_c + 5)


class OnTheCpu(NextCharacter):
    device = torch.device("cpu")

    def training_step(self, batch):
        gpu.launch(0.02)
        loss = super().training_step(batch)
        loss.register_hook(lambda _: gpu.launch(0.04))
        return loss

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        gpu.wait()
        return batch


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sim.build(folder)
        os.environ["SIM_NVML_STATE"] = str(folder / "state")
        pynvml.nvmlLib = ctypes.CDLL(str(folder / "lib" / "libnvidia-ml.so.1"))
        driver, gpu, data = sim.Driver(folder / "state"), FakeCuda(cards=range(GPUS)).install(), HelpText()
        driver.reset(GPUS)
        for card in range(GPUS):
            driver.set_card(card, mean_power=math.nan)
        Fit(
            OnTheCpu(32, 1),
            DataLoader(data, 12, shuffle=True),
            Script(driver, data),
            monitor={"temperature": True},
            logger=TensorBoardLogger(
                sys.argv[1], f"simulated_{GPUS}_gpus", version="", default_hp_metric=False
            ),
            accelerator="cuda",
            strategy="ddp_fork",
            devices=GPUS,
            max_steps=STEPS,
            log_every_n_steps=10,
        )
