"""Why torch cannot use a GPU. The findings and `doctor` share this."""

import re
from collections.abc import Sequence

from lightning_gpustats._records.framework import Cause
from lightning_gpustats._records.gpu import UNKNOWN_UUID

_JETSON = ((5, 3), (6, 2), (7, 2), (8, 7), (10, 1))
"""These chips do not run the desktop binaries of their major version."""
_INSTALL = "(https://pytorch.org/get-started/locally/)"
_ARCHITECTURE = re.compile(r"(?P<kind>sm|compute)_(?P<major>\d{1,3})(?P<minor>\d)(?P<suffix>[af]?)")


def why_no_cuda(
    torch_version: str,
    torch_cuda: str | None,
    driver_cuda: str | None,
    mask: str | None,
    uuids: Sequence[str],
) -> list[Cause]:
    """Lists why torch has no CUDA.

    `mask` is CUDA_VISIBLE_DEVICES, and `uuids` are the machine's GPUs, where those are known.
    """
    causes = []
    if torch_cuda is None:
        causes.append(
            Cause(f"torch {torch_version} is a CPU-only build", f"Install a CUDA build {_INSTALL}.")
        )
    elif driver_cuda and _version(driver_cuda)[:1] < _version(torch_cuda)[:1]:
        problem = f"the driver runs CUDA up to {driver_cuda}, too old for this torch's CUDA {torch_cuda}"
        causes.append(
            Cause(problem, f"Update the driver, or install a torch for CUDA {driver_cuda} or lower.")
        )
    if mask is not None and _hides_all(mask, uuids):
        fix = "Unset it, or list each GPU once by index or UUID. Under a tuner or SLURM, request a GPU."
        causes.append(Cause(f"CUDA_VISIBLE_DEVICES={mask!r} hides every GPU", fix))
    return causes


def _hides_all(mask: str, uuids: Sequence[str]) -> bool:
    """Tells whether the mask hides every GPU.

    CUDA stops at the first invalid entry, and takes nothing from a list with an index twice.
    """
    entries = [entry.strip() for entry in mask.split(",")]
    if entries[0].startswith("MIG-"):
        return False
    if entries[0].startswith("GPU-"):
        are_all_known = bool(uuids) and UNKNOWN_UUID not in uuids
        return are_all_known and sum(uuid.startswith(entries[0]) for uuid in uuids) != 1
    indices: list[int] = []
    for entry in entries:
        digits = re.match(r"\d{1,9}", entry)
        if not digits or (uuids and int(digits[0]) >= len(uuids)):
            break
        indices.append(int(digits[0]))
    return not indices or len(set(indices)) < len(indices)


def why_no_kernels(name: str, capability: str, architectures: Sequence[str]) -> Cause | None:
    """Tells why this torch has no kernels for a card.

    `architectures` are as torch.cuda.get_arch_list gives them. None also where they do not tell.
    """
    card = _version(capability)
    builds = list(filter(None, map(_ARCHITECTURE.fullmatch, architectures)))
    if len(card) != 2 or not builds or any(_runs_on(build, card) for build in builds):
        return None
    return Cause(
        f"{name} has compute capability {capability}, "
        f"and this torch has kernels only for {' '.join(architectures)}",
        f"Install a torch built for sm_{capability.replace('.', '')} {_INSTALL}.",
    )


def _runs_on(build: re.Match[str], card: tuple[int, ...]) -> bool:
    target = (int(build["major"]), int(build["minor"]))
    if target == card:
        return True
    if build["suffix"] == "a" or target > card:
        return False
    is_ptx = build["kind"] == "compute" and not build["suffix"]
    if is_ptx:  # The driver compiles it for any later GPU.
        return True
    return target[0] == card[0] and card not in _JETSON


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d{1,9}", text))
