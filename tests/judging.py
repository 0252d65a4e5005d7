"""Runs the rules on a summary that a test has built or changed."""

from lightning_gpustats._adapters.lightning.framework import TRAINER
from lightning_gpustats._topics.verdict import Judge
from lightning_gpustats._util.notices import Notices


def judge(summary, framework=TRAINER):
    """A rule that raises gives a warning, which fails the test."""
    return Judge(framework, Notices())(summary).summary
