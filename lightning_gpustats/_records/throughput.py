"""What a rank got done in its steady steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Throughput:
    tokens_per_s: float | None = None
    padding_pct: float | None = None
    tflops: float | None = None
    mfu_pct: float | None = None
    peak_tflops: float | None = None
    peak_dtype: str | None = None
    """The dtype that the peak is for, such as "bf16". None where the user gave the peak."""
