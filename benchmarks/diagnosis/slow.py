"""Runs that lose time in one process."""

import copy
import gc
import io
import os
import re
import threading
import time

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from benchmarks.diagnosis.case import planted
from benchmarks.diagnosis.kit import (
    CLASSES,
    Net,
    OnGpu,
    fit,
    folder,
    jpeg,
    loader,
    loop,
    sample,
    simulated_gpu,
)

LESS_OFTEN = "less often|every|interval"


@planted("input_bound", "data", cure="num_workers")
def jpeg_decode_without_workers(cured):
    photo = jpeg(512)

    def load(index):
        image = Image.open(io.BytesIO(photo)).convert("RGB")  # the cause
        return np.asarray(image.crop((0, 0, 32, 32))) / 255

    fit(Net(gpu_s=0.025), loader(70, load, num_workers=2 if cured else 0))


@planted("input_bound", "data", cure="num_workers")
def bucket_reads_in_too_few_workers(cured):
    def load(index):
        time.sleep(0.01)  # the cause

    fit(Net(), loader(80, load, num_workers=5 if cured else 1))


@planted("input_bound", "data", cure="cheaper|num_workers|cache")
def python_tokenizer_in_workers(cured):
    text = "the quick brown fox, it jumps. " * 14_000

    def load(index):
        if not cured:  # The twin reads tokens that were made beforehand.
            return [hash(word) % 5000 for word in re.findall(r"\w+", text)]  # the cause

    fit(Net(), loader(70, load, num_workers=2))


@planted("input_bound", "data", cure="persistent_workers", words="persistent_workers")
def workers_reopen_an_archive_each_epoch(cured):
    def open_archive(worker):
        time.sleep(0.25)

    train = loader(10, num_workers=2, worker_init_fn=open_archive, persistent_workers=cured)
    fit(Net(gpu_s=0.02), train, max_epochs=8)


@planted("input_bound", "data", cure="num_workers", words=r"\(now 0\)")
def second_of_two_loaders(cured):
    class Paired(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["labelled"], batch_idx)

    def load(index):
        time.sleep(0.006)  # the cause

    unlabelled = loader(80, load, num_workers=3 if cured else 0)
    fit(Paired(gpu_s=0.03), {"labelled": loader(80, num_workers=1), "unlabelled": unlabelled})


@planted("input_bound", "data", cure="one thread", words="threads")
def workers_each_run_a_pool_of_threads(cured):
    def set_threads(worker):
        torch.set_num_threads(1 if cured else 8 * os.cpu_count())

    def load(index):
        image = torch.empty(3, 224, 224)
        for _ in range(90):
            image.fill_(0.5)  # the cause

    fit(Net(gpu_s=0.02), loader(70, load, num_workers=2, worker_init_fn=set_threads))


@planted("input_bound", "data", cure="shards", words="One of its 4 workers")
def stream_of_one_shard_for_four_workers(cured):
    class Stream(IterableDataset):
        def __iter__(self):
            shards = 4 if cured else 1
            for _ in range(get_worker_info().id, shards, 4):
                for _ in range(320 // shards):
                    time.sleep(0.01)  # the cause
                    yield sample()

    fit(Net(gpu_s=0.02), DataLoader(Stream(), 4, num_workers=4))


@planted("input_bound", "data", cure="fewer and larger", words="handing batches over")
def batch_of_many_small_tensors(cured):
    def collate(samples):
        time.sleep(0.03)
        boxes = torch.rand(40, 4)
        return [*default_collate(samples), boxes if cured else [box.clone() for box in boxes]]

    fit(Net(gpu_s=0.025), loader(70, num_workers=3, collate_fn=collate))


@planted("input_bound", "data", cure="num_workers")
def few_steps_of_many_batches(cured):
    def load(index):
        time.sleep(0.004)  # the cause

    fit(Net(gpu_s=0.018), loader(120, load, num_workers=2 if cured else 0), accumulate_grad_batches=12)


@planted("input_bound", "data", cure="num_workers")
def watched_loop_reads_a_slow_disk(cured):
    def load(index):
        time.sleep(0.005)  # the cause

    loop(loader(80, load, num_workers=3 if cured else 0))


@planted("input_bound", "data", cure="num_workers")
def simulated_gpu_starved(cured):
    def load(index):
        time.sleep(0.01)  # the cause

    model = OnGpu(simulated_gpu(95 if cured else 45))
    fit(model, loader(70, load, num_workers=4 if cured else 0), accelerator="cuda")


@planted("transfer_bound", "transfer", cure="pin_memory|smaller")
def simulated_gpu_large_copies(cured):
    class Copying(OnGpu):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            self.gpu.wait()
            time.sleep(0.002 if cured else 0.018)
            return batch

    fit(Copying(simulated_gpu(90 if cured else 55)), loader(80), accelerator="cuda")


@planted("gpu_underused", "forward", cure="replace (the loop|it) by operations")
def simulated_gpu_behind_a_python_loop(cured):
    def unroll(module, batch_idx, logits, labels):
        for _ in range(1 if cured else 2500):  # the cause
            logits = logits.detach().tanh() * 0.9  # the cause

    model = OnGpu(simulated_gpu(85 if cured else 12), unroll, kernels_s=0.002)
    fit(model, loader(280), accelerator="cuda", log_every_n_steps=10)


@planted("validation_heavy", "validation", cure=LESS_OFTEN)
def validates_every_ten_steps(cured):
    fit(Net(), loader(100), loader(12), val_check_interval=100 if cured else 10)


@planted("validation_heavy", "validation", cure="persistent_workers", words="persistent_workers")
def validation_restarts_its_workers(cured):
    def open_archive(worker):
        time.sleep(0.25)

    val = loader(1, num_workers=1, worker_init_fn=open_archive, persistent_workers=cured)
    fit(Net(gpu_s=0.02), loader(112), val, val_check_interval=16)


@planted("validation_heavy", "validation", cure=LESS_OFTEN)
def watched_loop_samples_text_too_often(cured):
    def generate(monitor, step, model):
        if step % (100 if cured else 10) == 9:
            with monitor.phase("validation"):
                time.sleep(0.15)  # the cause

    loop(loader(100), generate)


@planted("checkpoint_heavy", "checkpoint", cure=LESS_OFTEN)
def checkpoints_to_a_network_disk(cured):
    class NetworkDisk(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            super().save_checkpoint(*args, **kwargs)
            time.sleep(0.09)  # the cause

    saver = ModelCheckpoint(every_n_train_steps=60 if cured else 5)
    fit(Net(), callbacks=[saver], plugins=[NetworkDisk()], enable_checkpointing=True)


@planted("checkpoint_heavy", "checkpoint", cure=LESS_OFTEN)
def watched_loop_saves_every_other_step(cured):
    def save(monitor, step, model):
        if step % (50 if cured else 2) == 1:
            with monitor.phase("checkpoint"):
                np.savez_compressed(folder() / "weights", np.random.rand(100_000))  # the cause

    loop(loader(80), save)


@planted("callback_heavy", "other", cure=LESS_OFTEN, words="Spectra")
def callback_takes_singular_values(cured):
    class Spectra(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if not cured or batch_idx % 40 == 0:
                torch.linalg.svd(torch.randn(320, 320))  # the cause

    fit(Net(), loader(80), callbacks=[Spectra()])


@planted("callback_heavy", "other", cure=LESS_OFTEN)
def hook_copies_a_teacher_each_step(cured):
    teacher = nn.Sequential(*(nn.Linear(32, 32) for _ in range(90)))

    class Distilled(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if not cured or batch_idx % 40 == 0:
                copy.deepcopy(teacher)  # the cause

    fit(Distilled(), loader(80))


@planted("callback_heavy", "other", cure="log_every_n_steps")
def remote_logger_each_step(cured):
    class Remote(CSVLogger):
        def log_metrics(self, metrics, step=None):
            time.sleep(0.012)  # the cause

    fit(Net(), loader(80), logger=Remote(folder()), log_every_n_steps=40 if cured else 1)


@planted("callback_heavy", "other", cure="epoch")
def remote_logger_at_short_epochs_ends(cured):
    class Remote(CSVLogger):
        def log_metrics(self, metrics, step=None):
            time.sleep(0.06)  # the cause

    def log(module, batch_idx, logits, labels):
        module.log("confidence", logits.max(), on_step=False, on_epoch=True)

    fit(Net(log), loader(50 if cured else 4), logger=Remote(folder()), max_epochs=2 if cured else 25)


@planted("slow_start", "warmup", cure="once|cache|start")
def builds_an_index_at_the_start(cured):
    class Indexed(Net):
        def on_train_start(self):
            time.sleep(0.1 if cured else 5.3)  # the cause

    fit(Indexed(), loader(70))


@planted("garbage_collection", "other", cure="gc.collect")
def collects_garbage_in_a_hook(cured):
    class Tidy(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if not cured and batch_idx % 16 == 0:
                gc.collect()  # the cause

    fit(Tidy(), loader(80))


@planted("garbage_collection", "forward", cure="gc.freeze")
def automatic_collections_walk_annotations(cured):
    annotations = [{"box": [index, index]} for index in range(100_000)]
    if cured:
        gc.freeze()
        gc.set_threshold(100_000)

    def match_boxes(module, batch_idx, logits, labels):
        return [[box] for box in annotations[:70_000]]

    fit(Net(match_boxes, gpu_s=0.008), loader(70))


@planted("recompiling", "forward", cure="tensor|dynamic", words="warm_up")
def compiled_function_reads_a_changing_name(cured):
    torch._dynamo.config.cache_size_limit = 1000

    @torch.compile(backend="aot_eager")
    def warm_up(logits, stage):
        return logits.softmax(-1) * (stage if cured else float(stage))

    def scale(module, batch_idx, logits, labels):
        warm_up(logits, torch.tensor(batch_idx // 3) if cured else str(batch_idx // 3))

    fit(Net(scale), loader(80))


@planted("recompiling", "forward", cure="pad|dynamic", words="attend")
def compiled_for_each_sequence_length(cured):
    torch._dynamo.config.cache_size_limit = 1000

    @torch.compile(backend="aot_eager", dynamic=cured)
    def attend(tokens):
        return (tokens @ tokens.T).softmax(-1) @ tokens

    fit(Net(lambda module, batch_idx, *_: attend(torch.randn(20 + batch_idx // 2, 16))), loader(80))


@planted("metrics_heavy", "forward", cure="epoch|less often", words="AUROC|auroc")
def auroc_computed_each_step(cured):
    def score(module, batch_idx, logits, labels):
        module.auroc.update(logits.detach().softmax(-1).repeat(100, 1), labels.repeat(100))
        if not cured or module.trainer.is_last_batch:
            module.log("auroc", module.auroc.compute())  # the cause

    model = Net(score)
    model.auroc = torchmetrics.AUROC("multiclass", num_classes=CLASSES)
    fit(model, loader(80))


@planted("metrics_heavy", "other", cure="thresholds|less often", words="AveragePrecision|precision")
def logged_metric_is_slow_at_epochs_end(cured):
    def score(module, batch_idx, logits, labels):
        if not cured or module.current_epoch == 13:
            module.precision.update(torch.rand(30, 400), torch.randint(2, (30, 400)))
            module.log("precision", module.precision, on_step=False, on_epoch=True)

    model = Net(score)
    model.precision = torchmetrics.AveragePrecision("multilabel", num_labels=400)
    fit(model, loader(7), max_epochs=14, enable_progress_bar=True)


@planted("debug_mode", cure="anomaly", words="anomaly")
def anomaly_detection_left_on(cured):
    model = Net(gpu_s=0.004)
    model.layers.extend(layer for _ in range(12) for layer in (nn.Linear(CLASSES, CLASSES), nn.Tanh()))
    fit(model, loader(80), detect_anomaly=not cured)


@planted("debug_mode", cure="profiler", words="profiler")
def profiler_left_on(cured):
    def format_prompts(*_):  # cProfile's cost is for each call.
        return [" ".join((str(index), "?")).strip().lower() for index in range(15_000)]

    fit(Net(format_prompts, gpu_s=0.004), loader(100), profiler=None if cured else "advanced")


@planted("slowdown", "forward", cure="grow|line|keep")
def history_is_summed_again_each_step(cured):
    history = []

    def track(module, batch_idx, logits, labels):
        history.extend(logits.detach().flatten()[:30])
        recent = history[-30:] if cured else history
        module.log("mean_logit", sum(recent) / len(recent))  # the cause

    fit(Net(track, gpu_s=0.005), loader(220))


@planted("slowdown", "data", cure="data|disk|num_workers|line")
def later_shards_are_on_cold_storage(cured):
    def load(index):
        if index > 400 and not cured:
            time.sleep(0.005)  # the cause

    fit(Net(gpu_s=0.008), loader(200, load))


@planted("stalls", "data", cure="prefetch|disk|storage|background|line")
def next_shard_is_downloaded_in_line(cured):
    def load(index):
        if index % 160 == 159:
            time.sleep(0.45)  # the cause

    options = {"num_workers": 4, "prefetch_factor": 40} if cured else {}
    fit(Net(), loader(170, load, **options))


@planted("host_work", "other", cure="background|less often|thread|line")
def watched_loop_uploads_now_and_then(cured):
    def upload(monitor, step, model):
        if step % 45 == 44 and not cured:
            time.sleep(0.6)  # the cause

    loop(loader(150), upload)


@planted("input_bound", "data", cure="cheaper")
def augmentation_where_torch_uses_every_core(cured):
    """More workers would only take the cores from forward and backward."""

    def load(index):
        if not cured:
            sum(number * number for number in range(90_000))  # the cause

    def multiply(module, batch_idx, logits, labels):
        for _ in range(4 * os.cpu_count()):
            square @ square

    square = torch.randn(600, 600)
    torch.set_num_threads(os.cpu_count())
    fit(Net(multiply, gpu_s=0), loader(70, load))


@planted("gil_contention", words="poller", cure="process|sleep")
def thread_polls_without_sleeping(cured):
    def poll():
        while not cured:  # the cause
            pass  # the cause

    threading.Thread(target=poll, name="poller", daemon=True).start()
    fit(Net(), loader(56))
