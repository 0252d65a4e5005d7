"""Real training jobs in processes of their own, to be looked at from outside."""

import contextlib
import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch

from lightning_gpustats import watch
from lightning_gpustats._cli.main import main
from tests.helpers import loader, wait_until


def command(capsys, *arguments):
    """The exit code, stdout and stderr."""
    capsys.readouterr()
    code = main([str(argument) for argument in arguments])
    return code, *capsys.readouterr()


def train(folder, stuck_at=None, **options):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch(log_dir=folder, **options) as monitor:
        batches = monitor.batches(loader(100_000))
        len(batches)
        for step, batch in enumerate(batches):
            model(batch).sum().backward()
            optimizer.step()
            time.sleep(0.005)
            if step == 10:
                with monitor.phase("checkpoint"):
                    torch.save(model.state_dict(), f"{folder}-weights.pt")
            if step == stuck_at:
                time.sleep(600)  # stuck


def heartbeat(folder):
    with contextlib.suppress(FileNotFoundError):
        return json.loads(Path(folder, "gpustats.heartbeat").read_text())
    return {}


@contextlib.contextmanager
def job(folder, after_steps=30, **options):
    process = multiprocessing.get_context("fork").Process(target=train, args=(folder,), kwargs=options)
    process.start()
    try:
        wait_until(lambda: heartbeat(folder).get("steps", 0) >= after_steps or not process.is_alive())
        yield process
    finally:
        if process.is_alive():
            os.kill(process.pid, signal.SIGKILL)
        process.join()
