"""Where the monitor cannot see forward begin and end, it shows that time as "other"."""

from collections.abc import Mapping
from dataclasses import replace

from lightning_gpustats._records.labels import OTHER
from lightning_gpustats._records.report import Summary

NOT_MEASURED = "forward (it is part of other)"


def in_other(amounts: Mapping[str, float]) -> dict[str, float]:
    """Moves forward into other, in amounts by line of the budget."""
    joined = dict(amounts)
    if "forward" in joined:
        joined[OTHER] = joined.get(OTHER, 0.0) + joined.pop("forward")
    return joined


def shown(run: Summary) -> Summary:
    """Returns the run with forward shown as other.

    The rules have had their say by now. To them it was the stretch that holds the model's forward.
    """
    return replace(
        run,
        budget_s=in_other(run.budget_s),
        ranks=tuple(replace(rank, phases_ms=in_other(rank.phases_ms)) for rank in run.ranks),
        timeline=tuple(replace(point, phases_ms=in_other(point.phases_ms)) for point in run.timeline),
        not_measured=(*run.not_measured, NOT_MEASURED),
    )
