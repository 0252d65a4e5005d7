"""The calls for which a cure is known: on real stacks, in the rules, and in whole fits."""

import csv
import gzip
import io
import json
import os
import random
import sys
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from lightning_gpustats._core.sampling import known_calls
from lightning_gpustats._core.sampling.bursts import FASTEST_S, Bursts
from lightning_gpustats._records import stacks
from lightning_gpustats._records.loading import Loader
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.stacks import Hotspot
from lightning_gpustats._util import frames
from lightning_gpustats._util.background import BackgroundLoop
from tests.helpers import Fit, Model, loader
from tests.judging import judge

NUMBERS = numpy.random.default_rng(0).random((300, 300))
ROWS = NUMBERS[:40].tolist()
TEXT = json.dumps(ROWS)
ZIPPED = gzip.compress(TEXT.encode() * 4)


def as_png():
    file = io.BytesIO()
    Image.fromarray((NUMBERS * 255).astype("uint8")).resize((900, 900)).save(file, "PNG")
    return file.getvalue()


PNG = as_png()


def write_zipped(file):
    with gzip.open(file, "wb") as zipped:
        zipped.write(NUMBERS.tobytes())


def zip_to_a_slow_disk():
    reading, writing = os.pipe()
    slow_reader = threading.Timer(0.2, lambda: pipe.read())
    with open(reading, "rb") as pipe:
        slow_reader.start()
        with open(writing, "wb") as file, gzip.open(file, "wb", compresslevel=0) as zipped:
            zipped.write(NUMBERS.tobytes())
        slow_reader.join()


def shares_of_calls(work):
    """Samples a real thread, as the sampler does."""

    def train():
        while not is_done.is_set():
            work()

    def count(look, seconds, samples):
        seen[known_calls.call_at(frames.blame(look.stack), look.stack)] += samples

    seen, is_done = Counter(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        bursts = Bursts(pool.submit(threading.get_ident).result(), None, count, BackgroundLoop("", None))
        training = pool.submit(train)
        try:
            while seen.total() < 50 and not training.done():
                bursts.take_one(FASTEST_S)
        finally:
            is_done.set()
        training.result()
    return Counter({call: samples / seen.total() for call, samples in seen.items()})


KNOWN = {
    "gzip.open": (stacks.COMPRESSION, lambda: write_zipped(io.BytesIO())),
    "gzip.decompress": (stacks.COMPRESSION, lambda: gzip.decompress(ZIPPED)),
    "zlib": (stacks.COMPRESSION, lambda: zlib.compress(NUMBERS)),
    "npz": (stacks.COMPRESSION, lambda: numpy.savez_compressed(io.BytesIO(), NUMBERS)),
    "png": (stacks.DECODING_IMAGES, lambda: Image.open(io.BytesIO(PNG)).load()),
    "a tensor in an f-string": (stacks.FORMATTING, lambda: f"{torch.rand(900)}"),
    "an array in an f-string": (stacks.FORMATTING, lambda: f"{NUMBERS[:3]}"),
    "a list of arrays": (stacks.MAKING_A_TENSOR, lambda: torch.tensor([[0.0] * 300, *NUMBERS])),
    "json.loads": (stacks.PARSING_JSON, lambda: json.loads(TEXT)),
    "choice": (stacks.RANDOM_CHOICE, lambda: numpy.random.choice(900_000, 4, replace=False)),
    "json.dumps": (stacks.WRITING_CSV_OR_JSON, lambda: json.dumps(ROWS)),
    "csv": (stacks.WRITING_CSV_OR_JSON, lambda: csv.writer(io.StringIO()).writerows(ROWS)),
}
OTHERS = {
    "gzip waits for its disk": zip_to_a_slow_disk,
    "an array's compress": lambda: NUMBERS.compress(NUMBERS[0] > 0.1, axis=1),
    "the decode of bytes": lambda: (PNG * 20).decode("latin-1"),
    "Python's own choice": lambda: [random.choice(ROWS) for _ in range(9000)],
    "a wait beside a known call": lambda: torch.tensor(time.sleep(0.02) or 1),
}


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
@pytest.mark.parametrize("name", KNOWN)
def test_a_known_call_is_seen(name):
    if name == "choice" and sys.version_info >= (3, 15):
        pytest.skip("this call holds the GIL, and Python lets nobody look before the next line")
    call, work = KNOWN[name]
    assert shares_of_calls(work)[call] > 0.6


@pytest.mark.parametrize("name", OTHERS)
def test_what_only_looks_like_one_is_not(name):
    assert shares_of_calls(OTHERS[name])[""] > 0.7


def test_a_module_of_the_users_may_be_named_like_a_codec():
    own = {"__name__": "compression", "NUMBERS": NUMBERS}
    exec(compile("def keep(): NUMBERS.compress(NUMBERS[0] > 0.1, axis=1)", "compression.py", "exec"), own)
    assert shares_of_calls(own["keep"])[""] == 1


def finding_with(*spots, label="other/Previews", clock="host", **of_spots):
    """A run that loses half of its time under the label. A spot is a line, its call and its samples."""
    activity = f"{stacks.LOADER}0" if label == "data" else ""
    total = sum(samples for _, _, samples in spots)
    hotspots = tuple(
        Hotspot(
            label, activity, "train.py", line, "preview", 5 * samples / total, samples, call=call, **of_spots
        )
        for line, call, samples in spots
    )
    seconds = {label: 5.0, "forward": 5.0}
    rank = Rank(
        0,
        steady_steps=100,
        steady_batches=100,
        phases_ms={label.partition("/")[0]: 50.0, "forward": 50.0},
        seconds=seconds,
        hotspots=hotspots,
        loaders=(Loader("Rows", "data", {"num_workers": 0}),),
    )
    rank = replace(rank, leads_ms={"forward": 50.0}, covered_phases_ms={"forward": 50.0})
    settings = {"cpu_cores": 8.0, "torch_threads": 1}
    run = Summary(1, "fit", "finished", 100, 10.0, seconds, ranks=(rank,), settings=settings, clock=clock)
    return judge(run).findings[0]


def test_the_cure_for_the_call_comes_before_the_general_one():
    finding = finding_with((7, stacks.COMPRESSION, 80), (7, "", 20))
    assert [(place.line, place.share, place.call) for place in finding.where] == [(7, 1.0, "compression")]
    assert finding.evidence.endswith("Most of the slowest line's time goes to compressing or decompressing.")
    assert finding.advice.startswith("Leave that data uncompressed")
    assert "run it less often" in finding.advice


@pytest.mark.parametrize(
    "spots",
    [
        [(7, stacks.COMPRESSION, 50), (7, "", 50)],
        [(7, stacks.COMPRESSION, 40), (8, "", 30), (9, "", 30)],
        [(7, stacks.COMPRESSION, 30), (8, "", 70)],
        [(7, stacks.COMPRESSION, 10), (8, "", 3)],
        [(7, "a call of a later release", 100)],
    ],
    ids=["half of the line", "a small line", "the second line", "few samples", "unknown"],
)
def test_no_cure_for_a_call_that_may_not_be_most_of_the_loss(spots):
    assert finding_with(*spots).advice.startswith("Make Previews's work cheaper.")


def test_a_line_that_may_follow_its_cause_says_so():
    finding = finding_with((7, stacks.PARSING_JSON, 100), is_approximate=True)
    assert finding.evidence.endswith("goes to parsing JSON, or to the code just before that.")
    assert finding.advice.startswith("Make Previews's work cheaper.")
    assert "For the time that goes to parsing JSON: If the same JSON" in finding.advice


def test_a_call_that_may_only_wait_for_the_gpu_gets_no_cure():
    printing = (7, stacks.FORMATTING, 100)
    assert finding_with(printing).advice.startswith("Make that text only")
    assert finding_with(printing, clock="device").advice.startswith("Make Previews's work cheaper.")


def test_a_setting_comes_before_the_cure_for_the_call():
    finding = finding_with((7, stacks.MAKING_A_TENSOR, 100), label="data", clock="device")
    assert finding.advice.startswith("Set num_workers=")
    assert "np.stack" in finding.advice


class Documents(Dataset):
    def __len__(self):
        return 1600  # A worker needs a second or so to be sampled.

    def __getitem__(self, row):
        return torch.full((2,), json.loads(TEXT)[0][0])


@pytest.mark.slow
def test_a_call_in_a_worker_is_named():
    finding = Fit(Model(), DataLoader(Documents(), 4, num_workers=1)).finding("input_bound")
    assert (finding.where[0].workers, finding.where[0].call) == (1, stacks.PARSING_JSON)
    assert "parse it once" in finding.advice


@pytest.mark.slow
def test_a_call_in_a_stall_is_named():
    weights = torch.rand(6_000_000).numpy()
    model = Model(forward=10, at=dict.fromkeys(range(30, 200, 30), lambda: zlib.compress(weights)))
    assert Fit(model, loader(200)).finding("stalls").where[0].call == stacks.COMPRESSION


@pytest.mark.slow
def test_a_checkpoint_that_is_compressed_is_not_blamed_on_the_disk():
    class Archive(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            with gzip.open(path, "wb") as file:
                torch.save([checkpoint, torch.rand(1_500_000)], file)

    saver = ModelCheckpoint(".", every_n_train_steps=10)
    run = Fit(Model(forward=5), loader(80), saver, plugins=[Archive()])
    assert run.saved["findings"][0]["where"][0]["call"] == "compression"
    advice = run.finding("checkpoint_heavy").advice
    assert advice.startswith("Leave that data uncompressed")
    assert "faster disk" not in advice
