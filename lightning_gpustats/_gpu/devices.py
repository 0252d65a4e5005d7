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
    if named and (exact := source.find(named)):
        return exact
    if card is None:
        raise DriverError(f"the driver lists no GPU with the UUID {device.uuid}")
    slices = [piece for piece in source.slices(card) if piece.uuid.startswith(named)]
    return slices[0] if len(slices) == 1 else card


def chosen_cards(source: Source, devices: tuple[int | str, ...]) -> list[Card]:
    """The cards for ``devices=``: "all", nvidia-smi's indices, and UUIDs or their beginnings."""
    boards = source.cards()
    if devices == ("all",):
        if not boards:
            raise DriverError("; ".join(source.unreachable) or "the driver lists no GPU")
        return boards
    known = boards + [piece for board in boards if board.partitioned for piece in source.slices(board)]
    chosen: dict[int, Card] = {}
    for device in devices:
        if isinstance(device, int):
            matches = [board for board in boards if board.index == device]
        else:
            start = device.lower()
            matches = [c for c in known if c.uuid.lower().startswith(start) or c.uuid[4:].startswith(start)]
        if not matches and source.unreachable:  # It may be that one, which is no mistake of the user's.
            raise DriverError(f"no GPU {device!r} was found, and {'; '.join(source.unreachable)}")
        if len(matches) != 1:
            listing = "; ".join(f"{c.index}: {c.name} ({c.uuid})" for c in known) or "none"
            problem = "fits several GPUs" if matches else "is not a GPU of this machine"
            raise UnknownGpu(f"devices: {device!r} {problem}. Its GPUs are {listing}.")
        if chosen.setdefault(matches[0].index, matches[0]) != matches[0]:
            raise UnknownGpu(f"devices: name GPU {matches[0].index} or one of its MIG slices, not several.")
    return list(chosen.values())
