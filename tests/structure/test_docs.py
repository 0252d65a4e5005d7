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


def sections(name):
    """The text under each heading, up to the next."""
    return dict(re.findall(r"^#+ ([^\n]+)\n(.*?)(?=^#|\Z)", page(name), re.M | re.S))


def rows(heading):
    """The rows of the reference under that heading whose first cell is code."""
    lines = sections("docs/reference.md")[heading].splitlines()
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:3] == "| `")
    return {row[0].strip("`"): row[1:] for row in cells}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_the_options_and_their_defaults():
    documented = {name: eval(row[0].strip("`")) for name, row in rows("Options").items()}
    assert documented == {p.name: p.default for p in inspect.signature(GPUStatsMonitor).parameters.values()}
    assert all(f"`{group}`" in rows("Options")["stats"][1] for group in GROUPS)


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
    assert {key: row[0].strip("`") for key, row in rows("Keys").items()} == expected
    spread = page("docs/reference.md").partition("cover them all, for")[2].partition(".")[0]
    assert re.findall("`(.*?)`", spread) == [metric.key for metric in METRICS if metric.spread]
    assert all(f"device_id: 0/{m.legacy}" in page("docs/setups.md") for m in METRICS if m.legacy)


def test_the_findings():
    codes = {code for code, _ in (*order.FAULTS, *order.LOSSES, *order.CONSEQUENCES) if code}
    codes.add("killed")  # Only the commands give that one.
    assert sorted(re.findall(r"^### (.*)", page("docs/findings.md"), re.M)) == sorted(codes)
    for code in codes:
        assert all(part in sections("docs/findings.md")[code] for part in ("**When:**", "**Cure:**")), code


def test_the_hints():
    documented = re.findall(r"^\| `(\w+)` \|", sections("docs/findings.md")["Hints"], re.M)
    assert documented == [code for code, _ in order.HINTS]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", page(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for path in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page(path)):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {file}#{anchor}")
    assert not broken, "\n".join(broken)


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


@pytest.mark.parametrize("name", ["README.md", "docs/commands.md"])
def test_the_commands_parse(name):
    commands = re.findall(r"(?:^|&& |\$ )lightning-gpustats ([^#\n]+)", page(name), re.MULTILINE)
    assert commands
    for command in commands:
        assert parser().parse_args(shlex.split(command)).command


def test_every_command_has_a_section_with_its_flags():
    (commands,) = parser()._subparsers._group_actions
    for name, command in commands.choices.items():
        words = re.search(rf"^## {name}\n(.*?)(?=^## |\Z)", page("docs/commands.md"), re.M | re.S)[1]
        for action in command._actions:
            if action.dest != "help" and action.dest not in rows("Options"):
                assert all(flag in words for flag in action.option_strings), (name, action.dest)


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"&& (python -m pytest.*)", page("README.md"))
    assert command in page(".ci/run").splitlines()


def constant(path):
    """As in "_topics.accounting.MIN_STEPS", or with a dict's key behind it."""
    module, name, key = re.fullmatch(r"([a-z_.]+)\.(_?[A-Z][A-Z_0-9]+)\.?(\w*)", path).groups()
    value = getattr(importlib.import_module(f"lightning_gpustats.{module}"), name)
    return value[key] if key else value


# The heading, the words under it that state a number, and the constant that has that number.
THRESHOLDS = [
    ("Reading a verdict", "loss of 2.5%", "_records.findings.NOTABLE_SHARE"),
    ("Reading a verdict", "at least 80%", "_records.findings.HEALTHY_SHARE"),
    ("Reading a verdict", "1 ms a step", "_topics.accounting.TOY_LOSS_MS"),
    ("Reading a verdict", "30 s in all", "_topics.accounting.TOY_S"),
    ("Reading a verdict", "50 batches", "_topics.accounting.MIN_BATCHES"),
    ("Reading a verdict", "5 steps", "_topics.accounting.MIN_STEPS"),
    ("Reading a verdict", "10 steps", "_topics.accounting.MIN_LONG_STEPS"),
    ("Reading a verdict", "took 60 s", "_topics.accounting.MIN_LONG_S"),
    ("Reading a verdict", "under 5%", "_topics.blame.LEAST_SHARE"),
    ("Known calls", "50% of a loss", "_topics.call_advice.LEAST_SHARE_OF_LOSS"),
    ("Known calls", "60% of its time", "_topics.blame.MOST_OF_A_LINE"),
    ("Known calls", "12 samples", "_topics.accounting.MIN_SAMPLES"),
    ("slow_start", "5 s", "_topics.steps.rules.SLOW_START_S"),
    ("slow_start", "1 s", "_topics.steps.rules.NEEDLESS_START_S"),
    ("slow_start", "20%", "_topics.steps.rules.SLOW_START_SHARE"),
    ("slow_module", "10% of its rows", "_topics.modules.rules.FEW_ROWS_SHARE"),
    ("slow_module", "25% or more", "_records.modules.LEAST_IGNORED_SHARE"),
    ("slow_module", "1 ms a step", "_topics.modules.rules.LEAST_IGNORED_MS"),
    ("slow_module", "200 or more", "_topics.modules.rules.MANY_OPERATIONS"),
    ("slow_module", "8 times", "_topics.modules.rules.SLOW_FACTOR"),
    ("slow_module", "40% of the time", "_topics.modules.rules.SLOW_LAYER_SHARE"),
    ("recompiling", "4 times", "_topics.pauses.rules.MIN_RECOMPILES"),
    ("recompiling", "1 s", "_topics.pauses.rules.RECOMPILE_S"),
    ("recompiling", "10%", "_topics.pauses.rules.RECOMPILE_SHARE"),
    ("garbage_collection", "3 full", "_topics.pauses.rules.MIN_COLLECTIONS"),
    ("debug_mode", "60%", "_topics.pauses.debugging._LEAST_SHARE"),
    ("slowdown", "1.6 times", "_topics.steps.slowdown_rules.SPELL_FACTOR"),
    ("slowdown", "1.25 times", "_topics.steps.slowdown_rules.SLOWER_FACTOR"),
    ("slowdown", "cost 30 s", "_topics.steps.slowdown_rules.SPELL_S"),
    ("slowdown", "25%", "_topics.steps.slowdown_rules.LASTING_SHARE"),
    ("slowdown", "or 300 s", "_topics.steps.slowdown_rules.LASTING_S"),
    ("slowdown", "cost 10%", "_topics.steps.slowdown_rules.SLOWDOWN_SHARE"),
    ("stalls", "4 times", "_core.step_stalls.STALL_FACTOR"),
    ("stalls", "0.1 s more", "_core.step_stalls.STALL_S"),
    ("stalls", "lose 0.5 s", "_topics.steps.stall_rules.LEAST_LOST_S"),
    ("straggler", "20%", "_topics.accounting.LARGE_SHARE"),
    ("hang", "for 60 s", "_topics.hangs.patience.LEAST_S"),
    ("hang", "10 times", "_topics.hangs.patience.GAP_FACTOR"),
    ("hang", "is 600 s", "_topics.hangs.patience.FIRST_TIME_S"),
    ("hang", "75%", "_topics.hangs.stillness.BEFORE_TIMEOUT"),
    ("hang", "pause of 5 s", "_topics.hangs.stillness.INTERRUPTED_AFTER_S"),
    ("memory_growth", "48 steps", "_topics.memory.climbs.MIN_TREND_STEPS"),
    ("memory_growth", "64 MiB on the GPU", "_topics.memory.climbs.GROWTH_MIB.gpu"),
    ("memory_growth", "256 MiB in the training", "_topics.memory.climbs.GROWTH_MIB.host"),
    ("memory_growth", "or 192 MiB", "_topics.memory.growth_rules.WORKERS_MIB"),
    ("memory_growth", "768 MiB on the host", "_core.resources.SURGE_MIB"),
    ("out_of_memory", "20% of the card", "_topics.memory.exhaustion_rules.OTHERS_SHARE"),
    ("out_of_memory", "fragmentation of 20%", "_topics.memory.exhaustion_rules.FRAGMENTED_SHARE"),
    ("open_files", "25%", "_topics.resources.rules.FILES_SHARE_OF_LIMIT"),
    ("open_files", "by 32", "_topics.resources.rules.LEAST_FILES"),
    ("nan_loss", "20 readings", "_records.resources.LEAST_READINGS"),
    ("killed", "90%", "_records.resources.NEAR_LIMIT"),
    ("unsaved_progress", "20 steps", "_topics.endings.rules.UNSAVED_STEPS"),
    ("unsaved_progress", "60 s", "_topics.endings.rules.UNSAVED_S"),
    ("thermal_throttling", "under 85%", "_topics.gpu.fault_rules.FALLEN"),
    ("thermal_throttling", "2 readings", "_topics.gpu.fault_rules.MIN_READINGS"),
    ("thermal_throttling", "25% of all", "_topics.gpu.fault_rules.THROTTLED_SHARE"),
    ("power_throttling", "under 85%", "_topics.gpu.fault_rules.FALLEN"),
    ("power_throttling", "2 readings", "_topics.gpu.fault_rules.MIN_READINGS"),
    ("power_throttling", "25% of all", "_topics.gpu.fault_rules.THROTTLED_SHARE"),
    ("power_throttling", "under 60%", "_topics.gpu.fault_rules.FALLEN_AT_STOCK_CAP"),
    ("power_throttling", "75 W", "_topics.gpu.fault_rules.SLOT_POWERED_W"),
    ("gpu_shared", "512 MiB", "_topics.gpu.fault_rules.FOREIGN_MIB"),
    ("Hints", "need 70%", "_topics.accounting.LIMITING_SHARE"),
    ("Hints", "15% of a step", "_topics.throughput.rules.OPTIMIZER_SHARE"),
    ("Hints", "Validation takes 5%", "_topics.host.rules.VALIDATION_SHARE"),
    ("Hints", "4 times", "_topics.headroom.SMALLER_BATCH_FACTOR"),
    ("Hints", "peaks at 25%", "_topics.throughput.rules.MEMORY_SHARE"),
    ("Hints", "under 40%", "_topics.throughput.rules.GOOD_MFU_PCT"),
    ("Hints", "75% of the card", "_topics.headroom.USABLE_SHARE"),
    ("status", "stopped for 60 s", "_outputs.liveness.LEAST_SILENCE_S"),
    ("status", "after 300 s", "_outputs.liveness.SILENCE_WITHOUT_HEARTBEAT_S"),
    ("trace", "wait 10%", "_traces.rank_rules.STRAGGLER_SHARE"),
    ("trace", "25% of the trace", "_traces.rules._SLOW_START_SHARE"),
    ("compare", "differs by 10%", "_outputs.caveats.OTHER_WORK_SHARE"),
    ("A gate for CI", "below 95%", "_outputs.noise.CONFIDENCE"),
    ("A gate for CI", "at most 25%", "_outputs.noise.MOST_NOISE"),
]


def test_the_thresholds():
    under = sections("docs/findings.md") | sections("docs/commands.md")
    for heading, words, path in THRESHOLDS:
        assert re.search(rf"(?<![\w.]){re.escape(words)}(?!\w)", " ".join(under[heading].split())), path
        number, unit = re.search(r"([\d.]+) ?(%|(?:ms|s|MiB|W)\b)?", words).groups()
        is_share = unit == "%" and not path.endswith("_PCT")
        assert constant(path) == pytest.approx(float(number) / (100 if is_share else 1)), path
        assert unit in (None, "%") or f"_{unit.upper()}" in path, path
