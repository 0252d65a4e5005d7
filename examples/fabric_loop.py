"""A Fabric loop, watched: `python examples/fabric_loop.py [DEVICES]`."""

import sys

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from lightning_gpustats import watch

fabric = Fabric(devices=int(sys.argv[1]) if sys.argv[1:] else 1, loggers=CSVLogger("logs"))
fabric.launch()
model = torch.nn.Linear(32, 1)
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
train, val = fabric.setup_dataloaders(
    *(DataLoader(TensorDataset(torch.randn(rows, 32), torch.randn(rows, 1)), 16) for rows in (1600, 160))
)

with watch(fabric) as monitor:
    for _epoch in range(2):
        for x, y in monitor.batches(train):
            optimizer.zero_grad()
            fabric.backward(mse_loss(model(x), y))
            optimizer.step()
        with monitor.phase("validation"), torch.no_grad():
            losses = [mse_loss(model(x), y) for x, y in monitor.batches(val)]
        fabric.print(f"validation loss {torch.stack(losses).mean():.3f}")
        fabric.save("last.ckpt", {"model": model, "optimizer": optimizer})
