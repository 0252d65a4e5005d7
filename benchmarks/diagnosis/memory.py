"""Runs whose memory grows or runs out."""

import torch
import torchmetrics

from benchmarks.diagnosis.case import planted
from benchmarks.diagnosis.kit import MIB, Net, fit, loader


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


@planted("memory_growth", "validation", words="scores", cure="reset", growth_mib=480)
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
