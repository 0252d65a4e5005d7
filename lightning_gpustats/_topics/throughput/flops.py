"""Each batch's model FLOPs: as the user gives them, or counted once for each shape of batch."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor, nn

from lightning_gpustats._core import batch_contents
from lightning_gpustats._core.batch_size import UNKNOWN, BatchSize
from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.tape import WARMUP_STEPS
from lightning_gpustats._private_api import dynamo, operator_tap, tensors
from lightning_gpustats._topics.throughput.flop_count import FlopCount
from lightning_gpustats._topics.throughput.flop_fit import FlopFit
from lightning_gpustats._topics.throughput.precision import dtype_name, fastest
from lightning_gpustats._util.clock import Deadline

FLOPS = "flops"
"""Their name in a step's counts."""
MOST_COUNTED_BATCHES = 24
_TOLERANCE = 0.02
_LEAST_SHARE_OF_FLOPS = 0.1

_Shape = tuple[int, tuple[tuple[int, ...], ...]]
"""The number of weights that train, and the shapes of a batch's parts."""


class FlopsCollector(Collector):
    name = "FLOPs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.is_on = context.job.stage == "fit"  # A number for a training batch is wrong for any other.
        self.dtype: str | None = None
        """Is known only from a count."""

    def add(self, flops: float, size: BatchSize) -> None:
        self.context.tape.count(FLOPS, flops if size.is_all else UNKNOWN)

    def withhold(self, reason: str) -> None:
        self.is_on = False
        text = f"FLOPs and MFU are left out: {reason}. flops= takes a number for one batch."
        self.context.notices.warn_once("flops", text, not_measured=f"FLOPs ({reason})", every_rank=False)


class GivenFlops(FlopsCollector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._module: weakref.ref[Any] | None = None

    def after_batch(self, size: BatchSize, step: int | None) -> bool | None:
        if not self.is_on:
            return DONE
        given = self.context.options.flops or self._of_module()
        if (flops := _as_flops(given)) is not None:
            self.add(flops, size)
        elif given is not None:
            self.withhold("the module's flops_per_batch is not a number of 0 or more on the host")
        elif self.context.tape.steps >= WARMUP_STEPS:
            self.is_on = False
        return None

    def _of_module(self) -> object:
        """Returns the module's `flops_per_batch`. It is read for each batch, since it may be a property."""
        module = self._module() if self._module else None
        if module is None:  # It is held weakly, since a loop may drop its model and make another.
            module = self.context.job.loop.objects().get("module")
            self._module = None if module is None else weakref.ref(module)
        self.is_on = False  # It stays so if the property raises.
        flops = getattr(module, "flops_per_batch", None)
        self.is_on = True
        return flops


class FlopsOfBatch(FlopsCollector):
    """Takes the FLOPs from the user's function, which gets each batch while that is still on the host."""

    def __init__(self, context: Context, function: Callable[[Any], object]) -> None:
        super().__init__(context)
        self._function = function
        self._flops = UNKNOWN

    def before_batch(self, batch: object) -> bool | None:
        if not self.is_on:
            return DONE
        self.is_on = False  # It stays so if the function raises.
        flops = _as_flops(self._function(batch))
        self.is_on = True
        if flops is None:
            self.withhold("the function gave no number of 0 or more on the host")
        self._flops = UNKNOWN if flops is None else flops
        return None

    def after_batch(self, size: BatchSize, step: int | None) -> None:
        self.add(self._flops, size)
        self._flops = UNKNOWN


def _as_flops(given: object) -> float | None:
    """Returns the number, or None. To read a tensor on the GPU would wait for it."""
    if isinstance(given, Tensor) and given.is_cpu and given.numel() == 1:
        given = given.item()
    return float(given) if isinstance(given, Real) and 0 <= float(given) < math.inf else None


class CountedFlops(FlopsCollector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._by_shape: dict[_Shape, int] = {}
        self._fit = FlopFit()
        self._by_dtype = Counter[str]()
        self._shape: _Shape | None = None
        """Of the latest batch."""
        self._known_flops: int | None = None
        """Of the latest batch, by its shape. They count only if the loop trains on it."""
        self._count: FlopCount | None = None
        self._counted_batches = 0
        self._graphs_before: int | None = None
        self._trainable_weights: int | None = None
        self._does_shape_settle_work = False

    def before_batch(self, batch: object) -> None:
        self._end_count()  # The last batch may have been skipped.
        self._known_flops = None
        if not self.is_on or self.context.tape.steps < WARMUP_STEPS:
            return
        if not (self._counted_batches or operator_tap.can_tap()):
            self.withhold("counting needs torch 2.9 or later")
            return
        self._shape = self._shape_of(batch)
        if self._does_shape_settle_work and self._shape in self._by_shape:
            self._known_flops = self._by_shape[self._shape]
        elif (foretold := self._fit.foretell(*self._shape)) is not None:
            self._known_flops = foretold
        elif self._counted_batches == MOST_COUNTED_BATCHES:
            self.withhold(f"no formula in the batch's sizes fits {MOST_COUNTED_BATCHES} counts")
        else:
            self.context.tape.skip_step()
            self._counted_batches += 1
            self._graphs_before = dynamo.compiled_graphs()
            self._count = FlopCount(self.context)
            self._count.begin()

    def _shape_of(self, batch: object) -> _Shape:
        may_have_unfrozen = self.context.tape.steady_since is None
        if may_have_unfrozen or self._trainable_weights is None:
            module = self.context.job.loop.objects().get("module")
            weights = module.parameters() if isinstance(module, nn.Module) else ()
            self._trainable_weights = sum(weight.requires_grad for weight in weights)
        with tensors.hidden():
            return self._trainable_weights, tuple(extent.shape for extent in batch_contents.extents_in(batch))

    def after_batch(self, size: BatchSize, step: int | None) -> None:
        count = self._count
        self._end_count()
        if self._known_flops is not None:
            self.add(self._known_flops, size)
            self._known_flops = None
        if self.is_on and self._shape is None and self.context.tape.steps > WARMUP_STEPS:
            self.withhold("the step fetches its own batches")
        # Compiling may try kernels out.
        if count and self._shape and dynamo.compiled_graphs() == self._graphs_before:
            self._learn(count, self._shape)

    def _learn(self, count: FlopCount, shape: _Shape) -> None:
        """Keeps a shape's count.

        The first shape that comes again is counted again, to see that a shape settles the work.
        """
        flops = count.flops.total()
        earlier = self._by_shape.get(shape)
        if flaw := count.flaw():
            self.withhold(flaw)
        elif earlier and abs(flops - earlier) > _TOLERANCE * earlier:
            self.withhold("batches of one shape take different amounts of work")
        else:
            self._by_shape[shape] = flops
            self._fit.learn(*shape, flops)
            self._does_shape_settle_work |= earlier is not None
            for (dtype, by_cudnn), amount in count.flops.items():
                self._by_dtype[dtype_name(dtype, self.context.job.device, by_cudnn=by_cudnn)] += amount
            self.dtype = fastest(self._by_dtype, _LEAST_SHARE_OF_FLOPS)

    def end_epoch(self) -> None:
        self._end_count()

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self._end_count()

    def _end_count(self) -> None:
        count = self._count
        self._count = None
        if count:
            count.end()
        elif self._counted_batches:
            # A count that ended under inference_mode is switched on again as the loop leaves that.
            operator_tap.switch_off()
