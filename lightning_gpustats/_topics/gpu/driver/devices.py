"""From the trainer's device, or the user's list, to cards. By UUID: CUDA and NVML count differently."""

from lightning_gpustats._records.gpu import CudaDevice
from lightning_gpustats._topics.gpu.driver.source import Card, DriverError, Source


class UnknownGpu(DriverError):
    """`devices` names a GPU that the machine does not have."""


def card_of(source: Source, device: CudaDevice) -> Card:
    """Finds the card of a CUDA device. Under MIG, CUDA may give the UUID of the slice or of its board."""
    card = source.find(f"GPU-{device.uuid}") or source.find(f"MIG-{device.uuid}")
    is_partitioned_board = card and card.partitioned and card.uuid == card.board
    if card and not is_partitioned_board:
        return card
    named = device.mask_entry if device.mask_entry.startswith("MIG-") else ""
    slices = [piece for piece in source.slices(card) if piece.uuid.startswith(named)] if card else []
    if len(slices) == 1:
        return slices[0]
    if named and (named_slice := source.find(named)):
        return named_slice
    if card:
        return card
    raise DriverError("; ".join([f"no GPU answers to the UUID {device.uuid}", *source.unreachable]))


def chosen_cards(source: Source, devices: tuple[int | str, ...]) -> list[Card]:
    """Returns the cards for ``devices=``: "all", nvidia-smi's indices, and UUIDs or their beginnings."""
    boards = source.cards()
    if devices == ("all",):
        devices = tuple(board.index for board in boards)
    slices = [piece for board in boards if board.partitioned for piece in source.slices(board)]
    by_index: dict[int, Card] = {}
    for device in devices:
        if isinstance(device, int):
            matches = [board for board in boards if board.index == device]
        else:
            matches = [card for card in boards + slices if _begins_with(card.uuid, device)]
        if not matches and source.unreachable:  # It may be that one, which is no mistake of the user's.
            continue
        if len(matches) != 1:
            listing = "; ".join(f"{card.index}: {card.name} ({card.uuid})" for card in boards + slices)
            problem = "fits several GPUs" if matches else "is not a GPU of this machine"
            raise UnknownGpu(f"devices: {device!r} {problem}. Its GPUs are {listing or 'none'}.")
        (card,) = matches
        if by_index.setdefault(card.index, card) != card:
            raise UnknownGpu(f"devices: name GPU {card.index} or one of its MIG slices, not several.")
    if not by_index:
        raise DriverError("; ".join(source.unreachable) or "the driver lists no GPU")
    return list(by_index.values())


def _begins_with(uuid: str, typed: str) -> bool:
    """Tells whether a UUID begins with what was typed.

    It may be typed with its "GPU-" or "MIG-", or without.
    """
    return uuid.lower().startswith(typed.lower()) or uuid[len("GPU-") :].startswith(typed.lower())
