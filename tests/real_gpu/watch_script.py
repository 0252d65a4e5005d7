"""Prints, for each phase of a plain loop, what `watch` measured and what waiting for the GPU measures."""

import json
import sys
import time

import torch

from lightning_gpustats import watch

STEPS, WIDTH = 20, int(sys.argv[1])


def main():
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(8))).to("cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    batch = torch.randn(2 * WIDTH, WIDTH).to("cuda")

    def step(after):
        loss = model(batch).square().mean()
        after("forward")
        loss.backward()
        after("backward")
        optimizer.step()
        after("optimizer")
        optimizer.zero_grad()

    with watch(report=False) as monitor:
        for _ in monitor.batches([batch] * STEPS):
            step(lambda phase: None)
        torch.cuda.synchronize()
    waited_ms, since = dict.fromkeys(("forward", "backward", "optimizer"), 0.0), time.perf_counter()

    def wait(phase):
        nonlocal since
        torch.cuda.synchronize()
        before, since = since, time.perf_counter()
        waited_ms[phase] += 1000 * (since - before) / STEPS

    for _ in range(STEPS):
        step(wait)
    ours = monitor.summary.rank_zero.phases_ms
    print(json.dumps({phase: (ours[phase], ms) for phase, ms in waited_ms.items()}))


if __name__ == "__main__":
    main()
