"""Builds the simulated driver (nvml.c, smi.c) and controls its state."""

import importlib.metadata
import mmap
import subprocess
from array import array
from math import nan
from pathlib import Path

HERE = Path(__file__).parent
MAX_CARDS, MAX_PROCESSES = 16, 4
MAX_SPANS = 2048
"""How many of its latest busy stretches a card remembers."""
NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN = 3, 4, 15, 18, 999
HANG_IN_SENSORS, HANG_EVERYWHERE = 1, 2
NAME_NOT_UTF8 = 3

# fmt: off
GLOBALS = [
    "cards", "driver", "cuda", "virtual_now", "init_error", "hang", "shutdowns_in_flight", "gpm_buffers",
    "smi_runs", "smi_latency", "smi_error", "smi_floods", "smi_windows", "bare_uuids",
    "memory_v2_error", "library_error",
]
CALLS = [
    "utilization", "memory", "fan", "power", "temperature", "sm_clock", "mem_clock", "max_clock", "reasons",
    "processes", "gpm_support", "gpm_sample", "fields", "mem_temp", "energy", "power_time", "heat_time",
    "ecc_corrected", "ecc_uncorrected", "limit", "default_limit", "samples",
]
GEFORCE = {
    "name": 1, "mem_total": 8192, "mem_used": 2000, "fan": 38, "mem_temp": nan, "ecc_corrected": nan,
    "ecc_uncorrected": nan, "gpm": nan,
}
UNIFIED_MEMORY = {**GEFORCE, "name": 2, "mem_total": nan, "fan": nan, "mean_power": nan}
MIG = {"slices": 3}


def h100(index):
    """Every reading differs from card to card, so that a mix-up shows.

    Once the stand-in for CUDA has a context on a card, its utilization is `busy_util` times the share of
    the time for which it was busy. A real card's `busy_util` is 100. It keeps its last `buffered` samples.
    """
    return {
        "name": 0, "error": 0, "slices": 0, "util": 80 + index, "mem_busy": 30 + index, "mem_total": 81559,
        "mem_used": 10000 + 1000 * index, "fan": nan, "temp": 50 + index, "mem_temp": 60 + index,
        "power": 300 + 10 * index, "mean_power": 400 + 10 * index, "power_share": 0, "heat_share": 0,
        "counters_since": 0, "reasons": 0, "sm_clock": 1980 - 15 * index, "mem_clock": 2619 - index,
        "max_sm_clock": 1980, "limit": 700, "default_limit": 700, "ecc_corrected": 7, "ecc_uncorrected": 1,
        "gpm": 10 + index, "handle_error": 0, "has_context": 0, "is_util_scripted": 0, "own_now": 0,
        "spans_begun": 0, "busy_util": 80 + index, "buffered": 84,
    }
# fmt: on


VALUES = list(h100(0))
COUNTS, ERRORS, LATENCIES, PROCESSES = (len(VALUES) + n * len(CALLS) for n in range(4))
SPANS = PROCESSES + 2 * MAX_PROCESSES
CARD_SLOTS = SPANS + 2 * MAX_SPANS
STATE_BYTES = 8 * (len(GLOBALS) + MAX_CARDS * CARD_SLOTS)


def uuid(card, piece=0):
    return f"{'MIG' if piece else 'GPU'}-{0xA0A0 + 0x101 * card:04x}{piece:04x}-5a5a-4bcd-8ef0-123456789abc"


def build(folder, *, windows=False):
    """Puts the library in lib/, an older one in old/ and nvidia-smi in bin/."""
    (header,) = (file for file in importlib.metadata.files("nvidia-nvml-dev") if file.name == "nvml.h")
    sizes = ["MAX_PROCESSES", "COUNTS", "ERRORS", "LATENCIES", "PROCESSES", "CARD_SLOTS", "STATE_BYTES"]
    sizes += ["MAX_SPANS", "SPANS"]
    slots = {"GLOBALS": len(GLOBALS), **{name: globals()[name] for name in sizes}}
    for prefix, names in (("G", GLOBALS), ("V", VALUES), ("C", CALLS)):
        slots.update({f"{prefix}_{name}": slot for slot, name in enumerate(names)})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "layout.h").write_text("".join(f"#define {name} {slot}\n" for name, slot in slots.items()))
    library, program = ("nvml.dll", "nvidia-smi.exe") if windows else ("libnvidia-ml.so.1", "nvidia-smi")
    compiler = ["x86_64-w64-mingw32-gcc", "-static"] if windows else ["cc", "-fPIC"]
    for source, target, flags in (
        ("nvml.c", folder / "lib" / library, ["-shared"]),
        ("nvml.c", folder / "old" / library, ["-shared", "-DOLD_DRIVER"]),
        ("smi.c", folder / "bin" / program, []),
    ):
        target.parent.mkdir(exist_ok=True)
        includes = [f"-I{folder}", f"-I{Path(header.locate()).parent}"]
        libraries = ["-lm", "-lpthread"]
        subprocess.run(
            [*compiler, "-w", *flags, *includes, HERE / source, "-o", target, *libraries], check=True
        )


class Driver:
    """The state that the library shares with every process whose SIM_NVML_STATE is `path`."""

    def __init__(self, path):
        self.path = Path(path)
        if not self.path.exists():
            self.path.write_bytes(bytes(STATE_BYTES))
        with open(path, "r+b") as file:
            self._slots = memoryview(mmap.mmap(file.fileno(), STATE_BYTES)).cast("d")

    def reset(self, cards=4):
        self._slots[:] = array("d", bytes(STATE_BYTES))
        self.set(cards=cards, driver=590, cuda=13010)
        for index in range(MAX_CARDS):
            self._fill(index, 0, VALUES, h100(index))

    def set(self, **values):
        for name, value in values.items():
            self._slots[GLOBALS.index(name)] = value

    def get(self, name):
        return self._slots[GLOBALS.index(name)]

    def set_card(self, card, **values):
        """A `util` that is given here is read as it is, whatever the card does."""
        if "util" in values:
            values["is_util_scripted"] = 1
        self._fill(card, 0, VALUES, values)

    def begin_span(self, card, start):
        """Notes that the card is busy from this time on. Gives what `end_span` takes."""
        counter = self._slot(card, VALUES.index("spans_begun"))
        span = self._slot(card, SPANS + 2 * (int(self._slots[counter]) % MAX_SPANS))
        self._slots[counter] += 1
        self._slots[span] = start
        return span

    def end_span(self, span, end):
        self._slots[span + 1] = end

    def forget_spans(self, card):
        first = self._slot(card, SPANS)
        self._slots[first : first + 2 * MAX_SPANS] = array("d", bytes(16 * MAX_SPANS))

    def fail(self, card, **error_by_call):
        self._fill(card, ERRORS, CALLS, error_by_call)

    def delay(self, card, **seconds_by_call):
        self._fill(card, LATENCIES, CALLS, seconds_by_call)

    def set_processes(self, card, mib_by_pid):
        for offset, value in enumerate(number for pair in mib_by_pid.items() for number in pair):
            self._slots[self._slot(card, PROCESSES + offset)] = value

    def calls(self, card):
        """How often each sensor of this card has been read."""
        counts = {name: int(self._slots[self._slot(card, COUNTS + n)]) for n, name in enumerate(CALLS)}
        return {name: count for name, count in counts.items() if count}

    def _fill(self, card, start, names, values):
        for name, value in values.items():
            self._slots[self._slot(card, start + names.index(name))] = value

    def _slot(self, card, offset):
        return len(GLOBALS) + card * CARD_SLOTS + offset


def environment(folder, base):
    """For a child process whose pynvml is to find the library built in `folder` by its own search."""
    return {**base, "LD_LIBRARY_PATH": str(folder / "lib"), "SIM_NVML_STATE": str(folder / "state")}
