"""The names and the costly options of the torchmetrics that sampled stacks were inside."""

from collections.abc import Mapping

import torch

from lightning_gpustats._util import frames

_COSTLY_OPTIONS = {"thresholds": None, "validate_args": True}


class Metrics:
    def __init__(self) -> None:
        self.costly_options: dict[str, tuple[str, ...]] = {}
        """By name."""
        self._names: dict[int, str] = {}
        """By address."""
        self._unread: dict[str, frames.MethodOwner] = {}

    def learn_names(self, objects: Mapping[str, object]) -> None:
        """Learns the metrics' names from the attributes under which the user's modules keep them."""
        for owner in objects.values():
            if isinstance(owner, torch.nn.Module):
                for name, module in owner.named_modules():
                    if hasattr(type(module), "compute"):
                        self._names[frames.address_of(module)] = name

    def name(self, metric: frames.MethodOwner) -> str:
        """Returns a metric's name, on the sampler's thread."""
        name = self._names.get(metric.address) or metric.kind.__name__
        if name not in self.costly_options:
            self._unread[name] = metric
        return name

    def read_options(self) -> None:
        """Reads them on the training thread, since a reference on another could be a metric's last."""
        while self._unread:
            name, sampled = self._unread.popitem()
            metric = sampled.reference()
            if metric is not None:
                state = vars(metric)
                self.costly_options[name] = tuple(
                    option for option, costly in _COSTLY_OPTIONS.items() if state.get(option, 0) is costly
                )
