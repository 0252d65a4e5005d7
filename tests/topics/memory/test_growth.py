"""Growing memory planted in a real Trainer, each leak beside the nearest healthy run."""

import gc
import random
import weakref
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, Dataset

from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._records.memory import MemoryEvidence, Pool, Trend
from lightning_gpustats._records.report import Rank
from lightning_gpustats._topics.memory.growth_rules import growth_of
from lightning_gpustats._topics.resources.gauges import WorkersMemory
from lightning_gpustats._util.series import BoundedSeries
from tests.helpers import Fit, Model, loader, wait_until
from tests.topics.memory.keeping import MIB, Keeping, block


def memory_growth(run):
    return growth_of(run, run.rank_zero)


def on_gpu(gpu, mib_at, batches, *callbacks, field="allocated_mib", **options):
    plan = {step: lambda step=step: setattr(gpu, field, mib_at(step)) for step in range(500)}
    return Fit(Model(forward=100, at=plan), loader(batches), *callbacks, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "mib_at", "planted"),
    [
        ("allocated_mib", lambda step: 3000 + 10 * step, True),
        ("reserved_mib", lambda step: 5000 + 100 * step, False),
        ("allocated_mib", lambda step: 3000 + 2000 * (step > 50), False),
        ("allocated_mib", lambda step: 3000 + 100 * min(step, 30), False),
        ("allocated_mib", lambda step: 3000 + 900 * (step % 7), False),
    ],
    ids=["a leak", "reserved only", "one jump", "a cache that fills", "batches of many sizes"],
)
def test_a_first_epoch_tells_only_the_rate_and_when_memory_runs_out(gpu, field, mib_at, planted):
    run = on_gpu(gpu, mib_at, 103, field=field)
    assert run.codes == ["memory_growth"] * planted
    if planted:
        for words in ("Allocated GPU memory climbed", "10.0 MiB a step", "runs out in", "No second epoch"):
            assert words in run.finding("memory_growth").evidence


@pytest.mark.slow
def test_a_leak_that_begins_late(gpu):
    finding = on_gpu(gpu, lambda step: 40 * max(step, 300), 500).finding("memory_growth")
    assert finding.step == pytest.approx(300, abs=20)


@pytest.mark.parametrize(("mib_a_step", "warns"), [(10, False), (900, True)], ids=["fits", "will not fit"])
def test_a_first_epoch_warns_only_where_memory_may_not_last(gpu, mib_a_step, warns):
    seen = []

    def ask(trainer, *args):
        gpu.reserved_mib = gpu.peak_mib = gpu.allocated_mib
        seen.extend(finding.code for finding in trainer.callbacks[0].summary.findings)

    asking = LambdaCallback(on_train_batch_end=lambda t, *a: t.global_step == 60 and ask(t))
    on_gpu(gpu, lambda step: 3000 + mib_a_step * step, 200, asking, max_epochs=3, max_steps=61)
    assert seen == ["memory_growth"] * warns


@pytest.mark.slow
@pytest.mark.parametrize("leaks", [True, False])
@pytest.mark.parametrize("epochs", [2, 3, 10])
def test_epochs_are_compared_like_with_like(gpu, epochs, leaks):
    run = on_gpu(gpu, lambda step: 3000 + 20 * (step if leaks else step % 30), 30, max_epochs=epochs)
    assert run.codes == ["memory_growth"] * leaks
    assert not any("second epoch" in finding.evidence for finding in run.summary.findings)


@pytest.mark.parametrize("last_mib", [3900, 4000])
def test_epochs_that_end_no_higher_than_they_began_are_no_growth(last_mib):
    ends = (4000, 4001, *range(3000, 3650, 50), last_mib)
    memory = MemoryEvidence(host=Pool(ends, room_mib=1000), steps_between_ends=100)
    assert (
        memory_growth(Summary(1, "fit", "finished", 1600, 1.0, {}, ranks=(Rank(0, memory=memory),))) is None
    )


def cleared_each_epoch(seed):
    """The summaries of a healthy run, from its second epoch on, each time that it has a new reading."""
    chance = random.Random(seed)
    epochs, length = chance.choice([2, 3, 3, 5, 12, 40]), chance.randint(20, 2000)
    rate, noise = chance.uniform(300, 8000) / length, chance.choice([0, 5, 20])
    points, ends, first = BoundedSeries(48), BoundedSeries(24), ()
    point_due, end_due = 3, length - 1
    while (step := min(point_due, end_due)) < epochs * length:
        mib = round(3000 + rate * (step % length) + chance.uniform(0, noise), 1)
        if step == point_due:
            points.add(mib)
            point_due += points.stride
        if step == end_due:
            ends.add(mib)
            end_due += ends.stride * length
            first = first or (*points.items(), mib)
        if step >= length:
            pool = Pool(tuple(ends.items()), min(first), max(first))
            on_host = Pool((0.0,) * len(ends))
            memory = MemoryEvidence(gpu=pool, host=on_host, steps_between_ends=ends.stride * length)
            rank = Rank(0, gpu_memory=Trend(points.stride, tuple(points.items())), memory=memory)
            yield Summary(1, "fit", "running", step + 1, 1.0, {}, ranks=(rank,))


@pytest.mark.slow
def test_a_thousand_runs_that_clear_their_outputs_are_quiet_at_every_moment():
    assert [seed for seed in range(1000) if any(map(memory_growth, cleared_each_epoch(seed)))] == []


KEEPERS = {
    "list module.outputs": lambda model: model.outputs.append(block(6)),
    "dict module.by_name": lambda model: model.by_name["logits"].append(block(6)),
    "metric module.scores": lambda model: model.scores.value.append(block(6)),
}


@pytest.mark.parametrize("owner", KEEPERS)
def test_the_owner_is_named_and_its_cure_helps(clock, owner):
    finding = Fit(Keeping(KEEPERS[owner]), loader(20), max_epochs=3).finding("memory_growth")
    assert (owner in finding.evidence, finding.phase) == (True, "forward")
    assert owner.split()[1] in finding.advice
    gc.collect()
    assert Fit(Keeping(KEEPERS[owner], is_cured=True), loader(20), max_epochs=3).codes == []


def test_a_single_epoch_whose_outputs_are_cleared_is_quiet(clock):
    assert Fit(Keeping(KEEPERS["list module.outputs"], is_cured=True), loader(60)).codes == []


def test_odd_attributes_do_not_end_the_search_for_the_owner(clock):
    def keep(model):
        model.outputs.append(block(6))
        if model.global_step == 5:
            model.gathered = torch.ones(2)

    model = Keeping(keep)
    model.gathered = []
    model.plugins = SimpleNamespace(_modules=["not", "a", "dict"])
    model.halves = model.layer.weight.chunk(2, dim=1)  # Their grad_fn raises once the optimizer has stepped.
    run = Fit(model, loader(60))
    assert "module.outputs" in run.finding("memory_growth").evidence
    assert "the growth of memory" not in run.summary.not_measured


def test_a_callback_that_keeps_tensors_with_their_graph(clock):
    keeper = LambdaCallback()
    keeper.kept = []
    keeper.on_train_batch_end = lambda t, model, *a: keeper.kept.append((block(9), model.layer.weight.sum()))
    finding = Fit(None, loader(60), keeper).finding("memory_growth")
    assert "LambdaCallback.kept has grown to 60 tuples, which still hold their graph" in finding.evidence
    assert finding.phase == "other"


@pytest.mark.parametrize("leaks", [True, False])
def test_growth_in_validation(gpu, leaks):
    def keep(model):
        gpu.allocated_mib += 50

    free = LambdaCallback(on_validation_end=lambda *a: leaks or setattr(gpu, "allocated_mib", 3000))
    run = Fit(Keeping(keep, in_validation=True), loader(20), free, val=loader(4), max_epochs=3)
    assert [(f.code, f.phase) for f in run.summary.findings] == [("memory_growth", "validation")] * leaks


def test_a_mapped_file_is_no_leak(clock, tmp_path):
    with open(tmp_path / "data", "wb") as file:
        file.truncate(60 * 6 * MIB)
    mapped = torch.from_file(str(tmp_path / "data"), shared=True, size=60 * 6 * MIB, dtype=torch.uint8)
    assert Fit(Keeping(lambda m: mapped.view(60, -1)[m.global_step, ::4096].max()), loader(60)).codes == []


@pytest.mark.parametrize("detach_every", [1, 5, None])
def test_a_graph_that_keeps_growing_has_an_owner_that_is_not_kept_alive(clock, leak, detach_every):
    def carry(model):
        leak(4)
        is_cut = detach_every and model.global_step % detach_every == 0
        model.state = torch.tanh((model.state.detach() if is_cut else model.state) + model.layer.bias)

    model = Keeping(carry)
    model.state = torch.zeros(1)
    run = Fit(model, loader(70))
    assert run.summary.rank_zero.memory.graph_owner == (None if detach_every else "module.state")
    state, model.state = weakref.ref(model.state), None
    assert state() is None


class Caching(Dataset):
    def __init__(self, keeps):
        self.keeps, self.cache = keeps, []

    def __len__(self):
        return 70

    def __getitem__(self, index):
        self.cache[self.keeps and len(self.cache) :] = [block(5)]
        return torch.ones(4, 2)


@pytest.mark.slow
@pytest.mark.parametrize("keeps", [True, False])
def test_the_workers_own_memory_counts(monkeypatch, keeps):
    read, steps = WorkersMemory.read, []
    monkeypatch.setattr(
        WorkersMemory, "read", lambda gauge: read(gauge) or steps.append(gauge.context.tape.step)
    )
    # A tick for every few steps, however busy the machine is.
    wait = LambdaCallback(
        on_train_batch_start=lambda t, *a: (
            t.global_step % 8 == 6 and wait_until(lambda: t.global_step - 1 in steps)
        )
    )
    run = Fit(Model(), DataLoader(Caching(keeps), batch_size=None, num_workers=1), wait)
    assert run.summary.rank_zero.memory.workers_mib > 0
    assert ("memory_growth" in run.codes) == keeps
    if keeps:
        assert "1 DataLoader worker climbed" in run.finding("memory_growth").evidence
        assert run.finding("memory_growth").phase == "data"


def test_a_retry_inside_an_except_block_sees_what_validation_leaves(gpu):
    def keep(model):
        gpu.allocated_mib += 5

    try:
        raise MemoryError
    except MemoryError:
        run = Fit(Keeping(keep, in_validation=True), loader(5), val=loader(4), max_epochs=3)
    assert run.summary.rank_zero.memory.gpu.validation_mib == 20
