"""Pillow's images."""

from lightning_gpustats._util import safe_inspect


def pixels_of_image(image: object) -> int:
    """Counts an image's pixels, or gives 0 unless they are in memory. The public `im` would load them."""
    own = safe_inspect.attributes(image)
    if own.get("_im", own.get("im")) is None:
        return 0
    width, height = own.get("_size", (0, 0))
    return int(width * height)
