"""Each scripted run charts and reports what it did when it was stored."""

import dataclasses
import json
import os
from pathlib import Path

import pytest

from tests.scripted.runs import RUNS

FOLDER = Path(__file__).parent / "expected"
OF_THIS_MACHINE = {
    *(
        "run_id",
        "started",
        "updated",
        "version",
        "host",
        "pids",
        "host_memory",
        "host_mib",
        "newly_reserved_mib",
        "collections",
        "owners",
        "resources",
        "open_files",
        "busy_threads",
    ),
    *("python", "torch", "lightning", "torch_threads", "cpu_affinity", "cpu", "git_commit", "file", "line"),
}
"""Fields that the script does not settle."""


def settled(value):
    """As plain values, with sums rounded so that their order does not show."""
    if isinstance(value, dict):
        return {str(key): settled(item) for key, item in value.items() if key not in OF_THIS_MACHINE}
    if isinstance(value, list | tuple):
        return [settled(item) for item in value]
    return round(value, 5) + 0.0 if isinstance(value, float) else value


def one_entry_to_a_line(groups):
    """JSON whose diff shows which field or key has changed."""
    blocks = []
    for title, entries in groups.items():
        lines = [f"{json.dumps(key)}: {json.dumps(entries[key], sort_keys=True)}" for key in sorted(entries)]
        blocks.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
    return "{" + ",\n".join(blocks) + "}\n"


def without_new_fields(found, expected):
    """A field that a record has gained changes nothing that was stored."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {key: without_new_fields(found[key], expected[key]) for key in found if key in expected}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(without_new_fields, found, expected))
    return found


@pytest.mark.parametrize("name", RUNS)
def test_a_scripted_run(gpu, monkeypatch, name):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    summary, series = RUNS[name]()

    report = settled(dataclasses.asdict(summary))
    (rank,) = report.pop("ranks")
    lines = [line for line in str(summary).splitlines() if not line.startswith("  Where")]
    found = {
        "charts": settled({key: series[key] for key in series if "host/" not in key and key != "loss"}),
        "text": {f"{number:02}": line for number, line in enumerate(lines)},
        "report": report,
        "rank": rank,
    }
    path = FOLDER / f"{name}.json"
    if os.environ.get("UPDATE_SCRIPTED"):
        path.write_text(one_entry_to_a_line(found))
    for title, expected in json.loads(path.read_text()).items():
        if title in ("charts", "text"):
            assert found[title].keys() == expected.keys(), title
        for key in expected:
            value = found[title][key]
            shown = value if title == "charts" else without_new_fields(value, expected[key])
            assert shown == expected[key], f"{title}: {key}"
