"""What a run's GPU hours bought."""

from lightning_gpustats._options import Options
from lightning_gpustats._records.summary import Summary


def add(run: Summary, options: Options) -> Summary:
    """`run` has its findings."""
    return run
