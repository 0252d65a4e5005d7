"""What to change at a slow line, where the call that takes its time is a known one."""

from dataclasses import replace
from typing import NamedTuple

from lightning_gpustats._account.claims import Claim, Message
from lightning_gpustats._records import stacks
from lightning_gpustats._records.cures import Change, Cure
from lightning_gpustats._records.report import Summary

LEAST_SHARE_OF_LOSS = 0.5
"""A smaller line's cure would leave most of the loss."""
_MAY_WAIT_FOR_THE_GPU = (stacks.FORMATTING, stacks.MAKING_A_TENSOR)
"""They copy from or to the device, so their time may be that of the kernels before them."""


class _Words(NamedTuple):
    doing: str
    cure: str


_WORDS = {
    stacks.COMPRESSION: _Words(
        "compressing or decompressing",
        "Leave that data uncompressed, unless the disk is slow or small, or use a quicker codec such as LZ4.",
    ),
    stacks.DECODING_IMAGES: _Words(
        "decoding images",
        "Store the images at the size that the model needs, or decode them once and keep the arrays.",
    ),
    stacks.FORMATTING: _Words(
        "turning tensors or arrays into text",
        "Make that text only where it is read: an f-string is built even if its log level is off. "
        "A small tensor is quicker to format after .tolist().",
    ),
    stacks.MAKING_A_TENSOR: _Words(
        "torch.tensor",
        "torch.tensor reads a list number by number, and copies an array. Join a list of arrays with "
        "np.stack, and use torch.from_numpy, which shares the array's memory.",
    ),
    stacks.PARSING_JSON: _Words(
        "parsing JSON",
        "If the same JSON comes again, parse it once and keep the result.",
    ),
    stacks.RANDOM_CHOICE: _Words(
        "np.random.choice",
        "To draw a few of many with equal chances, draw their indices with random.sample(range(n), k). "
        "That gives other numbers, but does not go through all n. With the same p= each time, draw for many "
        "steps in one call.",
    ),
    stacks.WRITING_CSV_OR_JSON: _Words(
        "writing CSV or JSON",
        "If that line writes the same data again, do it once, and append only what is new.",
    ),
}


def add_to(claim: Claim, run: Summary) -> Claim:
    """Returns the claim with the cure for its first line, if that line has most of its time and a cure."""
    first = claim.where[0] if claim.where else None
    if first is None or first.call not in _WORDS or (first.share or 0.0) < LEAST_SHARE_OF_LOSS:
        return claim
    is_loading = claim.phase == "data" or first.workers > 0
    if run.clock == "device" and first.call in _MAY_WAIT_FOR_THE_GPU and not is_loading:
        return claim
    doing, cure = _WORDS[first.call]
    evidence, advice = claim.message
    or_before = ", or to the code just before that" if first.is_approximate else ""
    evidence += f" Most of the slowest line's time goes to {doing}{or_before}."
    if first.is_approximate:
        both = Cure(advice, f" For the time that goes to {doing}: ", cure)
    elif any(isinstance(part, Change) for part in Cure(advice).parts):
        both = Cure(advice, " ", cure)  # A setting is quicker to change than code.
    else:
        both = Cure(cure, " Failing that: ", advice)
    return replace(claim, message=Message(evidence, both))
