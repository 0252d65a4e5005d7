"""Any layout of a trace is read, and bad input gets one line."""

import codecs
import gzip
import json
import sys
from pathlib import Path

import pytest

from lightning_gpustats._cli.main import main
from lightning_gpustats._traces import blocks, recording
from lightning_gpustats._traces.errors import UnreadableTrace
from lightning_gpustats._traces.explain import explain
from tests.helpers import python
from tests.traces.writing import A100, Program, healthy

WHOLE = healthy().text().encode()
EVENTS = b'{"traceEvents":['


def read(data):
    Path("trace.json").write_bytes(data)
    return explain(["trace.json"])


def refusal(capsys, *paths):
    assert main(["trace", *map(str, paths)]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    (line,) = err.splitlines()
    return line


@pytest.mark.parametrize("block_bytes", [7, 64, 500])
@pytest.mark.parametrize("layout", [{"indent": 2}, {"separators": (",", ":")}, {"sort_keys": True}])
def test_where_the_text_is_cut_changes_nothing(monkeypatch, layout, block_bytes):
    program = healthy()
    lookalikes = [{"ph": "X", "cat": "kernel", "name": "no event", "ts": 0, "dur": 1}] * 6
    program.header |= {"before": lookalikes, "deviceProperties": [{**A100, "id": 1}, A100]}
    program.kernel(1, name='}, {"ph": "X"}]} },{')["args"]["inside"] = lookalikes
    program.kernel(1)
    trace = {**program.header, "traceEvents": program.events, "z": lookalikes, "distributedInfo": {"rank": 5}}
    data = json.dumps(trace, **layout).encode()
    in_one_piece = read(data)
    assert (in_one_piece.ranks[0].rank, in_one_piece.ranks[0].total_ms) == (5, 42)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    assert read(data) == in_one_piece


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(WHOLE),
        codecs.BOM_UTF8 + WHOLE,
        WHOLE.replace(b'"args": {"', b'"args": {"memory bandwidth (GB/s)": inf, "'),
        WHOLE.replace(b'"args": {"', b'"args": {"note": "raw\x01\ttext", "'),
        WHOLE.replace(b"_SingleProcess", b"_SingleProcess\xff"),
        WHOLE.replace(b'"schemaVersion": 1', b'"distributedInfo": {"rank": "first"}'),
    ],
    ids=["gzip under another name", "a BOM", "inf", "control characters", "not UTF-8", "an odd rank"],
)
def test_harmless_flaws_are_read(data):
    assert read(data) == read(WHOLE)


def with_event(**fields):
    program = healthy()
    program.kernel(1).update(fields)
    return program.text().encode()


BAD_FILES = {
    "empty": (b"", "it is empty"),
    "blank": (b" \n", "it is empty"),
    "cut": (WHOLE[:-200], "it is cut off"),
    "cut in its header": (WHOLE[:40], "it is cut off"),
    "cut gzip": (gzip.compress(WHOLE)[:-30], "it is cut off"),
    "damaged gzip": (gzip.compress(WHOLE)[:-8] + bytes(8), "gzip data is damaged"),
    "damaged": (WHOLE.replace(b'"dur"', b"dur", 1), "its JSON is damaged"),
    "two traces": (WHOLE + WHOLE, "its JSON is damaged"),
    "binary": (bytes(range(256)), "not a torch.profiler trace"),
    "a report": (b'{"format": 1}', "not a torch.profiler trace"),
    "a browser's": (EVENTS + b'{"ph":"X","cat":"v8","ts":1,"dur":1}]}', "not a torch.profiler trace"),
    "UTF-16": (WHOLE.decode().encode("utf-16"), "save it as UTF-8"),
    "deep": (EVENTS + b'{"ph":"X","x":' + b"[" * 200_000, "nested too deeply"),
    "no list of events": (b'{"traceEvents": 3}', "never writes"),
    "a time as text": (with_event(ts="soon"), "event.ts"),
    "a number as name": (with_event(name=3), "event.name"),
    "a list as id": (with_event(args={"correlation": []}), "event.args.correlation"),
    "a huge time": (with_event(dur=1e308), "event.dur"),
    "NaN": (with_event(dur=float("nan"), name="a\n\x1b[2J"), "is not a number (a\\n\\x1b[2J)"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file(capsys, case):
    data, reason = BAD_FILES[case]
    Path("bad.json").write_bytes(data)
    line = refusal(capsys, "bad.json")
    assert line.startswith("lightning-gpustats: cannot read bad.json: ")
    assert reason in line


def test_what_is_no_file(capsys):
    assert "no such file or folder" in refusal(capsys, healthy().save(), "absent.json")
    Path("logs").mkdir()
    Path("logs/gpustats.json").write_text('{"format": 1}')
    assert "the folder holds no torch.profiler trace" in refusal(capsys, "logs")


def test_the_limits(capsys, monkeypatch):
    with open("huge.json", "wb") as file:
        file.truncate(blocks.MAX_GIB * 2**30 + 1)  # A sparse file, which takes no room.
    assert "larger than 8 GiB" in refusal(capsys, "huge.json")
    monkeypatch.setattr(recording, "MAX_EVENTS", 10)
    assert "over 10 events" in refusal(capsys, healthy().save())


def test_a_large_trace_that_is_cut_off_is_refused_before_it_is_read():
    Path("cut.json").write_bytes(EVENTS + ONE_CALL * 300_000)
    progress = []
    with pytest.raises(UnreadableTrace, match="cut off"):
        explain(["cut.json"], lambda path, done: progress.append(done))
    assert progress == []


def test_a_folders_other_files_are_passed_over_but_a_cut_trace_is_not(capsys):
    for number in (10, 2):
        healthy().save(f"logs/version_0/worker{number}.pt.trace.json")
    Path("logs/version_0/gpustats.json").write_text('{"format": 1}')
    Path("logs/version_0/hparams.yaml").write_text("{}")
    trace = explain(["logs"])
    assert [Path(rank.file).name for rank in trace.ranks] == [
        "worker2.pt.trace.json",
        "worker10.pt.trace.json",
    ]
    assert trace.not_measured[-1] == "Not traces, so passed over: gpustats.json"
    Path("logs/version_0/worker3.json").write_bytes(WHOLE[:-200])
    assert "worker3.json: it is cut off" in refusal(capsys, "logs")


def test_a_trace_with_no_events_says_so():
    assert Program().explained().verdict == "not enough to tell: the trace has no GPU kernels"


UNDER_A_CAP = """
import resource, sys
import lightning_gpustats._traces.explain
from lightning_gpustats._cli.main import main

with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + int(sys.argv[1]) * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
print([main(["trace", path]) for path in sys.argv[2:]])
"""
ONE_CALL = b'{"ph":"X","cat":"cuda_runtime","name":"cudaEventQuery","ts":1,"dur":1},'


def bomb(name, start, filling, mib):
    """gzip members may follow each other, so one that is packed once serves many times."""
    member = gzip.compress(filling * (2**20 // len(filling)))
    Path(name).write_bytes(gzip.compress(start) + member * mib)
    return name


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_bombs_are_refused_in_bounded_memory():
    Path("lists.json").write_bytes(b"[" + b"[]," * 5_000_000 + b"[]]")
    Path("events.json").write_bytes(EVENTS + b"[]," * 5_000_000 + b"[]]}")
    reasons = {
        "lists.json": "not a torch.profiler trace",
        "events.json": "never writes",
        bomb("zeros.gz", b"", b"\0", 2000): "not a torch.profiler trace",
        bomb("spaces.gz", EVENTS, b" ", 2000): "over 16 MiB",
        bomb("calls.gz", EVENTS, ONE_CALL, 2000): "over 200 times its size",
    }
    result = python("-c", UNDER_A_CAP, 200, *reasons)
    assert result.stdout == f"{[2] * len(reasons)}\n"
    for line, reason in zip(result.stderr.splitlines(), reasons.values(), strict=True):
        assert reason in line


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_trace_may_be_larger_than_the_memory_but_what_is_kept_of_it_may_not():
    program = healthy()
    for _ in range(30_000):
        program.add("cpu_op", "aten::view", 0, 0.001, {"Input Dims": "1, " * 400})
    assert program.save().stat().st_size > 32 * 2**20
    result = python("-c", UNDER_A_CAP, 16, "trace.json", bomb("calls.gz", EVENTS, ONE_CALL, 60))
    assert result.stdout.endswith("[0, 2]\n")
    (line,) = result.stderr.splitlines()
    assert "it needs more memory" in line
