"""The nvidia-smi source: one run of it for each pass."""

import os
from collections.abc import Sequence
from dataclasses import replace

from lightning_gpustats._records.metrics import MEMORY_KEYS, Metric
from lightning_gpustats._topics.gpu.driver.nvidia import smi_output
from lightning_gpustats._topics.gpu.driver.nvidia.child import CannotRun, ChildRunner
from lightning_gpustats._topics.gpu.driver.nvidia.locate import smi_candidates
from lightning_gpustats._topics.gpu.driver.source import Card, Driver, DriverError, Sample

OPEN_TIMEOUT_S = 30.0
"""Without persistence mode, the first run on a large machine can take this long."""
READ_TIMEOUT_S = 10.0

# fmt: off
_FIELDS = {
    "util_pct": "utilization.gpu", "mem_busy_pct": "utilization.memory", "fan_pct": "fan.speed",
    "mem_used_mib": "memory.used", "mem_free_mib": "memory.free", "mem_total_mib": "memory.total",
    "temp_c": "temperature.gpu", "mem_temp_c": "temperature.memory", "power_w": "power.draw",
    "power_limit_w": "enforced.power.limit", "default_power_limit_w": "power.default_limit",
    "sm_clock_mhz": "clocks.sm", "mem_clock_mhz": "clocks.mem", "max_sm_clock_mhz": "clocks.max.sm",
    "clock_reasons": "clocks_throttle_reasons.active",
    "power_throttled_pct": "clocks_event_reasons_counters.sw_power_cap",
    "thermal_throttled_pct": "clocks_event_reasons_counters.sw_thermal_slowdown",
    "ecc_corrected": "ecc.errors.corrected.volatile.total",
    "ecc_uncorrected": "ecc.errors.uncorrected.volatile.total",
}
# fmt: on
_SCALES = {"power_throttled_pct": 1e-4, "thermal_throttled_pct": 1e-4}  # From microseconds.


class SmiSource:
    def __init__(self, metrics: Sequence[Metric], *, hint: str | None, processes: bool = False) -> None:
        self.unreachable: tuple[str, ...] = ()
        self._keys = [metric.key for metric in metrics]
        self._hint = hint
        self._runner = ChildRunner()
        self._program = ""
        self._boards: dict[str, Card] = {}
        self._unknown_fields: set[str] = set()
        self._has_worked: set[tuple[str, str]] = set()
        self._lacking: set[tuple[str, str]] = set()

    def open(self) -> Driver:
        places = [str(path) for path in smi_candidates(self._hint)]
        failures = []
        for program in filter(os.path.isfile, places):
            self._program = program
            try:
                return self._list_boards()
            except CannotRun as error:
                failures.append(str(error))
        folders = ", ".join(dict.fromkeys(map(os.path.dirname, places)))
        raise DriverError("; ".join(failures) or f"not found in {folders}")

    def _list_boards(self) -> Driver:
        rows, text = self._query(["index", "driver_version", "mig.mode.current", "name"], [], OPEN_TIMEOUT_S)
        self.unreachable = smi_output.unreachable(text)
        self._boards = {}
        for uuid, row in rows.items():
            index = smi_output.number(row["index"])
            if index is not None:
                is_partitioned = row.get("mig.mode.current") == "Enabled"
                self._boards[uuid] = Card(
                    uuid, row["name"], int(index), board=uuid, partitioned=is_partitioned
                )
        version = next(iter(rows.values())).get("driver_version")
        return Driver("nvidia-smi", self._program, version, cuda_version=None)

    def cards(self) -> list[Card]:
        return list(self._boards.values())

    def find(self, uuid: str) -> Card | None:
        if uuid.startswith("MIG-") and any(board.partitioned for board in self._boards.values()):
            return next((card for card in self._all_slices() if card.uuid == uuid), None)
        return self._boards.get(uuid)

    def slices(self, board: Card) -> list[Card]:
        return [card for card in self._all_slices() if card.board == board.uuid]

    def _all_slices(self) -> list[Card]:
        _, listing = self._run(["-L"], OPEN_TIMEOUT_S)
        return [
            replace(self._boards[board], uuid=uuid, name=f"{self._boards[board].name} {profile}")
            for uuid, (board, profile) in smi_output.slices(listing).items()
            if board in self._boards
        ]

    def read(self, cards: Sequence[Card], *, brief: bool = False) -> dict[str, Sample]:
        wanted = {
            card: [key for key in self._keys if (card.uuid, key) not in self._lacking] for card in cards
        }
        fields = dict.fromkeys(_FIELDS[key] for keys in wanted.values() for key in keys if key in _FIELDS)
        boards = ",".join(dict.fromkeys(card.board for card in cards))
        # A machine's only GPU needs no id, and Jetson's would not be known by ours.
        is_alone = len(self._boards) == 1 and not self.unreachable
        rows, text = self._query(list(fields), [] if is_alone else [f"--id={boards}"], READ_TIMEOUT_S)
        remarks = "\n".join(line for line in text.splitlines() if not line.startswith("GPU-"))
        why_absent = smi_output.cause(remarks or "nvidia-smi does not list it")
        samples = {}
        for card, keys in wanted.items():
            if card.board in rows:
                samples[card.uuid] = self._sample(card, keys, rows[card.board])
            else:
                samples[card.uuid] = Sample(faults=dict.fromkeys(keys, why_absent))
        return samples

    def _sample(self, card: Card, keys: Sequence[str], row: dict[str, str]) -> Sample:
        sample = Sample()
        for key in keys:
            # nvidia-smi tells the memory of the whole board, which is not a slice's.
            of_board_only = card.uuid != card.board and key in MEMORY_KEYS
            cell = "N/A" if of_board_only else row.get(_FIELDS.get(key, ""), "N/A")
            if (value := smi_output.number(cell)) is not None:
                sample.values[key] = value * _SCALES.get(key, 1.0)
                self._has_worked.add((card.uuid, key))
            elif smi_output.is_unsupported(cell) and (card.uuid, key) not in self._has_worked:
                sample.lacking.add(key)
                self._lacking.add((card.uuid, key))
            else:
                sample.faults[key] = smi_output.cause(cell)
        return sample

    def _query(
        self, fields: list[str], options: list[str], timeout_s: float
    ) -> tuple[dict[str, dict[str, str]], str]:
        """Returns the rows by UUID, and the whole output.

        One unknown field fails the query, so it is dropped.
        """
        while True:
            known = ["uuid", *(field for field in fields if field not in self._unknown_fields)]
            query = [f"--query-gpu={','.join(known)}", "--format=csv,noheader,nounits", *options]
            code, text = self._run(query, timeout_s)
            # The exit code proves nothing: errors come with 0, and good rows beside a lost card without.
            if rows := smi_output.rows(text, known):
                return rows, text
            unknown = smi_output.unknown_field(text)
            if unknown is None or unknown not in known[1:]:
                raise DriverError(smi_output.cause(text.strip() or f"nvidia-smi exited with code {code}"))
            self._unknown_fields.add(unknown)

    def _run(self, arguments: list[str], timeout_s: float) -> tuple[int, str]:
        code, output = self._runner.run([self._program, *arguments], timeout_s)
        return code, smi_output.decode(output)

    def abort(self) -> None:
        self._runner.abort()

    def close(self) -> None:
        """Does nothing, since no child outlives the call that started it."""
