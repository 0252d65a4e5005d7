"""What a rule is: a pure function of the summary, with its thresholds and its words beside it."""

from collections.abc import Callable, Collection
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from lightning_gpustats._account.claims import Seconds
from lightning_gpustats._records.framework import Framework
from lightning_gpustats._records.report import Summary

T = TypeVar("T")


class RuleContext(NamedTuple):
    """What a rule is told beside the summary."""

    framework: Framework
    left: Seconds = MappingProxyType({})
    """Rank zero's time after warm-up that no earlier rule has claimed."""
    claimed: Seconds = MappingProxyType({})
    stalled: Seconds = MappingProxyType({})
    """The part of that which is stalls. Their lines have left the summary's hotspots."""
    found: Collection[str] = ()
    """The codes of the earlier rules' claims."""

    def left_under(self, *starts: str) -> dict[str, float]:
        """Returns what is left under the labels that begin with these."""
        return {label: span for label, span in self.left.items() if label.startswith(starts) and span > 0}

    def left_of(self, *labels: str) -> dict[str, float]:
        return {label: span for label, span in self.left.items() if label in labels and span > 0}


Rule = Callable[[Summary, RuleContext], T | None]
