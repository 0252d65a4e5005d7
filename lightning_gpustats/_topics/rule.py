"""What a rule is: a pure function of the summary, with its thresholds and its words beside it."""

from collections.abc import Callable, Mapping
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
    found: Mapping[str, Seconds] = MappingProxyType({})
    """The codes of the earlier rules' claims, each with its part of `claimed`."""

    def claimed_but_for(self, label: str, *codes: str) -> float:
        """Returns what has been claimed of a label, less the parts of these codes."""
        left_out_s = sum(self.found.get(code, {}).get(label, 0.0) for code in codes)
        return self.claimed.get(label, 0.0) - left_out_s

    def left_under(self, *starts: str) -> dict[str, float]:
        """Returns what is left under the labels that begin with these."""
        return {label: span for label, span in self.left.items() if label.startswith(starts) and span > 0}

    def left_of(self, *labels: str) -> dict[str, float]:
        return {label: span for label, span in self.left.items() if label in labels and span > 0}


Rule = Callable[[Summary, RuleContext], T | None]
