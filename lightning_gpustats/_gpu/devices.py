"""From the trainer's device, or the user's list, to cards. By UUID: CUDA and NVML count differently."""

from dataclasses import dataclass

from lightning_gpustats._gpu.source import Card, DriverError, Source


class UnknownGpu(DriverError):
    """`devices` names a GPU that the machine does not have."""


@dataclass(frozen=True)
class CudaDevice:
    """A device as CUDA tells it."""

    index: int
    uuid: str
    """Without ``GPU-`` or ``MIG-``."""
    name: str
    capability: str
    mask_entry: str = ""
    """Its entry in CUDA_VISIBLE_DEVICES."""


def card_of(source: Source, device: CudaDevice) -> Card:
    """Under MIG, CUDA may give the UUID of the slice or of its board."""
    card = source.find(f"GPU-{device.uuid}") or source.find(f"MIG-{device.uuid}")
    if card and not (card.partitioned and card.uuid == card.board):
        return card
    named = device.mask_entry if device.mask_entry.startswith("MIG-") else ""
    slices = [piece for piece in source.slices(card) if piece.uuid.startswith(named)] if card else []
    if found := slices[0] if len(slices) == 1 else (named and source.find(named)) or card:
        return found
    raise DriverError("; ".join([f"no GPU answers to the UUID {device.uuid}", *source.unreachable]))


def chosen_cards(source: Source, devices: tuple[int | str, ...]) -> list[Card]:
    """The cards for ``devices=``: "all", nvidia-smi's indices, and UUIDs or their beginnings."""
    boards = source.cards()
    if devices == ("all",):
        devices = tuple(board.index for board in boards)
    known = boards + [piece for board in boards if board.partitioned for piece in source.slices(board)]
    chosen: dict[int, Card] = {}
    for device in devices:
        if isinstance(device, int):
            matches = [board for board in boards if board.index == device]
        else:
            start = device.lower()
            matches = [c for c in known if c.uuid.lower().startswith(start) or c.uuid[4:].startswith(start)]
        if not matches and source.unreachable:  # It may be that one, which is no mistake of the user's.
            continue
        if len(matches) != 1:
            listing = "; ".join(f"{c.index}: {c.name} ({c.uuid})" for c in known) or "none"
            problem = "fits several GPUs" if matches else "is not a GPU of this machine"
            raise UnknownGpu(f"devices: {device!r} {problem}. Its GPUs are {listing}.")
        if chosen.setdefault(matches[0].index, matches[0]) != matches[0]:
            raise UnknownGpu(f"devices: name GPU {matches[0].index} or one of its MIG slices, not several.")
    if not chosen:
        raise DriverError("; ".join(source.unreachable) or "the driver lists no GPU")
    return list(chosen.values())
