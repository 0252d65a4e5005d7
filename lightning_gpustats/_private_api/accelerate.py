"""The inside of Accelerate's loaders. It is never imported here."""

import sys

from lightning_gpustats._private_api.access import Site, private, site


@private(costs="time in transfer", otherwise=None)
def batch_copy_site() -> Site:
    """Returns the site of the copy. Accelerate's loader copies one batch and fetches the next in one call."""
    return site(sys.modules["accelerate.data_loader"], "send_to_device")


INNER_LOADER = "base_dataloader"
"""The attribute in which its loader keeps torch's."""
