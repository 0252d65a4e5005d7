"""Counts the gate's false alarms and misses on short real runs: `python -m benchmarks.gate`.

Each round makes three groups of runs, in turns, each run in a process of its own: a baseline, an equal
candidate, and a candidate whose every step takes 15% longer. The gate judges them with and without repeats.
With --waiting, a step mostly sleeps, as the host does beside a busy GPU.
"""

import argparse
import contextlib
import io
import json
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

from lightning_gpustats import watch
from lightning_gpustats._cli.main import main

SLOWDOWNS = {"baseline": 0.0, "equal": 0.0, "slower": 0.15}
REPEATS = 3
STEPS = 120
WAIT_S = 0.005
LIMITS_PCT = (10, 5)


def train(folder: Path, slowdown: float, is_waiting: bool) -> None:
    width = 8 if is_waiting else 256
    model = torch.nn.Sequential(
        torch.nn.Linear(width, 4 * width), torch.nn.GELU(), torch.nn.Linear(4 * width, width)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader([torch.randn(192, width)] * STEPS, batch_size=None)
    with contextlib.redirect_stdout(io.StringIO()), watch(log_dir=str(folder)) as monitor:
        for batch in monitor.batches(loader):
            began = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            if is_waiting:
                time.sleep(WAIT_S)
            ended = time.perf_counter()
            while time.perf_counter() < ended + slowdown * (ended - began):
                pass


def make_round(folder: Path, is_waiting: bool) -> None:
    for repeat in range(REPEATS):
        for group, slowdown in SLOWDOWNS.items():
            arguments = (folder / group / str(repeat), slowdown, is_waiting)
            process = multiprocessing.get_context("fork").Process(target=train, args=arguments)
            process.start()
            process.join()
            assert process.exitcode == 0


def judge(folder: Path, group: str, repeats: int, limit_pct: int) -> dict:
    baseline, candidate = (
        [str(folder / side / str(n)) for n in range(repeats)] for side in ("baseline", group)
    )
    arguments = ["--baseline", *baseline, "--candidate", *candidate, "--fail-above", str(limit_pct), "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
        main(["compare", *arguments])
    return json.loads(printed.getvalue())


def show(rounds: list[Path]) -> None:
    print("| runs a side | limit | false alarms | misses | the same by the limit alone | median noise |")
    print("|---|---|---|---|---|---|")
    for repeats in (1, REPEATS):
        for limit_pct in LIMITS_PCT:
            equal, slower = (
                [judge(each, group, repeats, limit_pct) for each in rounds] for group in ("equal", "slower")
            )
            alarms = sum(not result["gate"]["passed"] for result in equal)
            misses = sum(result["gate"]["passed"] for result in slower)
            bare_alarms = sum(result["whole_run"]["change_pct"] > limit_pct for result in equal)
            bare_misses = sum(result["whole_run"]["change_pct"] <= limit_pct for result in slower)
            noise_pct = statistics.median(result["noise"]["pct"] for result in equal)
            counts = (
                f"{alarms} of {len(rounds)} | {misses} of {len(rounds)} | {bare_alarms} and {bare_misses}"
            )
            print(f"| {repeats} | {limit_pct}% | {counts} | {noise_pct:.1f}% |")
    changes = [judge(each, "equal", 1, 0)["whole_run"]["change_pct"] for each in rounds]
    print(f"\nSingle equal runs differed by {min(changes):+.1f}% to {max(changes):+.1f}%.")


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--keep", metavar="FOLDER", help="keep the runs here, and use those that it has")
    parser.add_argument("--waiting", action="store_true", help="steps that sleep, in place of computing")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("lightning_gpustats").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        # One run here imports what they all need, so that the forked ones start at once.
        train(Path(scratch, "first"), 0.0, options.waiting)
        rounds = [Path(options.keep or scratch, str(number)) for number in range(options.rounds)]
        for folder in rounds:
            if not folder.exists():
                make_round(folder, options.waiting)
        show(rounds)
    print(f"The load was {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores.")


if __name__ == "__main__":
    run()
