"""Users' saved models hold pickled monitors, of this release and of earlier ones."""

import io
import json
import pickle
import pickletools
import threading
from dataclasses import asdict

import pytest
import torch

from lightning_gpustats import GPUStatsMonitor, GpuUsageLogger, section, watch
from lightning_gpustats._outputs import files
from lightning_gpustats._records import migrations
from lightning_gpustats._records.options import Options
from tests.helpers import ROOT, Fit, Model, loader, python, trainer_with

STORED = ROOT / "tests" / "stored"


def stored(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def modules_named_in(data):
    pickletools.dis(data, listing := io.StringIO())
    return {word.strip("'") for word in listing.getvalue().split() if word.startswith("'lightning_gpustats")}


def test_a_monitor_of_0_1_0_opens_whole_and_runs(gpu):
    monitor = stored("monitor-0.1.0")
    assert monitor.summary.run_id == "20261225-143334-6c68bb9f"
    assert monitor.summary.verdict in str(monitor.summary)
    run = Fit(monitor=pickle.loads(pickle.dumps(monitor)))
    assert run.values("gpu0/temp_c") == {50}
    assert (run.summary.steps, run.summary.lineage.runs) == (20, 1)


def test_a_monitor_of_0_2_0_opens_whole_and_runs(gpu):
    monitor = stored("monitor-0.2.0")
    chosen = {"temperature": True, "hang_after_s": 120, "price_per_gpu_hour": 2.5, "stacks": False}
    assert monitor._options == Options(stats="clocks, power", **chosen)
    assert (monitor.summary.run_id, monitor.summary.steps) == ("20261229-175810-1a9954ab", 12)
    checkpoint = {}
    monitor.on_save_checkpoint(Fit().trainer, None, checkpoint)
    assert checkpoint["callbacks"]["GPUStatsMonitor"]["steps"] == 12
    assert Fit(monitor=monitor).values("gpu0/sm_clock_mhz") == {1980}


@pytest.mark.parametrize(
    ("release", "own"), [("0.3.0", {"on_hang": "abort"}), ("0.4.0", {"hang_after_s": 300})]
)
def test_a_monitor_and_a_watch_of_a_later_release_open_whole_and_run(gpu, release, own):
    monitor = stored(f"monitor-{release}")
    assert monitor._options == Options(temperature=True, trace_steps=2, price_per_gpu_hour=2.5, **own)
    assert monitor.summary == files.read(str(STORED / f"gpustats-{release}.json"))
    assert Fit(data=loader(4), monitor=monitor).summary.steps == 4
    with stored(f"watch-{release}") as block:
        list(block.batches(range(10)))
    assert block.summary.timeline[-1].step == 109


def test_a_watch_of_0_2_0_opens_whole_and_runs(clock):
    monitor = stored("watch-0.2.0")
    assert monitor.summary.run_id == "20261229-175810-5e639b04"
    assert monitor.summary.rank_zero.host_memory.mib
    with monitor:
        list(monitor.batches(range(10)))
    assert monitor.summary.timeline[-1].step == 109


@pytest.mark.slow
def test_a_fresh_process_opens_them_before_it_has_imported_us():
    code = "import pickle, sys; print([pickle.load(open(p, 'rb')).summary.steps > 0 for p in sys.argv[1:]])"
    assert python("-c", code, *STORED.glob("monitor-*"), *STORED.glob("watch-*")).stdout == f"{[True] * 7}\n"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", [GPUStatsMonitor, GpuUsageLogger])
def test_a_pickle_names_only_the_public_class(gpu, kind):
    monitor = Fit(monitor=kind(temperature=True, devices=[0])).monitor
    data = pickle.dumps(monitor)
    twin = pickle.loads(data)
    assert modules_named_in(data) == {"lightning_gpustats"}
    assert sorted(monitor.__getstate__()) == [migrations.OURS]  # And so nothing of the model.
    assert (type(twin), twin._options, twin.summary) == (kind, monitor._options, monitor.summary)
    state = monitor.__getstate__()[migrations.OURS]
    assert (state["options"], json.loads(state["summary"])["format"]) == (asdict(monitor._options), 1)


def test_watch_and_section_name_no_private_module_either(clock):
    with watch() as monitor:
        list(monitor.batches(range(5)))
    assert modules_named_in(pickle.dumps((monitor, section("mine")))) == {"lightning_gpustats"}
    assert pickle.loads(pickle.dumps(monitor)).summary == monitor.summary


def test_what_0_2_0_pickled_in_mid_run_opens_whole():
    """A saved model may hold its Trainer, and so our patches, or a summary of its own."""
    parts = stored("mid-run-0.2.0")
    assert "fit running, 12 steps" in str(parts["summary"])
    with parts["profiler"].profile("mine") as action:
        assert action == "mine"
    call = pickle.loads(b"clightning_gpustats._base.patch\n_call_class_method\n.")
    assert call("text", "upper") == "TEXT"


def test_a_trainer_in_mid_run_and_a_summary_name_only_modules_that_stay(clock):
    pickles = []
    model = Model(at={5: lambda: pickles.append(pickle.dumps((model.trainer, monitor.summary)))})
    monitor = GPUStatsMonitor()
    trainer_with(monitor, logger=False).fit(model, loader())
    staying = {
        "lightning_gpustats",
        "lightning_gpustats._util.pickled",
        "lightning_gpustats._outputs.summary",
    }
    assert modules_named_in(pickles[0]) == staying


class Locked(GPUStatsMonitor):
    def __init__(self, label):
        super().__init__(fan_speed=True)
        self.label = label
        self.lock = threading.Lock()

    def __getstate__(self):
        state = super().__getstate__()
        del state["lock"]
        return {**state, "was_copied": True}


class Plain(Locked):
    def __getstate__(self):
        return {**vars(self), "lock": None, "was_copied": True}


@pytest.mark.parametrize("kind", [Locked, Plain])
def test_a_subclass_shapes_its_own_state(clock, kind):
    twin = pickle.loads(pickle.dumps(kind("mine")))
    assert (twin.label, twin.was_copied, twin._options.fan_speed) == ("mine", True, True)
    assert Fit(Model(), loader(3), monitor=twin).summary.steps == 3


def test_a_subclass_of_0_2_0_keeps_attributes_that_are_named_like_those_of_watch():
    old_options = migrations.OldObject()
    vars(old_options).update(groups=frozenset())
    own = {"_log_dir": "mine", "_run": 3, "state_key": "Mine"}
    monitor = object.__new__(GPUStatsMonitor)
    monitor.__setstate__({"_options": old_options, "_session": None, "_last": None, **own})
    assert (own.items() <= vars(monitor).items(), monitor._is_automatic) == (True, False)


def test_a_subclass_with_a_key_of_its_own_keeps_its_state_in_checkpoints(clock):
    class Counting(GPUStatsMonitor):
        def state_dict(self):
            return {"count": 7}

    monitor = Counting()
    monitor.state_key = "Counting"
    Fit(monitor=monitor).trainer.save_checkpoint("saved.ckpt")
    assert torch.load("saved.ckpt")["callbacks"]["Counting"] == {"count": 7}
