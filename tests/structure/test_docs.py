"""The manual says what the code does."""

import importlib
import inspect
import re
import shlex

import pytest
import yaml

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._cli.main import parser
from lightning_gpustats._outputs import files
from lightning_gpustats._records.labels import PHASES
from lightning_gpustats._records.metrics import METRICS
from lightning_gpustats._records.options import GROUPS
from lightning_gpustats._topics import order
from tests.adapters.test_lightning_cli import lightning_cli
from tests.helpers import ROOT, Model, loader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def rows(name):
    """The tables' rows whose first cell is code."""
    cells = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in page(name).splitlines()
        if line[:3] == "| `"
    )
    return {row[0].strip("`"): row[1:] for row in cells}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_the_options_and_their_defaults():
    documented = {name: eval(row[0].strip("`")) for name, row in rows("docs/options.md").items()}
    assert documented == {p.name: p.default for p in inspect.signature(GPUStatsMonitor).parameters.values()}
    assert all(f"`{group}`" in page("docs/options.md") for group in GROUPS)


def test_the_keys_and_their_groups():
    expected = {f"gpu0/{metric.key}": metric.group for metric in METRICS if metric.group}
    expected |= {f"time/{phase}_ms": "step_breakdown" for phase in ("step", "backward_wait", *PHASES)}
    expected |= {
        f"throughput/{key}": "step_breakdown" for key in ("tokens_per_s", "padding_pct", "tflops", "mfu_pct")
    }
    expected |= {f"time/{kind}_step_ms": f"{kind}_step_time" for kind in ("intra", "inter")}
    expected |= {"time/samples_per_s": "step_breakdown", "host/cpu_pct": "host", "host/rss_mib": "host"}
    expected["host/workers_rss_mib"] = "host"
    expected["time/job_samples_per_s"] = "step_breakdown"
    expected["section/<name>_ms"] = "section()"
    assert {key: row[0].strip("`") for key, row in rows("docs/keys.md").items()} == expected
    spread = page("docs/keys.md").partition("cover them all, for")[2].partition(".")[0]
    assert re.findall("`(.*?)`", spread) == [metric.key for metric in METRICS if metric.spread]
    assert all(f"device_id: 0/{m.legacy}" in page("docs/migrating.md") for m in METRICS if m.legacy)


def test_the_findings():
    codes = {code for code, _ in (*order.FAULTS, *order.LOSSES, *order.CONSEQUENCES) if code} | {
        "killed"
    }  # Readers give that.
    sections = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", page("docs/findings.md"), re.M | re.S))
    assert set(sections) == set(codes)
    for code, words in sections.items():
        assert all(part in words for part in (f"Verdict    {code}", "**When:**", "**Cure:**")), code


def anchors(path):
    headings = re.findall(r"^#+ (.*)", page(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for path in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page(path)):
            target = path.parent / file if file else path
            assert target.exists(), f"{path.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{path.name}: {file}#{anchor}"


def test_the_readmes_python(gpu):
    del gpu.uuids[1:]  # With more, the Trainer would start this program again for each.
    scope = {"model": Model(), "dataloader": loader(60)}
    for block in blocks("README.md", "python"):
        exec(block, scope)
    assert files.read("lightning_logs").steps == 60


def test_the_readmes_yaml(clock, monkeypatch, tmp_path):
    (block,) = blocks("README.md", "yaml")
    assert yaml.safe_load(block)
    (tmp_path / "readme.yaml").write_text(block)
    lightning_cli(monkeypatch, "--config", "readme.yaml", "--trainer.max_steps=5")
    assert files.read("lightning_logs").steps == 5


@pytest.mark.parametrize(
    "name", ["README.md", "docs/reports.md", "docs/platforms.md", "docs/status.md", "docs/comparing.md"]
)
def test_the_commands_parse(name):
    commands = re.findall(r"(?:^|&& |\$ )lightning-gpustats ([^#\n]+)", page(name), re.MULTILINE)
    assert commands
    for command in commands:
        assert parser().parse_args(shlex.split(command)).command


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"&& (python -m pytest.*)", page("README.md"))
    assert command in page(".ci/run").splitlines()


def constant(path):
    """As in "_topics.accounting.MIN_STEPS", or with a dict's key behind it."""
    module, name, key = re.fullmatch(r"([a-z_.]+)\.(_?[A-Z][A-Z_0-9]+)\.?(\w*)", path).groups()
    value = getattr(importlib.import_module(f"lightning_gpustats.{module}"), name)
    return value[key] if key else value


def test_the_thresholds():
    table = [line for line in page("docs/thresholds.md").splitlines() if line.startswith("| ")][1:]
    assert table
    for line in table:
        number, unit, path = re.search(r"\| ([\d.]+) ?(%|ms|s|MiB|W)? \| `(\S+)` \|$", line).groups()
        is_share = unit == "%" and not path.endswith("_PCT")
        assert constant(path) == pytest.approx(float(number) / (100 if is_share else 1)), path
        assert unit in (None, "%") or f"_{unit.upper()}" in path, path


def test_a_finding_leaves_its_numbers_to_the_table_of_thresholds():
    conditions = re.findall(r"\*\*When:\*\*(.*?)\*\*Cure", page("docs/findings.md"), re.S)
    assert conditions
    assert [words for words in conditions if re.search(r"\d", re.sub("`.*?`", "", words))] == []
