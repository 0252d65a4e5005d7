"""Tokens and FLOPs for each second of steady steps, and their share of the card's peak."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lightning_gpustats._probes import cuda, peaks
from lightning_gpustats._probes.flops import FLOPS, CountedFlops, FlopsProbe, GivenFlops
from lightning_gpustats._probes.precision import PrecisionProbe
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._probes.remaining import RemainingProbe
from lightning_gpustats._probes.tokens import MASKED_POSITIONS, TOKENS, TokenProbe
from lightning_gpustats._records.throughput import Throughput
from lightning_gpustats._timing.timer import WARMUP_STEPS
from lightning_gpustats._timing.totals import StepTotals

_CHARTED = ("tokens_per_s", "padding_pct", "tflops", "mfu_pct")
_CAN_BE_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def probes(context: Context) -> list[Probe]:
    if not context.options.times_phases:
        return []
    flops = (CountedFlops if context.options.flops == "count" else GivenFlops)(context)
    flops.is_on = context.job.stage == "fit"  # A number for a training batch is wrong for any other.
    precision = PrecisionProbe(context)
    rates = ThroughputProbe(context, flops, precision)
    return [TokenProbe(context), precision, flops, rates, RemainingProbe(context)]


class ThroughputProbe(Probe):
    name = "throughput"

    def __init__(self, context: Context, flops: FlopsProbe, precision: PrecisionProbe) -> None:
        super().__init__(context)
        self._flops, self._precision = flops, precision
        self._setup = Throughput()

    def refresh(self, step: int | None) -> None:
        """Only the training thread may ask CUDA, so the report's other fields are noted here."""
        timer, job = self.context.timer, self.context.job
        if timer.steps < WARMUP_STEPS:
            return
        dtype, given = self._flops.dtype or self._precision.dtype, self.context.options.peak_tflops
        peak = given or self._peak_of_card(dtype) if self._flops.is_on else None
        unfused = (
            type(optimizer).__name__
            for optimizer in job.loop.objects().values()
            if isinstance(optimizer, _CAN_BE_FUSED)
            and type(optimizer) in _CAN_BE_FUSED
            and not any(group.get("fused") for group in optimizer.param_groups)
        )
        self._setup = Throughput(
            peak_tflops=peak,
            peak_dtype=dtype if peak and not given else None,
            dtype=dtype,
            unfused_optimizer=next(unfused, None),
            ranks_per_batch=job.loop.ranks_per_batch(),
        )

    def _peak_of_card(self, dtype: str | None) -> float | None:
        device = self.context.job.device
        if device.type != "cuda":
            return None
        card, nvidia = torch.cuda.get_device_properties(device), cuda.cuda_device(device)
        is_slice = nvidia is not None and nvidia.mask_entry.startswith("MIG-")
        if not is_slice and (peak := peaks.peak_tflops(card, dtype)):
            return peak
        what = f"{'a slice of ' if is_slice else ''}{card.name} in {dtype or 'an unknown dtype'}"
        text = f"MFU is left out: no peak is known for {what}. Give one with peak_tflops=."
        self.context.notices.warn_once("peak", text, gap="MFU (no known peak)", every_rank=False)
        return None

    def _over(self, steps: StepTotals) -> Throughput:
        tokens_per_s, positions = steps.rate(TOKENS), steps.counts.get(MASKED_POSITIONS, 0.0)
        flops_per_s, peak = steps.rate(FLOPS) if self._flops.is_on else None, self._setup.peak_tflops
        return replace(
            self._setup,
            tokens_per_s=tokens_per_s,
            padding_pct=100 * (1 - steps.counts[TOKENS] / positions)
            if tokens_per_s and positions > 0
            else None,
            tflops=flops_per_s and flops_per_s / 1e12,
            mfu_pct=100 * flops_per_s / 1e12 / peak if flops_per_s and peak else None,
        )

    def values(self, steady: StepTotals, warmup: StepTotals) -> Mapping[str, float]:
        rates = vars(self._over(steady)) if "step_breakdown" in self.context.options.groups else {}
        return {f"throughput/{key}": rates[key] for key in _CHARTED if rates.get(key) is not None}

    def report(self) -> Mapping[str, object]:
        return {"throughput": self._over(self.context.timer.totals.steady.copy())}
