"""The words for a diagnosis. Each code has a function of its name, which returns evidence and advice."""

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.wording import device, history, memory, pace, pauses, ranks, remarks
from lightning_gpustats._records.summary import Summary

__all__ = ["device", "finding", "remark"]

_SUBJECTS = (device, history, memory, pace, pauses, ranks)


def finding(run: Summary, found: Diagnosis) -> tuple[str, str]:
    (words,) = (getattr(subject, found.code) for subject in _SUBJECTS if hasattr(subject, found.code))
    evidence, advice = words(run, found, **found.facts)
    return evidence, advice


def remark(run: Summary, found: Diagnosis) -> str:
    return str(getattr(remarks, found.code)(run, **found.facts))
