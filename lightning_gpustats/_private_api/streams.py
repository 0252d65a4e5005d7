"""CUDA's streams."""

from collections.abc import Callable

import torch

from lightning_gpustats._private_api.access import private


def _public_handle(device_index: int) -> int:
    return int(torch.cuda.current_stream(device_index).cuda_stream)


@private(costs=None, otherwise=_public_handle)
def handle_finder() -> Callable[[int], int]:
    """Returns a function from a device's index to its current stream's handle.

    The public way is 30 times slower.
    """
    return torch._C._cuda_getCurrentRawStream


def is_external(stream: torch.cuda.Stream) -> bool:
    """Tells whether another library made it.

    torch numbers its own streams, and knows others by their handles.
    """
    return bool(stream.cuda_stream and stream.cuda_stream == stream.stream_id)
