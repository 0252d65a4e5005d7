"""Tokens and FLOPs for each second of steady steps, and their share of the card's peak."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from lightning_gpustats._core import cuda
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.totals import TOKENS, Totals
from lightning_gpustats._records.throughput import Throughput, ThroughputOfRank
from lightning_gpustats._topics.throughput import peaks
from lightning_gpustats._topics.throughput.flops import FLOPS, FlopsCollector
from lightning_gpustats._topics.throughput.precision import PrecisionCollector
from lightning_gpustats._topics.throughput.tokens import MASKED_POSITIONS

_CAN_BE_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class RateCollector(Collector):
    name = "throughput"

    def __init__(self, context: Context, flops: FlopsCollector, precision: PrecisionCollector) -> None:
        super().__init__(context)
        self._flops = flops
        self._precision = precision
        self._setup = Throughput()
        """The fields that are no rates. Only the training thread may ask CUDA, so they are noted there."""

    def probe(self, probe: Probe) -> None:
        if probe.is_steady and probe.is_thorough:
            probe.at_end(self.guard, self._note_setup)

    def _note_setup(self, step: int) -> None:
        dtype = self._flops.dtype or self._precision.dtype
        given_peak = self.context.options.peak_tflops
        peak = (given_peak or self._peak_of_card(dtype)) if self._flops.is_on else None
        self._setup = Throughput(
            peak_tflops=peak,
            peak_dtype=dtype if peak and not given_peak else None,
            dtype=dtype,
            unfused_optimizer=self._unfused_optimizer(),
            ranks_per_batch=self.context.job.loop.ranks_per_batch(),
        )

    def _unfused_optimizer(self) -> str | None:
        """Names an optimizer that could be fused.

        A subclass may not work fused, so only torch's own classes count.
        """
        for each in self.context.job.loop.objects().values():
            is_torchs = isinstance(each, _CAN_BE_FUSED) and type(each) in _CAN_BE_FUSED
            if is_torchs and not any(group.get("fused") for group in vars(each)["param_groups"]):
                return type(each).__name__
        return None

    def _peak_of_card(self, dtype: str | None) -> float | None:
        device = self.context.job.device
        if device.type != "cuda":
            return None
        card = torch.cuda.get_device_properties(device)
        nvidia = cuda.describe(device)
        is_slice = nvidia is not None and nvidia.mask_entry.startswith("MIG-")
        if not is_slice and (peak := peaks.peak_tflops(card, dtype)):
            return peak
        name = f"a slice of {card.name}" if is_slice else card.name
        text = f"MFU is left out: no peak is known for {name} in {dtype or 'an unknown dtype'}. "
        text += "Give one with peak_tflops=."
        self.context.notices.warn_once("peak", text, not_measured="MFU (no known peak)", every_rank=False)
        return None

    def _rates(self, steps: Totals) -> dict[str, float]:
        """Returns those that are known, by their names in `Throughput`."""
        rates = {}
        if tokens_per_s := steps.rate(TOKENS):
            rates["tokens_per_s"] = tokens_per_s
            if positions_per_s := steps.rate(MASKED_POSITIONS):
                rates["padding_pct"] = round(100 * (1 - tokens_per_s / positions_per_s), 9)
        if self._flops.is_on and (flops_per_s := steps.rate(FLOPS)):
            rates["tflops"] = flops_per_s / 1e12
            if peak := self._setup.peak_tflops:
                rates["mfu_pct"] = 100 * rates["tflops"] / peak
        return rates

    def values(self, steady: Totals, warmup: Totals) -> Mapping[str, float]:
        if not self.context.options.step_breakdown:
            return {}
        return {f"throughput/{name}": rate for name, rate in self._rates(steady).items()}

    def evidence(self) -> Iterator[ThroughputOfRank]:
        rates = self._rates(self.context.ledger.steady.copy())
        throughput = replace(
            self._setup,
            tokens_per_s=rates.get("tokens_per_s"),
            padding_pct=rates.get("padding_pct"),
            tflops=rates.get("tflops"),
            mfu_pct=rates.get("mfu_pct"),
        )
        yield ThroughputOfRank(throughput=throughput)
