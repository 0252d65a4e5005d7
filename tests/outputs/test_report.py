"""The report's text and file, and the commands that read it."""

import dataclasses
import json
import os
import re
import signal
from pathlib import Path

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.plugin_util import markdown_to_safe_html

from lightning_gpustats import section
from lightning_gpustats._cli.main import main
from lightning_gpustats._outputs import comparison, comparison_text, files, text, work
from lightning_gpustats._outputs.report_file import ReportFile
from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._records.gpu import Gpu, Throttling
from lightning_gpustats._records.host import Job
from lightning_gpustats._records.labels import BUDGET, PHASES
from lightning_gpustats._records.lineage import Unsaved
from lightning_gpustats._records.memory import Trend
from lightning_gpustats._records.report import Rank
from lightning_gpustats._records.report_json import from_json, to_json
from tests.helpers import ROOT, Fit, Model, event_values, host_work, loader, python
from tests.judging import judge
from tests.sample_reports import compare
from tests.sim.driver import GEFORCE

FORMAT_1 = ROOT / "tests" / "stored" / "gpustats-format-1.json"


def command(capsys, *arguments):
    capsys.readouterr()
    code = main([str(argument) for argument in arguments])
    return code, *capsys.readouterr()


def assert_fits_a_log(report):
    lines = report.splitlines()
    without_account = re.sub(r"^(Account|Lost) .*\n( .*\n)*", "", report, flags=re.MULTILINE)
    assert len(without_account.splitlines()) <= text.END_OF_RUN_LINES
    assert all(line.isprintable() for line in lines)
    assert all(len(line) <= 80 or line.startswith("Saved as") for line in lines)


def test_the_same_report_goes_everywhere(gpu, driver, capsys):
    driver.set_card(0, util=80)
    run = Fit(Model(forward=100), loader(60, 300), logger=TensorBoardLogger("tb"))
    printed = capsys.readouterr().out
    assert_fits_a_log(printed)
    for words in (
        "input_bound",
        "data 63%",
        "utilization 80%",
        "peak memory 9.8 GiB",
        "headroom 69.4 GiB",
        "Wh",
    ):
        assert words in printed
    folder = run.trainer.logger.log_dir
    report = printed[: printed.index("Saved as")]
    assert command(capsys, "report", folder) == (0, report, "")
    (tab,) = (value for _, value in event_values(folder) if value.tag == "gpustats/text_summary")
    assert [line[4:] for line in tab.tensor.string_val[0].decode().splitlines()] == report.splitlines()
    assert json.loads(command(capsys, "report", folder, "--json")[1]) == run.saved
    assert files.read(folder) == run.summary


def test_the_fixed_fields_and_the_settings(gpu):
    os.environ.update(MY_TOKEN="hunter2", CUDA_VISIBLE_DEVICES="0")
    saved = Fit(Model(forward=100), loader(60, 300)).saved
    assert [saved[name] for name in ("format", "stage", "status", "steps")] == [1, "fit", "finished", 60]
    lines = "warmup data transfer forward backward optimizer rank_wait validation checkpoint other"
    assert list(saved["budget_s"]) == lines.split()
    assert sum(saved["budget_s"].values()) == pytest.approx(saved["wall_s"])
    assert (saved["lineage"]["steps"], saved["lineage"]["wall_s"]) == (60, saved["wall_s"])
    assert set(saved["findings"][0]) >= {
        "code",
        "evidence",
        "advice",
        "lost_s",
        "rank",
        "phase",
        "step",
        "where",
    }
    expected = {"batch_size": 4, "num_workers": 0, "precision": "32-true", "cuda_visible_devices": "0"}
    assert expected.items() <= saved["settings"].items()
    assert all(
        saved["settings"][name] for name in ("torch", "lightning", "torch_threads", "cpu_affinity", "driver")
    )
    assert "hunter2" not in json.dumps(saved)


def test_later_runs_get_their_own_files_and_a_folder_means_the_latest_fit(clock, tmp_path):
    for batches in range(1, 12):
        run = Fit(None, loader(batches), logger=TensorBoardLogger("tb", version=0))
    run.trainer.test(run.model, loader(3))
    names = {path.name for path in tmp_path.rglob("*gpustats*")}
    assert names == {"gpustats.json", *(f"gpustats-{number}.json" for number in range(2, 13))}
    assert files.read(run.trainer.logger.log_dir).steps == files.read("tb").steps == 11


def test_two_runs_that_picked_one_name_both_keep_their_report(clock, tmp_path):
    summary = Fit().summary
    first, second = (dataclasses.replace(summary, run_id=name) for name in ("run-a", "run-b"))
    file = ReportFile("both")
    Path(file.write(first)).write_text(to_json(second))
    file.write(first)
    assert {files.read(str(path)).run_id for path in tmp_path.glob("both/*")} == {"run-a", "run-b"}


def test_without_a_file_logger_it_goes_under_the_root_dir_on_any_file_system(clock):
    run = Fit(logger=False, default_root_dir="memory://root")
    assert fsspec.filesystem("memory").find("/root") == [f"/root/gpustats/{run.summary.run_id}/gpustats.json"]
    assert files.read("memory://root") == run.summary


def test_readings_of_an_empty_card_are_no_peak(gpu, capsys):
    assert Fit(log_every_n_steps=50).summary.gpus[0].mem_peak_mib is None
    printed = capsys.readouterr().out
    assert "headroom" not in printed
    assert "torch's peak 3.9 GiB" in printed


def test_the_summary_of_the_current_run(gpu):
    seen = []

    class Looking(Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.append(trainer.callbacks[0].summary)

    Fit(None, None, Looking(), max_epochs=2)
    assert [(summary.status, summary.steps) for summary in seen] == [("running", 20), ("running", 40)]


@pytest.mark.slow
def test_a_killed_job_leaves_a_file():
    script = """if True:
        import signal
        from tests.helpers import *
        def kill_once_saved():
            for path in Path("logs").rglob("gpustats.json"):
                if json.loads(path.read_text())["steps"]:
                    os.kill(os.getpid(), signal.SIGKILL)
        Fit(Model(forward=20, at=dict.fromkeys(range(5000), kill_once_saved)), loader(5000))
    """
    assert python("-c", script, check=False).returncode == -signal.SIGKILL
    left = files.read("logs")
    assert left.status == "running"
    assert sum(left.budget_s.values()) == pytest.approx(left.wall_s)


def test_names_stay_text(clock, capsys):
    hostile = "\x1b[2J\n```\n<img src=x> [a](b) é"
    callback = type(hostile, (Callback,), {"on_train_batch_end": lambda *_: host_work(100)})()
    run = Fit(None, loader(60), callback, logger=TensorBoardLogger("tb"))
    printed = capsys.readouterr().out
    assert_fits_a_log(printed)
    assert r"\x1b[2J\n" in printed
    (tab,) = (value for _, value in event_values(run.trainer.logger.log_dir) if "text" in value.tag)
    assert set(re.findall(r"</?(\w+)", markdown_to_safe_html(tab.tensor.string_val[0]))) == {"pre", "code"}


def test_a_crowded_report_names_every_finding_in_its_few_lines(gpu, driver, capsys):
    class Crowded(Model):
        def loss(self, batch):
            gpu.allocated_mib += 20
            with section("a/long/name/for/a/section"):
                return super().loss(batch)

    driver.set_card(0, util=80, heat_share=1, sm_clock=900, **GEFORCE)
    driver.set_processes(0, {1: 900, 2: 900})
    logger = CSVLogger("a_long_folder_name" * 4)
    run = Fit(Crowded(forward=50, transfer=100), loader(100, 300), monitor={"stats": "all"}, logger=logger)
    printed = capsys.readouterr().out
    assert_fits_a_log(printed)
    assert len(run.codes) == 5
    assert all(code in printed for code in run.codes)


@pytest.mark.parametrize("path", sorted(FORMAT_1.parent.glob("gpustats-*.json")), ids=lambda path: path.stem)
def test_a_stored_file_of_format_1_opens_whole(path):
    stored = json.loads(path.read_text())

    def assert_kept(old, new):
        if isinstance(old, dict):
            for key in old:
                assert_kept(old[key], new[key])
        elif isinstance(old, list):
            for pair in zip(old, new, strict=True):
                assert_kept(*pair)
        else:
            assert old == new

    assert_kept(stored, json.loads(to_json(files.read(str(path)))))


@pytest.mark.parametrize("path", sorted(FORMAT_1.parent.glob("gpustats-*.json")), ids=lambda path: path.stem)
def test_a_stored_file_opens_in_every_command(capsys, path):
    for name in "abc":
        Path(name).mkdir()
        Path(name, "gpustats.json").write_bytes(path.read_bytes())
    run = files.read(str(path))
    for words, shown in [
        (["report", "a"], run.verdict.partition(":")[0]),
        (["report", "a", "--html", "a.html"], ""),
        (["status", "a"], run.status),
        (["compare", "a", "b"], "(+0%)"),
        (["compare", "a", "b", "--html", "b.html"], ""),
        (["compare", "a", "b", "c"], "3 runs tie"),
    ]:
        code, printed, errors = command(capsys, *words)
        assert (code, errors) == (0, ""), words
        assert shown in printed, words
    assert run.run_id in Path("a.html").read_text(encoding="utf-8")


def test_a_file_with_only_the_fixed_fields_and_unknown_ones(capsys):
    stored = json.loads(FORMAT_1.read_text())
    fixed = ("format", "stage", "status", "steps", "wall_s", "budget_s", "lineage", "findings")
    Path("least.json").write_text(json.dumps({**{name: stored[name] for name in fixed}, "novelty": [1]}))
    assert "input_bound" in command(capsys, "report", "least.json")[1]
    assert "(+0%)" in command(capsys, "compare", "least.json", "least.json")[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_copy_from_windows_reads_the_same(capsys, encoding):
    Path("copy.json").write_text(FORMAT_1.read_text(), encoding=encoding, newline="\r\n")
    assert command(capsys, "report", "copy.json") == command(capsys, "report", FORMAT_1)


BAD_FILES = {
    "no such file": None,
    "empty": lambda good: "",
    "cut off": lambda good: good[:500],
    "not a lightning-gpustats report": lambda good: '{"name": "left-pad"}',
    "missing required field `stage`": lambda good: '{"format": 1}',
    "format 2; upgrade": lambda good: good.replace('"format": 1', '"format": 2'),
    "larger than 16 MiB": lambda good: good + " " * 2**24,
    "nested too deeply": lambda good: "[" * 200_000,
    "got `str` - at `$.steps`": lambda good: re.sub(r'"steps": \d+', '"steps": "many"', good),
    "wall_s is out of range": lambda good: re.sub(r'"wall_s": [\d.]+', '"wall_s": NaN', good),
}


@pytest.mark.parametrize("words", BAD_FILES)
@pytest.mark.parametrize("arguments", [["report"], ["compare", FORMAT_1]], ids=["report", "compare"])
def test_a_bad_file_gets_one_clear_line(capsys, words, arguments):
    if BAD_FILES[words]:
        Path("bad.json").write_text(BAD_FILES[words](FORMAT_1.read_text()))
    code, out, err = command(capsys, *arguments, "bad.json")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "bad.json" in err
    assert words in err


def test_a_folder_without_a_report(capsys):
    assert "holds no gpustats.json" in command(capsys, "report", ".")[2]


@pytest.fixture
def fast_and_slow(clock):
    class WithWorkers(list):
        num_workers, batch_size, pin_memory = 8, 4, False

    fast = Fit(Model(forward=20), WithWorkers(loader(60)), logger=CSVLogger("a"))
    slow = Fit(Model(forward=20), loader(60, 140), logger=CSVLogger("b"), precision="bf16-mixed")
    return fast.trainer.logger.log_dir, slow.trainer.logger.log_dir


def test_compare_names_the_phase_and_the_likeliest_setting(capsys, fast_and_slow):
    code, out, _ = command(capsys, "compare", *fast_and_slow)
    assert code == 0
    assert "20.0 ms in A, 160 ms in B (+700%, 8.0 times slower)" in out
    assert "likeliest cause first:\n  num_workers: 8 -> 0 (may explain data)" in out
    result = json.loads(command(capsys, "compare", *fast_and_slow, "--json")[1])
    assert (result["phases"][0]["name"], result["phases"][0]["change_ms"]) == ("data", pytest.approx(140))
    assert "precision" in [setting["name"] for setting in result["settings"][1:]]


@pytest.mark.parametrize(
    ("status", "steady_steps", "words"),
    [
        ("failed", 57, "B failed"),
        ("interrupted", 57, "B was interrupted"),
        ("running", 57, "B is still running"),
        ("finished", 2, "B has only 2 steady steps"),
    ],
)
def test_compare_doubts_a_run_that_has_a_finding(status, steady_steps, words):
    good = files.read(str(FORMAT_1))
    rank = dataclasses.replace(good.rank_zero, steady_steps=steady_steps)
    result = compare(good, dataclasses.replace(good, status=status, ranks=(rank,)))
    assert good.findings
    assert len(result.caveats) == 1
    assert words in comparison_text.render(result)


def test_compare_as_a_gate(capsys, fast_and_slow):
    fast, slow = fast_and_slow
    for a, b, limit, code in ((fast, slow, "699", 1), (fast, slow, "700%", 0), (slow, fast, "0", 0)):
        assert command(capsys, "compare", a, b, "--fail-above", limit)[0] == code
    with pytest.raises(SystemExit, match="2"):
        command(capsys, "compare", fast, slow, "--fail-above", "nan")
    too_short = Fit(None, loader(2)).trainer.logger.log_dir
    assert command(capsys, "compare", fast, too_short, "--fail-above", "5")[0] == 2


amounts = st.sampled_from([0.0, 1e-9, 0.5, 30.0, 2000.0, 1e12])
counts = st.sampled_from([0, 1, 3, 100, 10**9])
maybe = st.none() | amounts
names = st.sampled_from(["", "a", "1", "\x1b\n" * 60])
trends = st.builds(Trend, counts, st.lists(amounts, max_size=12).map(tuple))
gpus = st.builds(
    Gpu,
    names,
    util_readings=counts,
    clock_readings=counts,
    lost=st.booleans(),
    throttling=st.dictionaries(st.sampled_from(["thermal", "power"]), st.builds(Throttling, counts, amounts)),
    process_mib=st.dictionaries(names, amounts),
    **{f.name: maybe for f in dataclasses.fields(Gpu) if f.default is None},
)
ranks = st.builds(
    Rank,
    counts,
    host=names,
    pids=st.lists(counts, max_size=2).map(tuple),
    gpu=names,
    capability=st.sampled_from([None, "9.0", "x"]),
    steady_steps=counts,
    checkpoints=counts,
    restart_s=amounts,
    first_step_ms=maybe,
    phases_ms=st.dictionaries(st.sampled_from(PHASES), amounts),
    other_s=st.dictionaries(names, amounts),
    sections_ms=st.dictionaries(names, amounts),
    allocator_mib=st.fixed_dictionaries(
        {f"torch_{k}_mib": amounts for k in ("allocated", "reserved", "peak")}
    ),
    gpu_memory=trends,
    host_memory=trends,
    out_of_memory=st.sampled_from([None, "gpu", "host"]),
)
setting_names = "accelerator num_workers cpu_cores batch_size torch_cuda driver_cuda cuda_visible_devices"
summaries = st.builds(
    Summary,
    format=st.just(1),
    stage=st.sampled_from(["fit", "test"]),
    status=st.sampled_from(["finished", "failed"]),
    steps=counts,
    wall_s=amounts,
    budget_s=st.dictionaries(st.sampled_from(BUDGET), amounts),
    clock=st.sampled_from(["host", "device"]),
    unsaved=st.none() | st.builds(Unsaved, counts, amounts, st.booleans()),
    jobs=st.lists(st.builds(Job, names, names, maybe), max_size=1).map(tuple),
    settings=st.dictionaries(st.sampled_from(setting_names.split()), st.just("cpu") | names | counts | maybe),
    not_measured=st.lists(names, max_size=4).map(tuple),
    machine_gpus=st.lists(names, max_size=2).map(tuple),
    gpus=st.lists(gpus, max_size=2).map(tuple),
    ranks=st.lists(ranks, max_size=3).map(tuple),
)


@settings(max_examples=300)
@given(summaries)
def test_no_summary_makes_a_rule_or_a_view_raise(summary):
    judged = judge(summary)
    assert judged.verdict
    assert_fits_a_log(text.render(judged, saved_as="x" * 300, max_lines=20))
    saved = dataclasses.replace(judged, findings=())
    assert from_json(Summary, to_json(saved).encode()) == saved
    try:
        assert comparison_text.render(compare(judged, judged)).isascii()
    except comparison.NotComparable:
        assert not work.is_timed(judged)
