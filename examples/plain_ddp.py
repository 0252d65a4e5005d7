"""Plain DistributedDataParallel, watched: `torchrun --nproc-per-node 2 examples/plain_ddp.py`."""

import os

import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_gpustats import watch

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
model = DistributedDataParallel(torch.nn.Linear(32, 1).to(device))
optimizer = torch.optim.AdamW(model.parameters())
rows = TensorDataset(torch.randn(3200, 32), torch.randn(3200, 1))
loader = DataLoader(rows, 16, sampler=DistributedSampler(rows))

with watch(loggers=[lambda values, step: print(step, values)], log_dir="logs") as monitor:
    for x, y in monitor.batches(loader):
        with monitor.phase("transfer"):
            x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
dist.destroy_process_group()
