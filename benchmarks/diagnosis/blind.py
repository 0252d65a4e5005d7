"""Twenty causes that users reported in public, rebuilt and labelled by a model that never saw the monitor."""

import contextlib
import csv
import gzip
import logging
import multiprocessing
import pickle
import random
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import Accuracy, F1Score, MetricCollection, Precision, Recall, Specificity

from benchmarks.diagnosis.case import planted
from benchmarks.diagnosis.kit import BATCH, CLASSES, MIB, WIDTH, Net, fit, folder, loader, sample

GPU_S = 0.04
LESS_OFTEN = r"less (often|frequent)|every \w+ (steps|batches)|interval"
ONLY_ONCE = r"\bonce\b|cach(e|ing)|pre-?(compute|build)|re-?use|__init__"


@planted("input_bound", cure=r"(np|numpy|torch)\.(stack|array)|from_numpy|\bstack (them|the)|single .*array")
def blind_tensor_from_a_list_of_arrays(cured):
    """A list of arrays is converted number by number: https://github.com/pytorch/pytorch/issues/13918"""
    clips = [np.random.rand(450, WIDTH).astype(np.float32) for _ in range(20)]

    def collate(pairs):
        arrays, labels = zip(*pairs, strict=True)
        inputs = torch.from_numpy(np.stack(arrays)) if cured else torch.tensor(arrays)  # the cause
        return inputs.mean(1), torch.tensor(labels)

    pairs = [(random.choice(clips), random.randrange(CLASSES)) for _ in range(100 * BATCH)]
    fit(Net(gpu_s=GPU_S), DataLoader(pairs, BATCH, collate_fn=collate))


@planted("input_bound", cure=r"replace(ment|=True)|randint|default_rng|random\.sample|cheaper (draw|sampl)")
def blind_draws_without_replacement(cured):
    """Drawing four rows shuffles the whole buffer: https://github.com/keiohta/tf2rl/issues/126"""
    actions = np.random.randint(CLASSES, size=450_000)

    class Replay(IterableDataset):
        def __iter__(self):
            for _ in range(100):
                rows = np.random.choice(len(actions), BATCH, replace=cured)  # the cause
                yield torch.randn(BATCH, WIDTH), torch.from_numpy(actions[rows])

    fit(Net(gpu_s=GPU_S), DataLoader(Replay(), batch_size=None))


@planted("input_bound", cure=ONLY_ONCE)
def blind_resampler_is_rebuilt_for_each_clip(cured):
    """Each clip computes the same sinc filter anew: https://github.com/lhotse-speech/lhotse/pull/657"""

    def design_filter(phases=400, taps=900):
        times = np.arange(taps) - taps / 2 - np.arange(phases)[:, None] / phases
        return (np.sinc(times) * np.cos(times * np.pi / taps) ** 2).astype(np.float32)  # the cause

    kept, frames = design_filter(), np.random.rand(900).astype(np.float32)

    def resample(index):
        weights = kept if cured else design_filter()  # the cause
        return weights @ frames

    fit(Net(gpu_s=GPU_S), loader(100, resample, num_workers=1))


@planted("input_bound", cure=r"buffer|shuffl")
def blind_shuffle_buffer_fills_each_epoch(cured):
    """No batch leaves until a big buffer is full: https://github.com/activeloopai/deeplake/issues/1760"""
    buffer_size = 4 if cured else 1000  # the cause

    def download():
        for _ in range(25 * BATCH):
            time.sleep(0.008)  # the cause
            yield sample()

    class Shuffled(IterableDataset):
        def __iter__(self):
            buffer = []
            for record in download():  # the cause
                buffer.append(record)
                if len(buffer) >= buffer_size:
                    yield buffer.pop(random.randrange(len(buffer)))
            random.shuffle(buffer)
            yield from buffer

    batches = DataLoader(Shuffled(), BATCH, num_workers=1, persistent_workers=True)
    fit(Net(gpu_s=GPU_S), batches, max_epochs=4)


@planted("host_work", cure=r"lazy|f-string|format|isEnabledFor|%s|(remove|drop|guard).*(log|print|debug)")
def blind_silent_debug_line_formats_tensors(cured):
    """Tensors become text that no one logs: https://github.com/NVIDIA-NeMo/Emerging-Optimizers/pull/255"""
    log = logging.getLogger("scales")
    log.setLevel(logging.WARNING)
    scales = torch.rand(4, 512)

    def trace(module, batch_idx, logits, labels):
        for layer, scale in enumerate(scales):
            if cured:
                log.debug("scale[%s]: %s", layer, scale)
            else:
                log.debug(f"scale[{layer}]: {scale}")  # the cause

    fit(Net(trace, GPU_S), loader(100))


@planted("slow_module", cure=r"mask|ignore_index|only .*(tokens|positions|rows)|fewer (tokens|positions)")
def blind_head_scores_unmasked_tokens(cured):
    """Most logits are made to be ignored by the loss: https://github.com/facebookresearch/pytext/pull/957"""

    class MaskedModel(Net):
        def __init__(self):
            super().__init__(gpu_s=GPU_S)
            self.decoder = nn.Linear(WIDTH, 4000)

        def training_step(self, batch, batch_idx):
            hidden = batch[0].repeat(128, 1)
            masked = torch.rand(len(hidden)) < 0.15
            words = torch.randint(4000, masked.shape).masked_fill(~masked, -100)
            if cured:
                hidden, words = hidden[masked], words[masked]
            scores = self.decoder(hidden)  # the cause
            word_loss = nn.functional.cross_entropy(scores, words)  # the cause
            return super().training_step(batch, batch_idx) + word_loss

    fit(MaskedModel(), loader(100))


@planted("slowdown", cure=r"denormal|subnormal")
def blind_weights_decay_into_denormals(cured):
    """A CPU is slow on numbers very close to zero: https://github.com/pytorch/pytorch/issues/4737"""
    torch.set_flush_denormal(cured)

    class Decayed(Net):
        def __init__(self):
            super().__init__(gpu_s=0.02)
            hidden = nn.Linear(1024, 1536)
            self.layers = nn.Sequential(nn.Linear(WIDTH, 1024), hidden, nn.ReLU(), nn.Linear(1536, CLASSES))
            with torch.no_grad():  # As after long training: most units are dead, and decay has shrunk them.
                hidden.weight[128:] *= 1e-34
                hidden.bias[128:] = -1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, weight_decay=10)

    fit(Decayed(), loader(110))


@planted("callback_heavy", cure=LESS_OFTEN + r"|background|thread|nvml|(turn|switch).* off|remove|disable")
def blind_shells_out_for_gpu_memory(cured):
    """Each step waits for nvidia-smi: https://github.com/Lightning-AI/pytorch-lightning/issues/189"""
    query = ["sh", "-c", "sleep 0.03; echo 1024"]

    class MemoryLogger(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            used = subprocess.run(query, capture_output=True, check=True).stdout  # the cause
            module.log("gpu_mib", float(used))

    fit(Net(gpu_s=GPU_S), loader(100), callbacks=[] if cured else [MemoryLogger()])


@planted("slowdown", cure=r"append|only the new|incremental|re-?writ")
def blind_log_file_is_rewritten(cured):
    """Each save writes all earlier rows: https://github.com/Lightning-AI/pytorch-lightning/issues/17725"""
    rows = []

    class WeightTable(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            rows.append(module.layers[0].weight[:, :2].flatten().tolist())
            with open(folder() / "weights.csv", "a" if cured else "w", newline="") as file:  # the cause
                csv.writer(file).writerows(rows[-1:] if cured else rows)  # the cause

    fit(Net(gpu_s=GPU_S), loader(100), callbacks=[WeightTable()])


@planted("metrics_heavy", cure=r"\bupdate\b|compute.groups")
def blind_collection_is_called_not_updated(cured):
    """Only update() lets metrics share their work: https://github.com/Lightning-AI/torchmetrics/issues/1083"""
    model = Net(gpu_s=GPU_S)
    model.scores = MetricCollection(
        {
            f"{kind.__name__}_{average}": kind("multiclass", num_classes=CLASSES, average=average)
            for kind in (Accuracy, Precision, Recall, F1Score, Specificity)
            for average in ("macro", "weighted", "none")
        }
    )
    guesses, truth = torch.randint(CLASSES, (2, BATCH, 16, 16))

    def score_pixels(module, batch_idx, logits, labels):
        if cured:
            module.scores.update(guesses, truth)
        else:
            module.scores(guesses, truth)  # the cause

    model.extra = score_pixels
    fit(model, loader(100))


@planted("validation_heavy", cure=r"batch.size|(larger|bigger) (\w+ )?batch")
def blind_validates_one_sample_at_a_time(cured):
    """Validation is left at a batch of one: https://github.com/deepset-ai/FARM/issues/604"""
    held_out = loader(10, batch_size=40 if cured else 1)
    fit(Net(gpu_s=GPU_S), loader(50), held_out, max_epochs=2)


@planted("checkpoint_heavy", cure=r"compress|gzip")
def blind_checkpoints_are_gzipped(cured):
    """Weights that hardly shrink are compressed: https://github.com/ray-project/ray/pull/25177"""

    class Archive(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            with open(path, "wb") if cured else gzip.open(path, "wb") as file:  # the cause
                torch.save(checkpoint, file)  # the cause

    model = Net(gpu_s=GPU_S)
    model.table = nn.Embedding(60_000, WIDTH)
    saving = {"enable_checkpointing": True, "plugins": [Archive()]}
    fit(model, loader(25), callbacks=[ModelCheckpoint(folder())], max_epochs=4, **saving)


@planted("slow_start", cure=r"hyper-?param|hparams|ignore=")
def blind_dataset_is_saved_as_a_hyperparameter(cured):
    """Every sample is written to hparams.yaml: https://github.com/CUNY-CL/yoyodyne/issues/32"""

    class Tagger(Net):
        def __init__(self, sentences, dropout=0.1):
            super().__init__(gpu_s=GPU_S)
            self.save_hyperparameters(ignore=["sentences"] if cured else [])  # the cause

    fit(Tagger(np.random.randint(30_000, size=(2600, 20)).tolist()), loader(100))


@planted("gil_contention", cure=r"\b(sub|multi)?process")
def blind_async_save_pickles_in_a_thread(cured):
    """A background save holds the interpreter's lock: https://github.com/pytorch/pytorch/pull/147039"""
    Background = multiprocessing.get_context("fork").Process if cured else threading.Thread
    plan = [SimpleNamespace(name=f"shard.{n}", offsets=(n, 0)) for n in range(40_000)]
    saves = []

    def save(weights):
        planned_at = time.monotonic() + 2.1  # Fixed in time, so that a save ends within its epoch on any CPU.
        while time.monotonic() < planned_at:
            pickle.dumps(plan)  # the cause
        torch.save(weights, folder() / "weights.pt")

    class AsyncSaver(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            weights = {name: value.clone() for name, value in module.state_dict().items()}
            saves.append(Background(target=save, args=(weights,)))  # the cause
            saves[-1].start()

        def on_train_epoch_end(self, trainer, module):
            saves[-1].join()

    fit(Net(gpu_s=GPU_S), loader(50), callbacks=[AsyncSaver()], max_epochs=2)


@planted("communication_bound", cure=r"no_sync|sync_grad|accumulate_grad_batches|sync\w* only|skip.*sync")
def blind_accumulation_syncs_every_batch(cured):
    """Gradients cross the network long before the update: https://github.com/pytorch/pytorch/issues/43201"""

    def slow_network(group, bucket):
        time.sleep(0.03)
        return allreduce_hook(group, bucket)

    class Accumulating(Net):
        def __init__(self):
            super().__init__(gpu_s=0.045)
            self.automatic_optimization = False

        def on_train_start(self):
            self.trainer.model.register_comm_hook(None, slow_network)

        def training_step(self, batch, batch_idx):
            updates = batch_idx % 20 == 19
            with self.trainer.model.no_sync() if cured and not updates else contextlib.nullcontext():
                self.manual_backward(super().training_step(batch, batch_idx) / 20)  # the cause
            if updates:
                self.optimizers().step()
                self.optimizers().zero_grad()

    fit(Accumulating(), loader(100), ranks=2)


@planted("memory_growth", cure=r"bound|limit|maxsize|back.?pressure|backlog|\bcap\b", growth_mib=520)
def blind_uploads_queue_without_a_limit(cured):
    """Work is queued faster than a thread stores it: https://github.com/voxel51/fiftyone/pull/6361"""
    uploader, slots = ThreadPoolExecutor(1), threading.Semaphore(2)

    def upload(images):
        time.sleep(0.2)
        slots.release()

    class Previews(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if cured and not slots.acquire(blocking=False):
                return
            uploader.submit(upload, np.ones(6 * MIB, np.uint8))  # the cause

    fit(Net(gpu_s=GPU_S), loader(120), callbacks=[Previews()])
    uploader.shutdown(cancel_futures=True)


@planted("memory_growth", cure=r"numpy|arrow|copy.on.(write|read|access)|shared.memory|mmap", growth_mib=540)
def blind_worker_copies_the_list_it_reads(cured):
    """Reference counts unshare a forked list's pages: https://github.com/pytorch/pytorch/pull/191555"""
    steps, lines_per_sample, line_bytes = 112, 625, 2000
    count = steps * BATCH * lines_per_sample
    texts = (b"x" * line_bytes for _ in range(count))
    lines = np.ones((count, line_bytes), np.uint8) if cured else list(texts)  # the cause

    def read_document(index):
        return sum(map(len, lines[index * lines_per_sample : (index + 1) * lines_per_sample]))  # the cause

    fit(Net(gpu_s=GPU_S), loader(steps, read_document, num_workers=1))


@planted("open_files", cure=r"clone|copy|tolist|sharing.strategy|file_system")
def blind_kept_batches_hold_descriptors(cured):
    """Each kept tensor from a worker holds a file open: https://github.com/pytorch/pytorch/issues/11201"""
    usual_limit = 1024
    resource.setrlimit(resource.RLIMIT_NOFILE, (usual_limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    seen = []

    class Recorder(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            seen.append([part.clone() for part in batch] if cured else batch)  # the cause

    def with_ids(pairs):
        return *torch.utils.data.default_collate(pairs), torch.arange(BATCH), torch.ones(BATCH)

    fit(Net(gpu_s=GPU_S), loader(150, num_workers=1, collate_fn=with_ids), callbacks=[Recorder()])


SCORER = """
import sys
for line in sys.stdin:
    print("warning: slow path".ljust(550), file=sys.stderr, flush=True)
    print(1.0, flush=True)
"""


@planted("hang", cure=r"stderr|\bpipes?\b|drain|DEVNULL")
def blind_helper_fills_an_unread_pipe(cured):
    """A helper blocks on output that no one reads: https://github.com/PrimeIntellect-ai/prime-rl/pull/549"""
    command = [sys.executable, "-c", SCORER]
    talk = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with open(folder() / "scorer.txt", "w") as log:
        scorer = subprocess.Popen(command, stderr=log if cured else subprocess.PIPE, **talk)  # the cause

    def reward(module, batch_idx, logits, labels):
        print(labels.tolist(), file=scorer.stdin, flush=True)
        module.log("reward", float(scorer.stdout.readline()))  # the cause

    with scorer:
        fit(Net(reward, GPU_S), loader(125), hang_after_s=3)


@planted("hang", cure=r"spawn|fork|num_workers ?= ?0|worker_init_fn|(open|create).* in (each|the) worker")
def blind_forked_worker_lacks_the_io_thread(cured):
    """A fork copies a store but not its thread: https://github.com/czbiohub-sf/iohub/issues/416"""
    store = ThreadPoolExecutor(1)

    def read_chunk(index):
        return store.submit(bytes, 1024).result()  # the cause

    read_chunk(0)  # Reading the metadata starts the store's thread.
    held_out = loader(5, read_chunk, num_workers=0 if cured else 1)
    fit(Net(gpu_s=GPU_S), loader(105), held_out, hang_after_s=3)
