"""A monitor that 0.1.0 pickled names its summary's classes under this module."""

import sys

from lightning_gpustats._records import summary

sys.modules[f"{__name__}.summary"] = summary
