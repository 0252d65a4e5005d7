"""What a rank got done in its steady steps, and how much is left."""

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
    dtype: str | None = None
    """What matrix products run in: "fp64", "fp32", "tf32", "fp16", "bf16" or "fp8"."""
    unfused_optimizer: str | None = None
    """The class of one of torch's own optimizers that could be fused, and is not."""
    ranks_per_batch: int = 1
    """How many ranks work on the same batch, as under tensor parallelism. 0 where that is not known."""


@dataclass(frozen=True)
class PaddedRows:
    """The lengths in tokens, of a few batches from all over the run."""

    width: int
    is_width_fixed: bool
    longest: int
    mean_longest: float
    """Of each batch's longest sample."""
    has_larger_input: bool = False
    """Whether a batch also holds something far larger, such as images, which padding does not slow."""


@dataclass(frozen=True, kw_only=True)
class ThroughputOfRank:
    padded_rows: PaddedRows | None = None
    has_packed_batches: bool = False
    """Whether every batch without a mask said where its sequences begin, as a packed one does."""
    throughput: Throughput = Throughput()


@dataclass(frozen=True, kw_only=True)
class ThroughputOfRun:
    remaining_s: float | None = None
    job_tokens_per_s: float | None = None
    gpu_hours: float | None = None
    cost: float | None = None
