"""NVIDIA's two sources: NVML through the pynvml binding, and the nvidia-smi program."""

from collections.abc import Sequence

from lightning_gpustats._records.metrics import Metric
from lightning_gpustats._topics.gpu.driver.source import DriverError, Source

_MEND = "to mend it: `pip uninstall pynvml nvidia-ml-py3` and `pip install --force-reinstall nvidia-ml-py`"


def load_nvml(metrics: Sequence[Metric], *, processes: bool, hint: str | None) -> Source:
    """Opens NVML.

    Several packages install a module named pynvml, so it is checked before anything relies on it.
    """
    try:
        import pynvml
    except (ImportError, SyntaxError) as error:  # The oldest are written for Python 2.
        raise DriverError(f"pynvml does not load: {error}; {_MEND}") from None
    if not hasattr(pynvml, "nvmlGpmMigSampleGet"):  # The newest name that we cannot do without.
        raise DriverError(f"the installed pynvml module is too old; {_MEND}")
    from lightning_gpustats._topics.gpu.driver.nvidia.nvml import NvmlSource

    return NvmlSource(metrics, processes=processes, hint=hint)
