"""`compare` as a gate: its measure of work, its noise, and what it warns of."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lightning_gpustats import watch
from lightning_gpustats._outputs import noise, sweep
from lightning_gpustats._outputs.report_file import ReportFile
from lightning_gpustats._records.findings import Finding
from tests.cli.jobs import command
from tests.helpers import ROOT, Fit, Model, host_work, loader
from tests.sample_reports import STORED

NAN_LOSS = Finding("nan_loss", "The loss was NaN.", "")


def train(name, batches, ms, features=1):
    """`ms` is a function of the batch."""
    model = torch.nn.Linear(features, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with watch(log_dir=name) as monitor:
        for batch in monitor.batches(batches):
            host_work(ms(batch))
            model(torch.ones(features)).backward()
            optimizer.step()
    return monitor.summary


def steady(name, ms, **options):
    return train(name, [{"x": torch.ones(4, 2), "batch_size": 4}] * 60, lambda batch: ms, **options)


def texts(name, steps, width, real=None, **fields):
    batch = {"input_ids": torch.ones(4, width, dtype=torch.long), "batch_size": 4, **fields}
    if real:
        batch["attention_mask"] = (torch.arange(width) < real).long().repeat(4, 1)
    return train(name, [batch] * steps, lambda batch: batch["input_ids"].numel())


def gate(capsys, *arguments, limit=10):
    code, out, err = command(capsys, "compare", *arguments, "--fail-above", str(limit))
    return code, " ".join(out.split()), err


def as_json(capsys, *arguments):
    return json.loads(command(capsys, "compare", *arguments, "--json")[1])


@pytest.mark.parametrize(
    ("packing", "unit"), [({"real": 60}, "real token"), ({"position_ids": torch.arange(60)}, "token")]
)
def test_a_packed_run_passes_the_gate_and_leads_the_sweep(clock, capsys, packing, unit):
    texts("runs/padded", 100, 32, real=12)
    texts("runs/packed", 20, 60, **packing)
    code, out, _ = gate(capsys, "runs/padded", "runs/packed")
    assert (code, f"for each {unit}: 2.7 ms in A, 1.0 ms in B" in out) == (0, True)
    assert ("times slower" in out, "Samples/s" in out, "Warning" in out) == (False, False, False)
    assert ("real token" in out) == (unit == "real token")
    assert gate(capsys, "runs/packed", "runs/padded")[0] == 1
    ranked = as_json(capsys, "runs")
    assert (ranked["unit"], ranked["runs"][0]["path"]) == (f"{unit}s/s", "runs/packed")


def test_without_a_mask_positions_are_no_measure(clock, capsys):
    texts("runs/short", 60, 16)
    texts("runs/long", 60, 32)
    code, out, err = gate(capsys, "runs/short", "runs/long")
    assert (code, "for each sample" in out, "real token" in out) == (1, True, False)
    assert "the input's size for each sample is 16 in A and 32 in B" in err
    assert as_json(capsys, "runs")["unit"] == "samples/s"


def test_the_parts_add_up_to_the_total_where_batches_vary(clock, capsys):
    lengths = random.Random(0)
    masks = [(torch.arange(64) < lengths.randint(8, 64)).long().repeat(4, 1) for _ in range(70)]
    train("a", [{"input_ids": mask, "attention_mask": mask} for mask in masks], lambda batch: 64)
    texts("b", 60, 60, real=60)
    result = as_json(capsys, "a", "b")
    change_ms = result["whole_run"]["b"] - result["whole_run"]["a"]
    assert sum(part["change_ms"] for part in result["account"]) == pytest.approx(change_ms)
    by_phase_ms = sum(part["change_ms"] for part in (*result["phases"], *result["between_steps"]))
    assert by_phase_ms == pytest.approx(change_ms * result["work_per_step"]["a"], rel=1e-4)


@pytest.mark.parametrize(
    ("baseline", "candidate", "code", "words"),
    [
        ([100, 101, 99], [115, 116, 114], 1, "B is slower (over 99% sure)"),
        ([100, 130, 80], [115, 140, 95], 0, "above 10% but within the noise"),
        ([100, 101, 99], [106, 107, 105], 0, "which is not above 10%"),
        ([100, 130], [150, 190], 1, "beyond the noise of 25.0%"),
        ([100], [115, 116], 1, "by the spread inside each run"),
    ],
)
def test_repeats(clock, capsys, baseline, candidate, code, words):
    a, b = ([f"{side}{ms}" for ms in times] for side, times in (("a", baseline), ("b", candidate)))
    for name in (*a, *b):
        steady(name, int(name[1:]))
    found, out, _ = gate(capsys, "--baseline", *a, "--candidate", *b, "--html", "page.html")
    assert (found, words in out, words in Path("page.html").read_text()) == (code, True, True)


def test_a_run_that_is_named_twice_is_no_repeat(clock, capsys):
    steady("a", 100)
    steady("b", 120)
    assert as_json(capsys, "--baseline", "a", "./a", "--candidate", "b", "b") == as_json(capsys, "a", "b")


def test_wild_runs_that_differ_by_a_third_do_not_tie(clock):
    def wild(name, scale):
        return name, train(name, range(80), lambda batch: scale * (300 if 30 <= batch < 40 else 10))

    ranked = sweep.rank([wild("a", 3), wild("b", 3.3), wild("c", 4)])
    assert [entry.place for entry in ranked.runs] == [1, 1, 3]


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 6.314), (2, 2.920), (4, 2.132), (7, 1.895), (30, 1.697)])
def test_students_t_is_that_of_the_tables(freedom, tabled):
    assert noise._critical_t(freedom) == pytest.approx(tabled, abs=0.001)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"status": "interrupted"}, "bad was interrupted"),
        ({"status": "failed", "steps": 0, "ranks": ()}, "bad failed"),
        ({"status": "running", "updated": "2020-01-01T00:00:00+00:00"}, "bad "),
        ({"findings": (NAN_LOSS,)}, "bad had a loss that was NaN"),
    ],
)
def test_an_unsound_run_never_passes(clock, capsys, changes, words):
    ReportFile("bad").write(replace(steady("good", 100), **changes))
    for sides in (["good", "bad"], ["bad", "good"], ["--baseline", "good", "--candidate", "good", "bad"]):
        code, _, err = gate(capsys, *sides)
        assert (code, words in err) == (1, True)


def test_a_run_with_a_nan_has_no_place(clock):
    ranked = sweep.rank([("nan", replace(steady("a", 10), findings=(NAN_LOSS,))), ("good", steady("b", 100))])
    assert [(entry.path, entry.place) for entry in ranked.runs] == [("good", 1), ("nan", None)]
    assert ranked.runs[1].verdict == "nan_loss"


def test_other_work_other_hardware_and_memory(gpu, capsys):
    steady("a", 100)
    large = steady("large", 100, features=9)
    card = STORED.gpus[0]
    for name, peak_mib in (("A100", 2048.0), ("H100", 3072.0)):
        ranks = (replace(large.rank_zero, gpu_name=name),)
        ReportFile(name).write(replace(large, ranks=ranks, gpus=(replace(card, mem_peak_mib=peak_mib),)))
    assert "did other work: the number of parameters is 2 in A and 10 in B" in gate(capsys, "a", "large")[2]
    _, out, err = gate(capsys, "A100", "H100")
    assert "ran on other hardware: the GPU is A100 in A and H100 in B" in err
    assert "Peak GPU memory: 2.0 GiB in A, 3.0 GiB in B (+50%)" in out


@pytest.mark.parametrize("release", ["format-1", "0.2.0", "0.3.0"])
def test_a_release_without_accounts_compares_by_its_phases(clock, capsys, release):
    stored = ROOT / f"tests/stored/gpustats-{release}.json"
    steady("new", 100)
    result = as_json(capsys, str(stored), "new")
    assert (result["account"], bool(result["phases"])) == ([], True)
    assert {"git_commit", "optimizer", "model", "cpu"}.isdisjoint(each["name"] for each in result["settings"])


@pytest.mark.parametrize(
    "arguments", [[], ["--baseline", "a"], ["a", "--baseline", "a", "--candidate", "a"]], ids=str
)
def test_misuse_gets_one_line(capsys, arguments):
    code, out, err = command(capsys, "compare", *arguments)
    assert (code, out, err.count("\n"), "--candidate" in err) == (2, "", 1, True)


def test_a_folder_of_repeats_stands_for_them_all(clock, capsys):
    def crash():
        raise KeyError

    Fit(Model(forward=100, at={9: crash}), loader(60), raises=KeyError)
    Fit(Model(forward=100), loader(60))
    code, out, err = command(
        capsys, "compare", "--baseline", "logs", "--candidate", "logs", "--fail-above", "10"
    )
    assert (code, "KeyError" in out + err) == (1, True)
