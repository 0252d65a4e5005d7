"""``LIGHTNING_GPUSTATS=1``. Every ``Trainer()`` on the machine loads this module, so it stays light."""

import os


def callbacks() -> list[object]:
    """Returns the callbacks that Lightning is to add to a new Trainer."""
    if os.environ.get("LIGHTNING_GPUSTATS", "").strip().lower() not in ("1", "true", "yes", "on"):
        return []
    from lightning_gpustats._util.notices import Notices

    with Notices().guard("adding the monitor for LIGHTNING_GPUSTATS"):
        from lightning_gpustats._adapters.lightning.callback import automatic_monitor

        return [automatic_monitor()]
    return []
