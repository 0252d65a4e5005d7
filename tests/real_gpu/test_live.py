"""`run` and `ask` on a job over NCCL, and a loss that is read from the card."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from lightning_gpustats import watch
from tests.cli.jobs import heartbeat
from tests.helpers import ROOT, python, wait_until
from tests.real_gpu.programs import Layer, gpu_work, rows


def ask(*arguments):
    return python("-m", "lightning_gpustats", "ask", "logs", *arguments, env=os.environ).stdout


@pytest.mark.two_cards
def test_two_ranks_of_an_unchanged_script_answer_while_they_run_and_while_they_hang():
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29612",
    ]
    command = [sys.executable, "-m", "lightning_gpustats", "run", "--log-dir", "logs", "-m", *launcher]
    search_path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    with subprocess.Popen([*command, "-m", __name__], env=os.environ | {"PYTHONPATH": search_path}) as job:
        try:
            wait_until(lambda: heartbeat("logs").get("steps", 0) > 10)
            running = json.loads(ask("--json"))
            trace = json.loads(ask("--trace", "3", "--json"))["trace"]
            Path("hang").touch()
            # Each card first works off what its host has queued.
            wait_until(lambda: ask().count("no progress for") == 2)
            hanging = ask()
        finally:
            for process in (*psutil.Process(job.pid).children(recursive=True), job):
                process.send_signal(signal.SIGKILL)
    assert ([rank["rank"] for rank in running["ranks"]], len(running["gpus"])) == ([0, 1], 2)
    assert all(card["util_pct"] is not None for card in running["gpus"])
    assert [(each["code"], each["rank"]) for each in trace["findings"][:1]] == [("straggler", 1)]
    assert "in wait_for_ever" in hanging


def wait_for_ever():
    time.sleep(600)


def an_unchanged_loop():
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(Layer(10 + 30 * rank, 20).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gpu_work(0.001)
    for batch in rows(100_000):
        if rank and Path("hang").exists():
            wait_for_ever()
        model(batch.cuda()).mean().backward()
        optimizer.step()


class Constant(torch.autograd.Function):
    """Its value is copied, and so does not depend on kernels that compute."""

    @staticmethod
    def forward(context, weight, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clone(), None


@pytest.mark.parametrize("value", [math.nan, 1.0])
def test_the_loss_is_read_from_the_card_without_a_sync(value):
    weight = torch.nn.Parameter(torch.ones((), device="cuda"))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    loss = torch.tensor(value).cuda()
    gpu_work(0.001)
    with watch() as monitor:
        torch.cuda.set_sync_debug_mode("error")
        for _ in monitor.batches(range(120)):
            gpu_work(5)
            Constant.apply(weight, loss).backward()
            optimizer.step()
            time.sleep(0.006)
        torch.cuda.set_sync_debug_mode("default")
    assert ("nan_loss" in [finding.code for finding in monitor.summary.findings]) == math.isnan(value)


if __name__ == "__main__":
    an_unchanged_loop()
