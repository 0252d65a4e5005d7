"""A healthy run of 100 steady steps, for a cause to be planted in."""

from lightning.pytorch.callbacks import Callback

from tests.helpers import Fit, Model, Rig, host_work, loader, wait_for_device

HEALTHY = "no bottleneck found"


def fit(*callbacks, load_ms=0, model=None, data=None, **options):
    """106 steps of 100 ms on the GPU: 100 steady ones, beside warm-up and those that time the modules."""
    times = {"forward": 30, "backward": 60, "optimizer": 10, **(model or {})}
    if Rig.driver:
        Rig.driver.set_card(0, busy_util=100)
    data = loader(106, load_ms) if data is None else data
    return Fit(Model(**times), data, *callbacks, **options)


def assert_only(run, code, planted):
    assert (run.codes, run.summary.verdict) == (([code], code) if planted else ([], HEALTHY))
    return run.finding(code) if planted else None


class Slow(Callback):
    def __init__(self, ms):
        self.ms = ms

    def on_train_batch_end(self, *args):
        wait_for_device()
        host_work(self.ms)
