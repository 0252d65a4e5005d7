"""Causes that users reported in public. The rules have been corrected against these."""

import gc
import io
import itertools
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics.classification import MulticlassAccuracy

from benchmarks.diagnosis.case import planted
from benchmarks.diagnosis.kit import BATCH, CLASSES, MIB, WIDTH, Net, fit, folder, jpeg, loader, loop, sample

VOCABULARY = 1000
LESS_OFTEN = r"less often|less frequent|fewer|frequency|interval|every[ _](n|few|\d+)"


class TextNet(Net):
    """A one-layer transformer that classifies the first token."""

    def __init__(self):
        super().__init__(gpu_s=0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=256, batch_first=True)

    def training_step(self, batch, batch_idx):
        tokens = self.embedding(batch["input_ids"])
        hidden = self.encoder(tokens, src_key_padding_mask=batch["attention_mask"] == 0)
        return super().training_step((hidden[:, 0], batch["labels"]), batch_idx)


def text_batch(lengths, padded_to):
    mask = (torch.arange(padded_to) < torch.tensor(lengths)[:, None]).long()
    return {
        "input_ids": torch.randint(1, VOCABULARY, mask.shape) * mask,
        "attention_mask": mask,
        "labels": torch.randint(CLASSES, (len(lengths),)),
    }


def decode(photo):
    return Image.open(io.BytesIO(photo)).resize((32, 32))


@planted("input_bound", cure=r"\bnpy\b|mmap|memmap|memory.map|uncompress|decompress|pre-?(process|compute)")
def compressed_volume(cured):
    """A whole scan is unzipped to get one slice: https://github.com/MIC-DKFZ/nnUNet/issues/566"""
    scan = np.random.randint(0, 500, (36, 128, 128), np.int16)
    np.savez_compressed(folder() / "scan.npz", scan=scan)
    np.save(folder() / "scan.npy", scan)

    def read_slice(index):
        if cured:
            volume = np.load(folder() / "scan.npy", mmap_mode="r")
        else:
            volume = np.load(folder() / "scan.npz")["scan"]  # the cause
        return volume[index % len(volume)].astype(np.float32)

    fit(Net(), loader(load=read_slice))


@planted("input_bound", cure=r"persistent.workers|keep.{0,30}workers")
def cache_dies_with_workers(cured):
    """Each epoch's new workers start with an empty cache: https://github.com/pytorch/pytorch/pull/35795"""
    photo = jpeg(800)
    cache = {}

    def read_photo(index):
        if index not in cache:
            cache[index] = decode(photo)  # the cause

    fit(Net(), loader(12, read_photo, num_workers=1, persistent_workers=cured), max_epochs=8)


@planted("callback_heavy", cure=rf"log_every_n_steps|{LESS_OFTEN}")
def remote_logger(cured):
    """Each row waits for a far server: https://github.com/Lightning-AI/pytorch-lightning/issues/2003"""

    class RemoteLogger(CSVLogger):
        def log_metrics(self, metrics, step=None):
            time.sleep(0.03)  # the cause
            super().log_metrics(metrics, step)

    fit(Net(), logger=RemoteLogger(folder()), log_every_n_steps=50 if cured else 1)


@planted("host_work", cure=rf"log_freq|{LESS_OFTEN}")
def gradient_histograms(cured):
    """Tensor hooks bin every gradient at every step: https://github.com/wandb/wandb/issues/1819"""
    model = Net()
    model.layers = nn.Sequential(nn.Linear(WIDTH, 1200), nn.Linear(1200, 1200), nn.Linear(1200, CLASSES))
    log_freq = 1000 if cured else 1
    histograms = {}

    def record(gradient):
        if model.global_step % log_freq == 0:
            values = gradient.flatten().numpy()
            histograms[gradient.shape] = np.histogram(values[np.isfinite(values)], bins=64)  # the cause

    for parameter in model.parameters():
        parameter.register_hook(record)
    fit(model)


@planted("validation_heavy", cure=rf"val_check_interval|check_val_every|{LESS_OFTEN}")
def validation_interval_is_an_int(cured):
    """1 means each batch, 1.0 each epoch: https://github.com/Lightning-AI/pytorch-lightning/issues/9435"""
    fit(Net(), val=loader(3), val_check_interval=1.0 if cured else 1)


@planted("checkpoint_heavy", cure=r"frozen|trainable|requires_grad|on_save_checkpoint|save less|smaller")
def frozen_encoder_is_saved(cured):
    """Each checkpoint of a small head carries a big encoder: https://github.com/kaiko-ai/eva/issues/723"""

    class Probe(Net):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Embedding.from_pretrained(torch.ones(350_000, WIDTH), freeze=True)

        def forward(self, inputs):
            return super().forward(inputs + self.encoder(inputs.argmax(1)))

        def on_save_checkpoint(self, checkpoint):
            if cured:
                del checkpoint["state_dict"]["encoder.weight"]

    saver = ModelCheckpoint(folder() / "checkpoints")
    fit(Probe(), loader(5), callbacks=[saver], enable_checkpointing=True, max_epochs=20)


@planted("slow_start", cure=r"skip|sampler|stateful|fast.forward|resum")
def resume_replays_the_data(cured):
    """Resuming loads old batches to drop them: https://github.com/huggingface/transformers/issues/21934"""
    photo = jpeg(256)
    seen, left = 700, 100
    photos = loader(seen + left, lambda index: decode(photo))

    def remaining_batches():
        if cured:
            unseen = range(seen * BATCH, len(photos.dataset))
            yield from DataLoader(photos.dataset, BATCH, sampler=unseen)
        else:
            yield from itertools.islice(photos, seen, None)  # the cause

    loop(remaining_batches())


@planted("garbage_collection", cure=r"gc\.collect|collect.{0,40}(less often|every)")
def collects_to_save_memory(cured):
    """A full collection is forced as steps end: https://github.com/huggingface/peft/pull/2894"""

    def tidy(monitor, step, model):
        # The report collects at every step, which would make this run too long.
        if not cured and step % 4 == 0:
            gc.collect()  # the cause

    loop(loader(), tidy)


@planted("recompiling", cure=r"(as|to|in|into|pass|use|make it) a (\S+ )?tensor|torch\.tensor|as tensors")
def scheduled_float(cured):
    """Compiled code is tied to a float that changes: https://github.com/pytorch/pytorch/issues/149406"""

    @torch.compile(backend="aot_eager")
    def decay(weight, rate, strength):
        weight.add_(weight, alpha=-rate * strength)

    def decay_weights(monitor, step, model):
        rate = 0.01 * 0.99 ** (step // 2)
        weight = model.layers[0].weight.detach()
        decay(weight, torch.tensor(rate) if cured else rate, 0.1)  # the cause

    with torch._dynamo.config.patch(recompile_limit=256):
        loop(loader(), decay_weights)


@planted("metrics_heavy", cure=r"micro|num_classes|number of classes|confusion|cheaper|simpler")
def accuracy_over_a_vocabulary(cured):
    """Accuracy fills a classes-squared table: https://github.com/Lightning-AI/torchmetrics/issues/1279"""
    words = 2500

    def score(module, batch_idx, logits, labels):
        guesses = logits.argmax(1)
        if cured:
            module.log("accuracy", (guesses == labels).float().mean())
        else:
            module.log("accuracy", module.accuracy(guesses, labels))  # the cause

    model = Net(score)
    model.layers[-1] = nn.Linear(128, words)
    model.accuracy = MulticlassAccuracy(words)
    fit(model)


@planted("gil_contention", cure=r"sleep|block|spin|busy|poll")
def producer_spins_on_a_full_queue(cured):
    """A feeding thread retries without a pause: https://github.com/ray-project/ray/pull/16162"""
    steps = 130  # Each may wait 170 ms for the GIL, and a case has 40 s.
    ready = queue.Queue(maxsize=8)
    finished = threading.Event()

    def produce():
        for batch in loader(steps):
            while ready.full() and not finished.is_set():  # the cause
                if cured:
                    time.sleep(0.001)
            ready.put(batch)
        finished.set()

    model = Net(gpu_s=0.005)
    model.layers = nn.Sequential(nn.Linear(WIDTH, 512), nn.Linear(512, 512), nn.Linear(512, CLASSES))
    threading.Thread(target=produce, daemon=True).start()
    try:
        fit(model, (ready.get() for _ in range(steps)))
    finally:
        finished.set()


@planted("debug_mode", cure=r"anomaly")
def anomaly_detection_left_on(cured):
    """A debugging switch stays on: https://github.com/Lightning-AI/pytorch-lightning/issues/17359"""
    model = Net(gpu_s=0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(16)]
    model.layers = nn.Sequential(*blocks, nn.Linear(WIDTH, CLASSES))
    fit(model, detect_anomaly=not cured)


@planted("slow_module", cure=r"sparse")
def dense_embedding_gradient(cured):
    """A few lookups get a gradient as big as the table: https://github.com/pytorch/pytorch/issues/5309"""

    class Lookup(Net):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(250_000, WIDTH, sparse=cured)

        def forward(self, inputs):
            ids = torch.randint(self.words.num_embeddings, (len(inputs),))
            return super().forward(inputs + self.words(ids))

    fit(Lookup())


@planted("padding_heavy", cure=r"longest|dynamic|max_length|per.batch|each batch")
def padded_to_the_model_limit(cured):
    """Short sentences fill the model's whole window: https://github.com/QData/TextAttack/issues/737"""
    lengths = random.Random(0).choices(range(12, 60), k=100 * BATCH)

    def collate(lengths):
        return text_batch(lengths, padded_to=max(lengths) if cured else 256)

    fit(TextNet(), DataLoader(lengths, BATCH, collate_fn=collate))


@planted("stalls", cure=r"prefetch|background|ahead|overlap")
def next_shard_is_fetched_late(cured):
    """No shard is read ahead: https://github.com/aditya-grover/climate-learn/issues/92"""
    shards = 6

    def download():
        time.sleep(0.6)  # the cause
        return [sample() for _ in range(35 * BATCH)]

    class Shards(IterableDataset):
        def __iter__(self):
            if cured:
                with ThreadPoolExecutor(1) as pool:
                    for shard in [pool.submit(download) for _ in range(shards)]:
                        yield from shard.result()
            else:
                for _ in range(shards):
                    yield from download()

    fit(Net(), DataLoader(Shards(), BATCH))


@planted("slowdown", cure=r"hook")
def hooks_pile_up(cured):
    """Hooks that grab features are never taken off: https://github.com/greentfrapp/lucent/issues/45"""
    features = {}

    def grab(layer, inputs, output):
        features[layer] = nn.functional.normalize(output.detach())  # the cause

    class Inspected(Net):
        def forward(self, inputs):
            handles = [layer.register_forward_hook(grab) for layer in self.layers]
            logits = super().forward(inputs)
            if cured:
                for handle in handles:
                    handle.remove()
            return logits

    fit(Inspected(gpu_s=0.002), loader(450))


@planted("memory_growth", cure=r"cycle|iter\(|restart.{0,30}(loader|iterator)", words="cycle", growth_mib=600)
def cycled_loader(cured):
    """An endless loader remembers every batch it gave: https://github.com/pytorch/pytorch/issues/23900"""

    def restarting(batches):
        while True:
            yield from batches

    unlabelled = DataLoader(range(1000), collate_fn=lambda indices: torch.ones(MIB))
    endless = restarting(unlabelled) if cured else itertools.cycle(unlabelled)

    def look_at_unlabelled(module, batch_idx, logits, labels):
        module.log("brightness", next(endless).mean())

    fit(Net(look_at_unlabelled), loader(150))


@planted("memory_growth", cure=r"clone|\bcopy|\bview", words="first_tokens", growth_mib=600)
def slice_holds_its_tensor(cured):
    """One kept token pins its whole sequence: https://github.com/ViCCo-Group/thingsvision/pull/150"""

    def keep_first_token(module, batch_idx, logits, labels):
        hidden = logits.detach()[:, :1, None] + torch.ones(1024, 256)
        first = hidden[:, 0]
        module.first_tokens.append(first.clone() if cured else first)

    model = Net(keep_first_token)
    model.first_tokens = []
    fit(model, loader(150))


@planted("memory_growth", cure=r"detach|\.item\(|float\(|no_grad", words="running_error", growth_mib=600)
def running_total_keeps_graphs(cured):
    """A sum kept for display holds each step's graph: https://github.com/jostmey/NakedAttention/issues/1"""
    decoder = torch.randn(CLASSES, 512 * 512)

    def add_error(module, batch_idx, logits, labels):
        error = (logits @ decoder).square().mean()
        module.running_error += error.detach() if cured else error

    model = Net(add_error)
    model.running_error = 0
    fit(model, loader(150))


@planted("uneven_ranks", cure=r"balanc|bucket|(group|sort).{0,30}length|(similar|same|equal).{0,20}length")
def ranks_draw_unlike_lengths(cured):
    """Ranks wait for whichever drew long texts: https://github.com/lightseekorg/TorchSpec/issues/13"""
    steps = 100
    shuffler = random.Random(0)
    pairs = [shuffler.sample([24, 288], 2) for _ in range(steps)]
    lengths = [length for pair in pairs for length in pair]
    if cured:
        lengths.sort()

    class Sharded(TextNet):
        def train_dataloader(self):
            own = lengths[self.global_rank :: 2]
            return DataLoader(own, None, collate_fn=lambda length: text_batch([length] * BATCH, length))

    fit(Sharded(), False, ranks=2)
