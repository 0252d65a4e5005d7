"""Two real ranks over gloo that wait for each other, and runs that hang."""

import queue
import threading
import time

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from benchmarks.diagnosis.case import planted
from benchmarks.diagnosis.kit import Net, compute, fit, loader, loop

HANG_AFTER_S = 1.5


def rank():
    return torch.distributed.get_rank()


@planted("straggler", "data", rank=1, cure="disk")
def one_rank_has_a_slow_disk(cured):
    def load(index):
        if rank() == 1 and not cured:
            time.sleep(0.005)  # the cause

    fit(Net(), loader(75, load), ranks=2)


@planted("straggler", "backward", rank=0, cure="GPU|card|rank")
def one_rank_is_slow_in_backward(cured):
    def slow_kernel(gradient):
        time.sleep(0.025 if rank() == 0 and not cured else 0.002)  # the cause

    fit(Net(lambda module, batch_idx, logits, _: logits.register_hook(slow_kernel)), loader(75), ranks=2)


@planted("straggler", "other", rank=0, cure="rank|less often")
def rank_zero_uploads_at_each_epochs_end(cured):
    class Uploading(Net):
        def on_train_epoch_end(self):
            if rank() == 0 and not cured:
                time.sleep(0.25)  # the cause

    fit(Uploading(), loader(12), ranks=2, max_epochs=7)


@planted("straggler", "validation", rank=1, cure="rank")
def one_rank_validates_from_a_slow_disk(cured):
    def load(index):
        if rank() == 1 and not cured:
            time.sleep(0.05)  # the cause

    fit(Net(gpu_s=0.02), loader(20), loader(2, load), ranks=2, max_epochs=4)


@planted("communication_bound", "backward", cure="accumulat")
def slow_network(cured):
    def far(group, bucket):
        arrival = torch.futures.Future()  # A sleep in `then` may run inside this rank's backward.
        allreduce_hook(group, bucket).then(
            lambda done: threading.Timer(0.02, arrival.set_result, [done.value()]).start()
        )
        return arrival

    class Networked(Net):
        def on_train_start(self):
            self.trainer.strategy.model.register_comm_hook(None, far)

    fit(Networked(), loader(88), ranks=2, accumulate_grad_batches=8 if cured else 1)


@planted("uneven_ranks", "backward", cure="length")
def ranks_draw_different_lengths(cured):
    def attend(module, batch_idx, logits, labels):
        is_long = (batch_idx + (0 if cured else rank())) % 2
        compute(0.035 if is_long else 0.002)

    fit(Net(attend, gpu_s=0.004), loader(80), ranks=2)


@planted("metrics_heavy", "forward", cure="sync_dist|epoch", words="sync_dist")
def syncs_many_logged_values_each_step(cured):
    def log(module, batch_idx, logits, labels):
        for index in range(6):
            module.log(f"logit{index}", logits[0, index], sync_dist=not cured)  # the cause

    def over_a_network(*args, all_reduce=torch.distributed.all_reduce, **kwargs):
        time.sleep(0.003)  # the cause
        return all_reduce(*args, **kwargs)

    torch.distributed.all_reduce = over_a_network
    fit(Net(log), loader(65), ranks=2)


@planted("hang", "forward")
def step_waits_on_an_empty_queue(cured):
    rewards = queue.Queue()
    for reward in range(60 if cured else 30):
        rewards.put(reward)

    def take_reward(module, batch_idx, logits, labels):
        rewards.get()  # the cause

    fit(Net(take_reward), loader(60), hang_after_s=HANG_AFTER_S)


@planted("hang", "data", words="worker")
def worker_reads_a_dead_mount(cured):
    def load(index):
        if index == 130 and not cured:
            time.sleep(600)  # the cause

    fit(Net(), loader(60, load, num_workers=2), hang_after_s=HANG_AFTER_S)


@planted("hang", "forward", rank=0)
def rank_zero_takes_a_lock_twice(cured):
    lock = threading.RLock() if cured else threading.Lock()

    def record(module, batch_idx, logits, labels):
        if rank() == 0 and batch_idx in (20, 30):
            lock.acquire()  # the cause

    fit(Net(record), loader(60), ranks=2, hang_after_s=HANG_AFTER_S)


@planted("hang", words="(?s)(?=.*37)(?=.*44)", cure="same number")
def ranks_have_different_numbers_of_batches(cured):
    class Sharded(Net):
        def train_dataloader(self):
            return loader(44 if rank() and not cured else 37)

        def on_train_epoch_end(self):
            self.trainer.strategy.barrier()

    fit(Sharded(), False, ranks=2, max_epochs=2, hang_after_s=HANG_AFTER_S)


@planted("hang", "forward", words="collective|sync_dist", cure="every rank|all ranks|sync_dist")
def only_rank_zero_logs_with_sync_dist(cured):
    def log(module, batch_idx, logits, labels):
        if batch_idx == 30 and (cured or rank() == 0):
            module.log("peak", logits.max(), sync_dist=True)  # the cause

    fit(Net(log), loader(60), ranks=2, hang_after_s=HANG_AFTER_S)


@planted("hang", "other")
def watched_loop_waits_for_a_dead_uploader(cured):
    def wait_for_upload(monitor, step, model):
        if step == 30:
            threading.Event().wait(0.01 if cured else None)  # the cause

    loop(loader(60), wait_for_upload, hang_after_s=HANG_AFTER_S)
