"""Asks torch what it sees, in a child process: a hung CUDA call keeps the GIL, so a thread will not do."""

import multiprocessing
import os
import sys
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from lightning_gpustats._private_api import cpython
from lightning_gpustats._records.gpu import CudaDevice

IMPORT_TIMEOUT_S = 120.0
CUDA_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class TorchFacts:
    version: str | None = None
    cuda: str | None = None
    rocm: str | None = None
    architectures: tuple[str, ...] = ()
    device_count: int = 0
    devices: tuple[CudaDevice, ...] = ()
    error: str | None = None


class TorchProbe:
    """The child process that asks torch. Start it before any thread, since it may fork."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._answers, sender = context.Pipe(duplex=False)
        self._child = context.Process(target=_ask, args=(sender,), daemon=True)  # type: ignore[attr-defined]
        self._child.start()
        sender.close()

    def result(self) -> TorchFacts:
        """Blocks, within the two timeouts."""
        facts = TorchFacts()
        try:
            for what, timeout_s in (("importing torch", IMPORT_TIMEOUT_S), ("CUDA", CUDA_TIMEOUT_S)):
                if not self._answers.poll(timeout_s):
                    return replace(facts, error=f"{what} gave no answer in {timeout_s:g} s")
                facts = self._answers.recv()
                if facts.error:
                    break
        except (EOFError, OSError):
            return replace(facts, error="the process that asked torch has crashed")
        finally:
            self._answers.close()
            self._child.kill()
            self._child.join(1)
            cpython.abandon(self._child)  # One that is stuck in the kernel cannot be killed.
        return facts


def _ask(answers: Connection) -> None:
    # A stuck child must not hold open the pipe that we print to.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    facts = TorchFacts()
    try:
        import torch

        from lightning_gpustats._core import cuda

        facts = TorchFacts(str(torch.__version__), torch.version.cuda, torch.version.hip)
        answers.send(facts)
        if facts.cuda or facts.rocm:
            torch.cuda.init()
            count = torch.cuda.device_count()
            devices = (cuda.describe(torch.device("cuda", index)) for index in range(count))
            facts = replace(
                facts,
                architectures=tuple(torch.cuda.get_arch_list()),
                device_count=count,
                devices=tuple(filter(None, devices)),
            )
    except Exception as error:  # noqa: BLE001  (Whatever torch raises is the answer.)
        facts = replace(facts, error=" ".join(str(error).split())[:300] or type(error).__name__)
    answers.send(facts)
