"""``LIGHTNING_GPUSTATS=1``. Every ``Trainer()`` on the machine loads this module, so it stays light."""

import os


def callbacks() -> list[object]:
    if os.environ.get("LIGHTNING_GPUSTATS", "").strip().lower() not in ("1", "true", "yes", "on"):
        return []
    from lightning_gpustats._base.notices import Notices

    with Notices().guard("adding the monitor for LIGHTNING_GPUSTATS"):
        from lightning_gpustats._callback import AutomaticGPUStatsMonitor

        return [AutomaticGPUStatsMonitor()]
    return []
