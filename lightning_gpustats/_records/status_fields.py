"""The few fields of a report that `status` shows. Decoding these alone is many times quicker."""

from dataclasses import dataclass

import msgspec

from lightning_gpustats._records import codec, report_json
from lightning_gpustats._records.report import FORMAT, Summary


@dataclass(frozen=True)
class _Hang:
    still_s: float


@dataclass(frozen=True)
class _Rank:
    step_ms: float = 0.0


@dataclass(frozen=True)
class _Gpu:
    util_pct: float | None = None
    any_util_pct: float | None = None


@dataclass(frozen=True)
class StatusFields:
    """The fields that `status` reads. Each field is that of `Summary`."""

    format: int
    stage: str
    status: str
    steps: int
    step: int | None = None
    verdict: str = ""
    run_id: str = ""
    updated: str = ""
    remaining_s: float | None = None
    is_status_sure: bool = True
    hang: _Hang | None = None
    ranks: tuple[_Rank, ...] = ()
    gpus: tuple[_Gpu, ...] = ()

    @property
    def last_step(self) -> int | None:
        """The last step's number. Earlier releases stored only the count."""
        return self.steps - 1 if self.step is None and self.steps else self.step

    @property
    def step_ms(self) -> float:
        return self.ranks[0].step_ms if self.ranks else 0.0

    @property
    def util_pct(self) -> float | None:
        readings = [gpu.any_util_pct if gpu.util_pct is None else gpu.util_pct for gpu in self.gpus]
        known = [pct for pct in readings if pct is not None]
        return sum(known) / len(known) if known else None


_decode = msgspec.json.Decoder(StatusFields).decode


def read_status_fields(data: bytes) -> StatusFields:
    """Reads only what `status` needs of a report, or raises UnreadableReport.

    Whatever is unusual is left to the full reader, which says what is wrong.
    """
    if report_json.has_size_of_report(data):
        try:
            fields = _decode(data)
            codec.refuse_wild_numbers(fields)
        except (msgspec.DecodeError, ValueError, RecursionError):
            pass
        else:
            if fields.format == FORMAT:
                return fields
    return msgspec.convert(report_json.from_json(Summary, data), StatusFields, from_attributes=True)
