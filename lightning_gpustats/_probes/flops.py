"""Each batch's model FLOPs: as the user gives them, or counted once for each shape of batch."""

import math
import weakref
from collections import Counter
from collections.abc import Hashable
from numbers import Real
from typing import Any

from torch import Tensor, nn

from lightning_gpustats._probes import batch_contents
from lightning_gpustats._probes.batches import UNKNOWN
from lightning_gpustats._probes.flop_count import FlopCount
from lightning_gpustats._probes.operator_tap import CAN_TAP, switch_off
from lightning_gpustats._probes.pauses import compiled_graphs
from lightning_gpustats._probes.precision import dtype_name, fastest
from lightning_gpustats._probes.probe import DONE, Context, Probe
from lightning_gpustats._records.job import Work
from lightning_gpustats._timing.timer import WARMUP_STEPS

FLOPS = "flops"
MAX_COUNTED_BATCHES = 24
_TOLERANCE, _LEAST_SHARE = 0.02, 0.1


class FlopsProbe(Probe):
    name = "FLOPs"
    dtype: str | None = None
    """Known only from a count."""
    is_on = True

    def withhold(self, reason: str) -> None:
        self.is_on = False
        self.context.timer.counts[FLOPS] += UNKNOWN
        text = f"FLOPs and MFU are left out: {reason}. flops= takes a number for one batch."
        self.context.notices.warn_once("flops", text, gap=f"FLOPs ({reason})", every_rank=False)


class GivenFlops(FlopsProbe):
    _module: "weakref.ref[Any] | None" = None

    def end_batch(self, work: Work, step: int | None) -> bool | None:
        if not self.is_on:
            return DONE
        flops: object = self.context.options.flops
        if flops is None:
            module = self._find_module()
            self.is_on = False  # It is read for each batch, since it may be a property, and that may raise.
            flops, self.is_on = getattr(module, "flops_per_batch", None), True
        if isinstance(flops, Tensor) and flops.is_cpu and flops.numel() == 1:
            flops = flops.item()
        if isinstance(flops, Real) and 0 <= float(flops) < math.inf:
            self.context.timer.counts[FLOPS] += float(flops) if work.is_all else UNKNOWN
        elif flops is not None:
            self.withhold("the module's flops_per_batch is not a number of 0 or more on the host")
        elif self.context.timer.steps >= WARMUP_STEPS:
            self.is_on = False
            self.context.timer.counts[FLOPS] += UNKNOWN
        return None

    def _find_module(self) -> object:
        """It is held weakly, since a loop may drop its model and make another."""
        module = self._module() if self._module else None
        if module is None:
            module = self.context.job.loop.objects().get("module")
            self._module = None if module is None else weakref.ref(module)
        return module


class CountedFlops(FlopsProbe):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._by_shape: dict[Hashable, int] = {}
        self._by_dtype = Counter[str]()
        self._shape: Hashable = None
        self._known: int | None = None
        """The latest batch's FLOPs, by its shape. They count only if the loop trains on it."""
        self._count: FlopCount | None = None
        self._counted = self._graphs = 0
        self._trainable: int | None = None
        self._is_confirmed = False

    def begin_batch(self, batch: object) -> None:
        self.close()  # The last batch may have been skipped.
        timer, self._known = self.context.timer, None
        if not self.is_on or timer.steps < WARMUP_STEPS:
            return
        if timer.steady_since is None or self._trainable is None:  # An epoch may unfreeze weights.
            module = self.context.job.loop.objects().get("module")
            weights = module.parameters() if isinstance(module, nn.Module) else ()
            self._trainable = sum(weight.requires_grad for weight in weights)
        with batch_contents.hidden_from_torch_function():
            self._shape = (self._trainable, *batch_contents.extents_in(batch))
        if self._is_confirmed and self._shape in self._by_shape:
            self._known = self._by_shape[self._shape]
        elif not CAN_TAP:
            self.withhold("counting needs torch 2.9 or later")
        elif self._counted == MAX_COUNTED_BATCHES:
            self.withhold(f"batches still come in new shapes after {MAX_COUNTED_BATCHES} counts")
        else:
            timer.skip_step()
            self._counted, self._graphs = self._counted + 1, compiled_graphs()
            self._count = FlopCount(self.context)
            self._count.begin()

    def end_batch(self, work: Work, step: int | None) -> None:
        count, known, self._known = self._count, self._known, None
        self.close()
        if known is not None:
            self.context.timer.counts[FLOPS] += known if work.is_all else UNKNOWN
        if self.is_on and self._shape is None and self.context.timer.steps > WARMUP_STEPS:
            self.withhold("the step fetches its own batches")
        if count is None or compiled_graphs() != self._graphs:  # Compiling may try kernels out.
            return
        # The first shape that comes again is counted again, to see that a shape settles the work.
        flops, earlier = count.flops.total(), self._by_shape.get(self._shape)
        if flaw := count.flaw():
            self.withhold(flaw)
        elif earlier and abs(flops - earlier) > _TOLERANCE * earlier:
            self.withhold("batches of one shape take different amounts of work")
        else:
            self._by_shape[self._shape] = flops
            self._is_confirmed |= earlier is not None
            for (dtype, by_cudnn), amount in count.flops.items():
                self._by_dtype[dtype_name(dtype, self.context.job.device, by_cudnn=by_cudnn)] += amount
            self.dtype = fastest(self._by_dtype, _LEAST_SHARE)

    def close(self, *_: object) -> None:
        count, self._count = self._count, None
        if count:
            count.end()
        elif self._counted:
            # A count that ended under inference_mode is switched on again as the loop leaves that.
            switch_off()

    end_epoch = close
