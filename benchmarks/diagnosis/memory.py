"""Runs whose memory grows or runs out."""

import functools
import itertools
import logging
from collections import deque

import torch
import torchmetrics

from benchmarks.diagnosis.case import healthy, planted
from benchmarks.diagnosis.kit import MIB, Net, fit, loader, loop


def floats(mib):
    return torch.ones(mib * MIB // 4)


@planted("memory_growth", "forward", words="features", cure="[Cc]lear", growth_mib=480)
def features_are_never_cleared(cured):
    class Keeping(Net):
        def on_train_epoch_end(self):
            if cured:
                self.features.clear()

    model = Keeping(lambda module, *_: module.features.append(floats(4)))
    model.features = []
    fit(model, loader(20), max_epochs=6, log_every_n_steps=5)


@planted("memory_growth", "forward", words="losses", cure="detach|item", growth_mib=480)
def kept_losses_hold_their_graphs(cured):
    def track(module, batch_idx, logits, labels):
        penalty = (logits.mean() * floats(4)).mean()
        module.losses.append(penalty.item() if cured else penalty)

    model = Net(track)
    model.losses = []
    fit(model, loader(120))


@planted(
    "memory_growth",
    "validation",
    words="scores",
    cure="reset",
    growth_mib=480,
    also_true=("validation_heavy",),
)
def validation_metric_is_never_reset(cured):
    class Scored(Net):
        def validation_step(self, batch, batch_idx):
            self.scores.update(floats(40))

        def on_validation_epoch_end(self):
            if cured:
                self.scores.reset()

    model = Scored(gpu_s=0.025)
    model.scores = torchmetrics.CatMetric(nan_strategy="disable")
    fit(model, loader(9), loader(1), max_epochs=12)


@planted("memory_growth", "data", words="worker", cure="cache", growth_mib=560)
def workers_cache_every_sample(cured):
    cache = {}

    def load(index):
        cache[0 if cured else index] = b"x" * MIB

    fit(Net(gpu_s=0.02), loader(140, load, num_workers=2))


@planted("out_of_memory", "validation", cure="[Ss]maller validation")
def validation_compares_all_pairs(cured):
    class Retrieving(Net):
        def validation_step(self, batch, batch_idx):
            # The size is past any address space, so it fails at once and takes nothing from others.
            torch.empty((len(batch[0]),) * 6)  # the cause

    fit(Retrieving(), loader(60), loader(128, batch_size=4 if cured else 512), limit_val_batches=1)


PREDICTIONS = []


@planted("memory_growth", words="PREDICTIONS", cure="[Cc]lear|keep less", growth_mib=480)
def a_global_list_keeps_predictions(cured):
    def keep(*step):
        if cured:
            PREDICTIONS.clear()
        PREDICTIONS.append(floats(4))

    fit(Net(keep), loader(120))


@planted("memory_growth", words="history", cure="detach|item", growth_mib=480)
def a_loops_local_keeps_graphs(cured):
    history = []

    def track(monitor, step, model):
        norm = (model.layers[0].bias.mean() * floats(4)).mean()
        history.append(norm.item() if cured else norm)

    loop(loader(120), track)


@planted("memory_growth", words="total", cure="detach|item", growth_mib=480)
def a_running_total_is_never_detached(cured):
    def add_up(module, batch_idx, logits, labels):
        penalty = (logits.mean() * floats(4)).mean()
        module.total = module.total + (penalty.detach() if cured else penalty)

    model = Net(add_up)
    model.total = 0
    fit(model, loader(120))


@planted("memory_growth", words="cycle", cure="generator", growth_mib=480)
def cycle_saves_every_batch(cured):
    def large_batches():
        for inputs, labels in loader(200):
            yield floats(4)[: inputs.numel()].view_as(inputs), labels

    batches = large_batches() if cured else itertools.cycle(large_batches())
    loop(itertools.islice(batches, 120))


@planted("memory_growth", words="positions", cure="maxsize", growth_mib=480)
def a_function_caches_every_result(cured):
    @functools.lru_cache(maxsize=2 if cured else None)
    def positions(step):
        return floats(4)

    fit(Net(lambda module, batch_idx, *_: positions(batch_idx)), loader(120))


@planted("memory_growth", words="_hooks", cure="once", growth_mib=480)
def a_hook_is_registered_in_every_step(cured):
    def register(module, batch_idx, logits, labels):
        scale = floats(4)
        if not (cured and batch_idx):
            module.layers.register_forward_hook(lambda *_: scale.data_ptr() and None)

    fit(Net(register), loader(120))


@planted("memory_growth", words="buffer", cure="[Cc]lear|keep less", growth_mib=480)
def a_librarys_handler_buffers_records(cured):
    from logging.handlers import MemoryHandler

    log = logging.Logger("activations")
    log.addHandler(MemoryHandler(capacity=10**6))
    logging.root.manager.loggerDict["activations"] = log
    # A number, since small tensors that are kept between large ones can make glibc's heap grow just as fast.
    fit(Net(lambda *_: log.error("%s", floats(4).sum().item() if cured else floats(4))), loader(120))


@healthy
def a_replay_buffer_fills_to_its_bound():
    replay = deque(maxlen=90)
    fit(Net(lambda *_: replay.append(floats(4)), gpu_s=0.02), loader(200))


@healthy
def a_persistent_workers_cache_is_full_after_one_epoch():
    cache = {}

    def load(index):
        cache.setdefault(index, b"x" * MIB)

    fit(Net(gpu_s=0.02), loader(80, load, num_workers=1, persistent_workers=True), max_epochs=4)
