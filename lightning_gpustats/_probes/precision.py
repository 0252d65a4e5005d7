"""The dtype that a model's matrix products run in, where its operators are not counted."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_gpustats._base.patch import FunctionWrapper, Patch
from lightning_gpustats._probes.pauses import compiled_graphs
from lightning_gpustats._probes.probe import DONE, Context, Probe
from lightning_gpustats._records.job import Work
from lightning_gpustats._timing.timer import WARMUP_STEPS

_FASTEST_FIRST = ("fp8", "bf16", "fp16", "tf32", "fp32", "fp64")
_BY_SETTING = {"bf16": "bf16", "16": "fp16", "64": "fp64", "transformer": "fp8"}
_CUDNN_LAYERS = (nn.modules.conv._ConvNd, nn.RNNBase)
_LEAST_WEIGHTS = 0.02  # Low, since a convolution does much work with few weights.


def dtype_name(dtype: torch.dtype, device: torch.device, *, by_cudnn: bool = False) -> str:
    if dtype == torch.float32 and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
        cudnn = torch.backends.cudnn
        switches: Any = getattr(cudnn, "conv", cudnn) if by_cudnn else torch.backends.cuda.matmul
        # The old switch raises once the new one has been set.
        is_on = switches.fp32_precision == "tf32" if hasattr(cudnn, "conv") else switches.allow_tf32
        return "tf32" if is_on and not (by_cudnn and torch.version.hip) else "fp32"
    return str(dtype).removeprefix("torch.").partition("_")[0].replace("bfloat", "bf").replace("float", "fp")


def fastest(amounts: Mapping[str, float], least_share: float) -> str | None:
    """Of the dtypes that have a real share. Against a slower one's peak, MFU could pass 100%."""
    least = least_share * sum(amounts.values())
    return next((name for name in _FASTEST_FIRST if amounts.get(name, 0) > least), None)


class PrecisionProbe(Probe):
    """Goes by the precision setting. Where that is fp32 or unknown, it watches one batch for autocast."""

    name = "the dtype in use"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.dtype: str | None = None
        self._is_due = context.job.device.type == "cuda"
        self._patch: Patch | None = None

    def begin_batch(self, batch: object) -> bool | None:
        if self._is_due and self.context.timer.steps >= WARMUP_STEPS:
            self._is_due = False
            self._look()
        return None if self._is_due else DONE

    def _look(self) -> None:
        setting = self.context.job.loop.settings().get("precision")
        self.dtype = _BY_SETTING.get(str(setting).partition("-")[0])
        if self.dtype is None and not compiled_graphs():
            self._watch_autocast()
        elif self.dtype is None and setting and (of_weights := self._of_weights()) not in ("fp32", "tf32"):
            self.dtype = of_weights  # A compiled graph may hide an autocast, and is not to be touched.

    def _watch_autocast(self) -> None:
        def enter_and_note(enter: Any, autocast: Any) -> Any:
            entered = enter(autocast)
            if getattr(autocast, "_enabled", False) and autocast.fast_dtype.itemsize == 2:
                self.dtype = "bf16" if autocast.fast_dtype == torch.bfloat16 else "fp16"
            return entered

        self._patch = FunctionWrapper(torch.autocast, "__enter__", enter_and_note)

    def end_batch(self, work: Work, step: int | None) -> bool | None:
        if self._patch:
            self.close()
            self.dtype = self.dtype or self._of_weights()
        return None if self._is_due else DONE

    def close(self, *_: object) -> None:
        patch, self._patch = self._patch, None
        if patch:
            patch.remove()

    def _of_weights(self) -> str | None:
        job, sizes = self.context.job, Counter[tuple[torch.dtype, bool]]()
        module = job.loop.objects().get("module")
        for layer in module.modules() if isinstance(module, nn.Module) else ():
            for weight in () if isinstance(layer, nn.Embedding) else layer.parameters(recurse=False):
                if type(weight) is not nn.Parameter:  # Sharded or quantized: it may be cast before use.
                    return None
                sizes[weight.dtype, isinstance(layer, _CUDNN_LAYERS)] += weight.numel() * (weight.ndim > 1)
        by_name = Counter[str]()
        for (dtype, by_cudnn), size in sizes.items():
            by_name[dtype_name(dtype, job.device, by_cudnn=by_cudnn)] += size
        return fastest(by_name, _LEAST_WEIGHTS)
