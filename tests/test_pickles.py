"""Users' saved models hold pickled monitors, of this release and of earlier ones."""

import copy
import io
import json
import pickle
import pickletools
from dataclasses import asdict

import pytest

from lightning_gpustats import GPUStatsMonitor, GpuUsageLogger, section, watch
from lightning_gpustats._records.options import Options
from tests.helpers import ROOT, Fit, Model, loader, python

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


def test_a_watch_of_0_2_0_opens_whole_and_runs(clock):
    monitor = stored("watch-0.2.0")
    assert monitor.summary.run_id == "20261229-175810-5e639b04"
    assert monitor.summary.rank_zero.host_memory.mib
    with monitor:
        list(monitor.batches(range(10)))
    assert monitor.summary.timeline[-1].step == 109


def test_a_fresh_process_opens_them_before_it_has_imported_us():
    code = "import pickle, sys; print([pickle.load(open(p, 'rb')).summary.steps > 0 for p in sys.argv[1:]])"
    assert python("-c", code, *sorted(STORED.glob("*.pickle"))).stdout == "[True, True, True]\n"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", [GPUStatsMonitor, GpuUsageLogger])
def test_a_pickle_names_only_the_public_class(gpu, kind):
    monitor = Fit(monitor=kind(temperature=True, devices=[0])).monitor
    data = pickle.dumps(monitor)
    twin = pickle.loads(data)
    assert modules_named_in(data) == {"lightning_gpustats"}
    assert (type(twin), twin._options, twin.summary) == (kind, monitor._options, monitor.summary)
    state = monitor.__getstate__()
    assert (state["options"], json.loads(state["summary"])["format"]) == (asdict(monitor._options), 1)


def test_watch_and_section_name_no_private_module_either(clock):
    with watch() as monitor:
        list(monitor.batches(range(5)))
    assert modules_named_in(pickle.dumps((monitor, section("mine")))) == {"lightning_gpustats"}
    assert pickle.loads(pickle.dumps(monitor)).summary == monitor.summary


class Labelled(GPUStatsMonitor):
    def __init__(self, label):
        super().__init__(fan_speed=True)
        self.label = label


def test_a_subclass_keeps_its_own_attributes(clock):
    twin = copy.deepcopy(Labelled("mine"))
    assert (twin.label, Fit(Model(), loader(3), monitor=twin).summary.steps) == ("mine", 3)
