"""The dtype that a model's matrix products run in, where its operators are not counted."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._private_api import dynamo
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.patch import FunctionWrapper, Patch

_FASTEST_FIRST = ("fp8", "bf16", "fp16", "tf32", "fp32", "fp64")
_BY_SETTING = {"bf16": "bf16", "16": "fp16", "64": "fp64", "transformer": "fp8"}
"""By the first word of a precision such as "bf16-mixed"."""
_BY_AUTOCAST = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_CUDNN_LAYERS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    nn.RNNBase,
)
_LEAST_SHARE_OF_WEIGHTS = 0.02
"""Low, since a convolution does much work with few weights."""


def dtype_name(dtype: torch.dtype, device: torch.device, *, by_cudnn: bool = False) -> str:
    """Names a dtype, as in "bf16".

    A card may run fp32 as "tf32", which cuDNN and matrix products each have a switch for.
    """
    if dtype == torch.float32 and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
        return "tf32" if _is_tf32_on(by_cudnn=by_cudnn) else "fp32"
    without_variant = str(dtype).removeprefix("torch.").partition("_")[0]
    return without_variant.replace("bfloat", "bf").replace("float", "fp")


def _is_tf32_on(*, by_cudnn: bool) -> bool:
    cudnn: Any = torch.backends.cudnn
    matmul: Any = torch.backends.cuda.matmul
    if by_cudnn and torch.version.hip:
        return False
    if hasattr(cudnn, "conv"):  # The old switch raises once the new one has been set.
        return bool((cudnn.conv if by_cudnn else matmul).fp32_precision == "tf32")
    return bool((cudnn if by_cudnn else matmul).allow_tf32)


def fastest(amounts: Mapping[str, float], least_share: float) -> str | None:
    """Returns the fastest of the dtypes that have a real share.

    Against a slower one's peak, MFU could pass 100%.
    """
    least = least_share * sum(amounts.values())
    return next((name for name in _FASTEST_FIRST if amounts.get(name, 0) > least), None)


class PrecisionCollector(Collector):
    """Goes by the precision setting. Where that is fp32 or unknown, it watches a probe step for autocast."""

    name = "the dtype in use"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.dtype: str | None = None
        self._patch: Patch | None = None

    def probe(self, probe: Probe) -> bool | None:
        if not probe.is_steady:
            return None
        if self.context.job.device.type != "cuda":
            return DONE
        setting = self.context.job.loop.settings().get("precision")
        self.dtype = _BY_SETTING.get(str(setting).partition("-")[0])
        if self.dtype:
            return DONE
        if dynamo.compiled_graphs() == 0:
            self._note_autocast()  # The whole loop may lie inside one.
            self._patch = FunctionWrapper(torch.autocast, "__enter__", self._enter_autocast)
            probe.at_end(self.guard, self._end_look)
        elif setting and (of_weights := self._of_weights()) not in ("fp32", "tf32"):
            self.dtype = of_weights  # A compiled graph may hide an autocast.
        return DONE

    def _enter_autocast(self, enter: Callable[[Any], Any], autocast: Any) -> Any:
        entered = enter(autocast)
        with self.guard:
            if self.context.tape.is_in_step:
                self._note_autocast()
        return entered

    def _note_autocast(self) -> None:
        if torch.is_autocast_enabled("cuda"):
            self.dtype = _BY_AUTOCAST.get(torch.get_autocast_dtype("cuda"))

    def _end_look(self, step: int) -> None:
        self._remove_patch()
        self.dtype = self.dtype or self._of_weights()

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self._remove_patch()

    def _remove_patch(self) -> None:
        if self._patch:
            self._patch.remove()
            self._patch = None

    def _of_weights(self) -> str | None:
        job = self.context.job
        module = job.loop.objects().get("module")
        if not isinstance(module, nn.Module):
            return None
        sizes = Counter[tuple[torch.dtype, bool]]()
        for layer in module.modules():
            if isinstance(layer, nn.Embedding):  # It is looked up, and not multiplied.
                continue
            for weight in layer.parameters(recurse=False):
                if type(weight) is not nn.Parameter:  # Sharded or quantized: it may be cast before use.
                    return None
                if weight.ndim > 1:
                    sizes[weight.dtype, isinstance(layer, _CUDNN_LAYERS)] += weight.numel()
        by_name = Counter[str]()
        for (dtype, by_cudnn), size in sizes.items():
            by_name[dtype_name(dtype, job.device, by_cudnn=by_cudnn)] += size
        return fastest(by_name, _LEAST_SHARE_OF_WEIGHTS)
