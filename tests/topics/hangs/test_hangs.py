"""The hang watch, with its real thread on the real clock. A planted hang lasts until it has been reported."""

import contextlib
import json
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_gpustats import GPUStatsMonitor, watch
from lightning_gpustats._outputs import files
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics.hangs import grouping, patience, stillness
from lightning_gpustats._topics.hangs.standstill import Standstill
from tests.helpers import Fit, Model, loader, trainer_with, wait_until
from tests.judging import judge
from tests.planted import Images, assert_names, line_of

pytestmark = pytest.mark.slow

WATCH = {"hang_after_s": 1.5}
FORK = {"strategy": "ddp_fork", "devices": 2}


def hang_on_disk():
    """The file as it stood in the hang is kept, for the test to read afterwards."""
    for path in Path("logs").rglob("gpustats.json"):
        if (content := path.read_text()) and json.loads(content)["verdict"] == "hang":
            Path(f"hung-{os.getpid()}").write_text(content)
            os.replace(f"hung-{os.getpid()}", "hung.json")
    return Path("hung.json").exists()


class Stuck(Model):
    rank, step, then = 0, 60, staticmethod(lambda: None)

    def loss(self, batch):
        if (self.global_rank, self.global_step) == (self.rank, self.step):
            self.stand()
            self.then()
        return super().loss(batch)

    def stand(self):
        give_up_at = time.monotonic() + 60
        while time.monotonic() < give_up_at:
            time.sleep(0.5)  # stuck
            if hang_on_disk():
                return


def hang_lines(said):
    return [line for line in said if "progress" in line]


def test_a_hang_is_told_once_and_saved_and_gives_way_to_stalls(said):
    run = Fit(Stuck(), loader(70), monitor=WATCH, enable_progress_bar=True)
    hung = files.read("hung.json")
    (finding,) = hung.findings
    assert (hung.status, finding.step, finding.phase, finding.rank) == ("running", 60, "forward", None)
    assert assert_names(finding.where, Stuck, "stuck").share is None
    assert [place.function for place in hung.hang.groups[0].stack[:3]] == ["stand", "loss", "training_step"]
    warning, resumed = hang_lines(said)
    assert "at step 60 (a step takes" in warning
    assert f"{Path(__file__).name}:{line_of(Stuck, 'stuck')} in stand" in warning
    assert "progress has resumed" in resumed
    assert (run.summary.hang, [past.step for past in run.summary.past_hangs]) == (None, [60])
    assert "stalls" in run.codes


@pytest.mark.parametrize("before_the_limit", [False, True])
def test_ctrl_c_during_a_hang_ends_with_the_hang(monkeypatch, before_the_limit):
    def interrupt():
        raise KeyboardInterrupt

    model = Stuck()
    model.then = interrupt
    if before_the_limit:
        monkeypatch.setattr(stillness, "INTERRUPTED_AFTER_S", 1.0)
        model.stand = lambda: time.sleep(2.5)
    handler = signal.getsignal(signal.SIGINT)
    monitor = Fit(None, loader(1), monitor={} if before_the_limit else WATCH).monitor
    try:
        Fit(model, loader(70), monitor=monitor)
    except SystemExit:  # Lightning 2.2 swallows Ctrl-C, and later ones exit.
        pass
    finally:
        signal.signal(signal.SIGINT, handler)
    assert monitor.summary.status == "interrupted"
    assert [finding.code for finding in monitor.summary.findings] == ["hang", "unsaved_progress"]


def test_ctrl_c_in_a_slow_hook_at_the_end_of_an_epoch_is_no_hang(monkeypatch):
    class Plotting(Callback):
        def on_train_epoch_end(self, *args):
            time.sleep(2.5)
            raise KeyboardInterrupt

    monkeypatch.setattr(stillness, "INTERRUPTED_AFTER_S", 1.0)
    handler, monitor = signal.getsignal(signal.SIGINT), GPUStatsMonitor()
    try:
        with contextlib.suppress(SystemExit):
            Fit(Model(), loader(70), Plotting(), monitor=monitor)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert monitor.summary.status == "interrupted"
    assert "hang" not in [finding.code for finding in monitor.summary.findings]


def test_a_long_validation_that_moves_is_no_hang(said):
    Fit(Model(validation=50), loader(5), val=loader(50), monitor=WATCH)
    assert hang_lines(said) == []


def test_the_limit_is_learnt_and_first_times_get_longer(monkeypatch, said):
    class Pausing(Callback):
        def on_fit_start(self, *args):
            time.sleep(2.5)

        def on_validation_start(self, trainer, module):
            time.sleep(2.5 * (trainer.current_epoch == 0))

        def on_train_epoch_end(self, trainer, module):
            time.sleep([1.6, 3][trainer.current_epoch])  # The second is within ten times the first.

    monkeypatch.setattr(patience, "LEAST_S", 2.0)
    Fit(Model(), loader(10), Pausing(), val=loader(1), max_epochs=2)
    assert hang_lines(said) == []
    model = Stuck()
    model.step = 8
    assert "stalls" in Fit(model, loader(10)).codes


def test_zero_turns_the_watch_off(monkeypatch, said):
    monkeypatch.setattr(patience, "LEAST_S", 0.3)
    Fit(Model(at={8: lambda: time.sleep(1.5)}), loader(10), monitor={"hang_after_s": 0})
    assert hang_lines(said) == []


class SlowLayer(torch.nn.Identity):
    def forward(self, batch):
        time.sleep(0.047)


def evaluate(module, batches=35):
    """For twice the limit, with no mark."""
    with torch.no_grad():
        for batch in loader(batches):
            module(batch)
            time.sleep(0.047)


def test_an_evaluation_inside_a_hook_is_no_hang(said):
    class Evaluating(Model):
        def on_train_epoch_end(self):
            evaluate(SlowLayer())

    Fit(Evaluating(), loader(5), monitor=WATCH)
    assert hang_lines(said) == []


@pytest.mark.parametrize(
    ("layer", "limit_s"),
    [(SlowLayer(), 1.5), pytest.param(torch.nn.Linear(2, 1), 9, marks=pytest.mark.slow)],
    ids=["long calls", "calls too brief for a tick to meet"],
)
def test_an_evaluation_in_an_unnamed_part_of_a_loop_is_no_hang(said, layer, limit_s):
    with watch(hang_after_s=limit_s) as monitor:
        list(monitor.batches(range(5)))
        evaluate(layer, int(25 * limit_s))
    assert hang_lines(said) == []


class Blocking(Images):
    def __getitem__(self, index):
        while index == 20 and not hang_on_disk():
            time.sleep(1)  # blocked
        return super().__getitem__(index)


def test_a_stuck_worker_has_its_line():
    Fit(Model(), DataLoader(Blocking(25, 0), num_workers=2), monitor=WATCH)
    hung = files.read("hung.json")
    assert assert_names(hung.findings[0].where, Blocking, "blocked").workers == 1
    assert (hung.findings[0].phase, hung.hang.groups[0].doing) == ("data", "waiting for a DataLoader worker")


class Spinning(Images):
    def __getitem__(self, index):
        while index == 20 and not hang_on_disk():
            sum(range(100_000))
        return super().__getitem__(index)


def test_a_worker_that_spins_is_not_said_to_wait():
    Fit(Model(), DataLoader(Spinning(25, 0), num_workers=1), monitor=WATCH)
    assert "a loop at that line that never ends" in files.read("hung.json").findings[0].advice


class Shards(IterableDataset):
    def __iter__(self):
        for index in range(30 if get_worker_info().id else 4):
            yield Blocking(30, 0)[index]


def test_a_worker_whose_shard_has_run_out_is_not_dead():
    Fit(Model(), DataLoader(Shards(), num_workers=2), monitor=WATCH)
    assert_names(files.read("hung.json").findings[0].where, Blocking, "blocked")


class Dying(Images):
    def __getitem__(self, index):
        if index == 20:
            time.sleep(0.5)  # Its earlier batches are taken first.
            os._exit(0)
        return super().__getitem__(index)


def test_a_dead_worker_is_said_to_be_dead(said):
    run = Fit(Model(), DataLoader(Dying(25, 0), num_workers=1), monitor=WATCH, raises=RuntimeError)
    assert "a DataLoader worker has died" in hang_lines(said)[0]
    assert run.codes[0] == "hang"


def stop_when_reported():
    """In a rank that will never come back."""
    threading.Thread(target=lambda: (wait_until(hang_on_disk), os._exit(1)), daemon=True).start()


@pytest.mark.parametrize("rank", [0, 1])
def test_the_odd_rank_is_named_and_the_other_waits(rank):
    model = Stuck()
    model.rank, model.step = rank, 8
    run = Fit(model, loader(30), monitor=WATCH, **FORK)
    hung = files.read("hung.json")
    assert assert_names(hung.findings[0].where, Stuck, "stuck").rank == hung.findings[0].rank == rank
    assert [(group.ranks, group.phase, group.doing) for group in hung.hang.groups] == [
        (str(rank), "forward", ""),
        (str(1 - rank), "backward", "waiting for other ranks"),
    ]
    assert_names(run.finding("stalls").where, Stuck, "stuck")


def hang_of(model, data):
    Fit(model, data, monitor=WATCH, raises=Exception, **FORK)
    return files.read("hung.json").findings[0]


def test_a_collective_that_the_other_rank_skipped():
    class Lonely(Model):
        def loss(self, batch):
            if (self.global_rank, self.global_step) == (1, 8):
                stop_when_reported()
                self.log("rare", 1.0, sync_dist=True)  # alone
            return super().loss(batch)

    finding = hang_of(Lonely(), loader(30))
    assert "Rank 1 is in a collective that the others skipped" in finding.evidence
    assert assert_names(finding.where, Lonely, "alone").rank == finding.rank == 1


def test_a_rank_that_skipped_a_backward_is_named():
    def train(fabric):
        model = torch.nn.Linear(2, 1)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
        stop_when_reported()
        with watch(fabric, log_dir="logs", **WATCH) as monitor:
            for index, batch in enumerate(monitor.batches(loader(100))):
                if (fabric.global_rank, index) != (1, 70):
                    fabric.backward(model(batch).sum())
                    optimizer.step()
            time.sleep(60)  # Gloo would raise at a barrier, where NCCL hangs.

    with pytest.raises(torch.multiprocessing.ProcessExitedException):
        Fabric(accelerator="cpu", **FORK).launch(train)
    (finding,) = files.read("hung.json").findings
    assert (finding.rank, "99 backward passes in 100 batches" in finding.evidence) == (1, True)
    assert "barrier" not in finding.advice


def test_the_limit_comes_before_the_process_groups_timeout():
    model = Stuck()
    model.rank, model.step = 1, 8
    strategy = DDPStrategy(start_method="fork", timeout=timedelta(seconds=8))
    with contextlib.suppress(torch.multiprocessing.ProcessRaisedException):
        Fit(model, loader(30), strategy=strategy, devices=2)
    assert files.read("hung.json").findings[0].rank == 1


@pytest.mark.parametrize("sized", [True, False])
def test_ranks_with_different_numbers_of_batches(sized):
    class Lopsided(Model):
        def train_dataloader(self):
            stop_when_reported()
            batches = [torch.ones(4, 2)] * (10 + 5 * self.global_rank)
            return DataLoader(batches, None) if sized else iter(batches)

        def on_train_epoch_end(self):
            time.sleep(60)  # Gloo would raise for the mismatch, where NCCL hangs.

    with pytest.raises(torch.multiprocessing.ProcessExitedException):
        trainer_with(GPUStatsMonitor(**WATCH), use_distributed_sampler=False, **FORK).fit(Lopsided())
    evidence = files.read("hung.json").findings[0].evidence
    assert f"different numbers of batches: 10 on rank 0; {15 if sized else 11} on rank 1" in evidence


def test_a_rank_that_has_gone_silent():
    class Frozen(Model):
        def loss(self, batch):
            if self.global_step == 8 and self.global_rank:
                Path("frozen").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGSTOP)
            return super().loss(batch)

    def thaw():
        wait_until(hang_on_disk)
        os.kill(int(Path("frozen").read_text()), signal.SIGCONT)

    (thawing := threading.Thread(target=thaw)).start()
    Fit(Frozen(), loader(30), monitor=WATCH, **FORK)
    thawing.join()
    (finding,) = files.read("hung.json").findings
    assert finding.rank == 1
    assert "Rank 1 has gone silent" in finding.evidence


def test_where_rank_zero_and_its_store_are_gone_each_rank_speaks_for_itself(monkeypatch):
    class Frozen(Model):
        def loss(self, batch):
            if self.global_step == 8 and not self.global_rank:
                Path("frozen").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGSTOP)
            return super().loss(batch)

    def note(line):
        if "no progress" in line:
            Path("said").write_text(line)
            os.kill(int(Path("frozen").read_text()), signal.SIGCONT)

    monkeypatch.setattr("lightning_gpustats._util.console.warn", note)
    Fit(Frozen(), loader(30), monitor=WATCH, **FORK)
    assert "lightning-gpustats (rank 1): no progress" in Path("said").read_text()


def test_a_dead_worker_comes_before_ranks_that_differ_in_length():
    ranks = {
        0: Standstill(61, 60, "data", worker_died=True, batches=9),
        1: Standstill(61, 60, "backward/wait", batches=10),
    }
    (finding,) = judge(Summary(1, "fit", "running", 5, 70.0, {}, hang=grouping.as_hang(ranks))).findings
    assert "a DataLoader worker has died" in finding.evidence
