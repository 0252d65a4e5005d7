"""Healthy runs, of shapes that could be taken for trouble."""

import random
import time

import torch
import torchmetrics
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from benchmarks.diagnosis.case import healthy
from benchmarks.diagnosis.kit import CLASSES, Net, OnGpu, compute, fit, folder, loader, loop, simulated_gpu
from benchmarks.diagnosis.memory import floats


@healthy
def convolutions_on_the_cpu():
    model = Net(gpu_s=0)
    image = nn.Unflatten(1, (1, 8, 8)), nn.Upsample(scale_factor=5), nn.Conv2d(1, 48, 3)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, CLASSES)
    model.layers = nn.Sequential(*image, nn.ReLU(), nn.Conv2d(48, 48, 3), *head)
    fit(model, loader(120))


@healthy
def short_epochs():
    fit(Net(gpu_s=0.02), loader(4), max_epochs=25)


@healthy
def varying_lengths():
    fit(Net(lambda *_: compute(random.lognormvariate(-4.6, 0.8)), gpu_s=0.003), loader(150))


@healthy
def lengths_in_sorted_buckets():
    fit(Net(lambda module, batch_idx, *_: compute(0.001 * (batch_idx % 25)), gpu_s=0.004), loader(150))


@healthy
def bursty_but_hidden_loader():
    train = loader(130, lambda index: time.sleep(0.25 * (index % 60 == 59)), num_workers=2, prefetch_factor=8)
    fit(Net(gpu_s=0.04), train)


@healthy
def progress_bar_and_checkpoints():
    callbacks = [ModelCheckpoint(monitor="val_loss", save_last=True), LearningRateMonitor()]
    options = {"enable_progress_bar": True, "enable_checkpointing": True, "num_sanity_val_steps": 2}
    logger = TensorBoardLogger(folder())
    fit(Net(gpu_s=0.06), loader(40), loader(3), callbacks, logger=logger, max_epochs=3, **options)


@healthy
def outputs_cleared_each_epoch():
    class Keeping(Net):
        def on_train_epoch_end(self):
            self.outputs.clear()

    model = Keeping(lambda module, *_: module.outputs.append(floats(6)))
    model.outputs = []
    fit(model, loader(60), max_epochs=2)


@healthy
def cache_that_fills_early():
    cache = {}
    fit(Net(lambda module, batch_idx, *_: cache.update({batch_idx % 20: floats(16)})), loader(120))


@healthy
def even_ranks():
    fit(Net(gpu_s=0.025), loader(40), loader(3), ranks=2, max_epochs=2)


@healthy
def compile_that_settles():
    attend = torch.compile(lambda tokens: (tokens @ tokens.T).softmax(-1), backend="eager")
    fit(Net(lambda *_: attend(torch.randn(random.randint(8, 64), 16))), loader(140))


@healthy
def cheap_metric_logged_each_step():
    def score(module, batch_idx, logits, labels):
        module.accuracy(logits, labels)
        module.log("accuracy", module.accuracy, on_epoch=True)

    model = Net(score, gpu_s=0.02)
    model.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
    fit(model, loader(50), max_epochs=2)


@healthy
def accumulation_and_clipping():
    fit(Net(gpu_s=0.008), loader(240), accumulate_grad_batches=4, gradient_clip_val=1.0)


@healthy
def validation_longer_than_the_hang_limit():
    fit(Net(gpu_s=0.04), loader(240), loader(18), hang_after_s=0.5)


@healthy
def watched_loop_with_one_save():
    def save(monitor, step, model):
        if step == 100:
            with monitor.phase("checkpoint"):
                torch.save(model.state_dict(), folder() / "weights.pt")

    loop(loader(130, num_workers=1), save, gpu_s=0.04)


@healthy
def simulated_gpu_hides_its_loader():
    fit(OnGpu(simulated_gpu(97)), loader(120, lambda index: time.sleep(0.002)), accelerator="cuda")


@healthy
def backbone_is_unfrozen_halfway():
    def unfreeze(module, batch_idx, logits, labels):
        module.layers[0].requires_grad_(batch_idx >= 100)
        compute(0.02 * (batch_idx > 100))

    fit(Net(unfreeze, gpu_s=0.01), loader(200))
