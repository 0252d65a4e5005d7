"""Tells whether a loop has updated its weights by hand, or is still accumulating."""

import weakref
from typing import Any

import torch

from lightning_gpustats._private_api import distributed, tensors


class _WatchedWeight:
    def __init__(self, weight: Any) -> None:
        self._weight = weakref.ref(weight)
        self._changes = tensors.changes_of(weight)
        self._gradient: weakref.ref[Any] | None = None

    def has_been_updated(self, *, by_gradient_too: bool) -> bool:
        """Tells whether the weight has been updated.

        An update through `.data` shows only in the gradient: accumulating keeps one and the same.
        """
        weight = self._weight()
        if weight is None:
            return by_gradient_too
        before = self._changes
        self._changes = tensors.changes_of(weight)
        with tensors.hidden():
            gradient = weight.grad
            is_kept = gradient is not None and (self._gradient is None or self._gradient() is gradient)
            # A backward that builds a graph adds out of place.
            self._gradient = None if gradient is None or gradient.requires_grad else weakref.ref(gradient)
        return self._changes != before or (by_gradient_too and not is_kept)


class WeightUpdateProbe:
    def __init__(self, weights: list[Any], *, by_gradient_too: bool) -> None:
        self._weights = list(map(_WatchedWeight, weights))
        self._by_gradient_too = by_gradient_too

    def has_been_updated(self) -> bool:
        """Tells whether all its weights were, since it was last asked."""
        answers = [each.has_been_updated(by_gradient_too=self._by_gradient_too) for each in self._weights]
        return all(answers)


def probe_for(trained: list[Any], *, beside_an_optimizer: bool) -> WeightUpdateProbe | None:
    """Returns None where no weight can be watched. An optimizer that has never stepped may be unused."""
    # `Module.to` swaps a subclass's tensors, or all under this switch, and fails if one has a weak reference.
    if torch.__future__.get_swap_module_params_on_conversion():
        return None
    kinds = (torch.nn.Parameter,) if beside_an_optimizer else (torch.nn.Parameter, torch.Tensor)
    plain = [weight for weight in trained if type(weight) in kinds]
    if not plain:
        return None
    if not beside_an_optimizer:
        return WeightUpdateProbe(plain[:1], by_gradient_too=True)
    # One weight may be clamped in every batch, and a sharding optimizer moves gradients away by itself.
    return WeightUpdateProbe([plain[0], plain[-1]], by_gradient_too=not distributed.is_up())
