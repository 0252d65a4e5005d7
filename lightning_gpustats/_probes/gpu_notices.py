"""What the user is told when the driver or a card falls short."""

from collections.abc import Callable

from lightning_gpustats._gpu.connection import Reading
from lightning_gpustats._gpu.devices import UnknownGpu
from lightning_gpustats._gpu.source import DriverError, Sample
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records import keys


class GpuNotices:
    def __init__(self, context: Context, names: Callable[[], dict[str, tuple[str, str]]]) -> None:
        """`names` gives each card's label and model, by UUID."""
        self._options = context.options
        self._notices = context.notices
        self._say = context.notices.warn_once
        self._names = names

    def _name(self, uuid: str) -> str:
        label, model = self._names()[uuid]
        return f"{label} ({model}, {uuid})"

    def of_failure(self, error: Exception, *, has_worked: bool) -> None:
        if not isinstance(error, DriverError | TimeoutError):
            self._notices.failed("reading the GPU", error)
            return
        names = ", ".join(map(self._name, self._names())) or "the GPUs"
        text = (
            str(error) if isinstance(error, UnknownGpu) else f"cannot read {names}: {str(error).rstrip('.')}."
        )
        if isinstance(error, TimeoutError):
            self._say(
                "slow driver",
                f"{text} Its charts have gaps meanwhile.",
                gap="some GPU readings (slow driver)",
            )
        else:  # Until it has worked, the driver's words vary from try to try, and are one fault.
            topic = str(error) if has_worked else type(error).__name__
            self._say(topic, f"{text} Timings and training go on.", gap="GPU readings (driver failed)")

    def of_driver(self, reading: Reading) -> None:
        location, hint = reading.driver.location, self._options.nvidia_smi_path
        for fault in reading.unreachable if self._options.devices else ():
            self._say(fault, f"{fault}, and is not read.", gap="a GPU that does not answer")
        if reading.nvml_failure:
            text = f"NVML is not available ({reading.nvml_failure}), so {location} is used."
            self._say("fallback", text, every_rank=False)
        if hint and reading.driver.backend == "nvidia-smi" and hint.strip("~.") not in location:
            self._say("hint", f"nvidia_smi_path={hint!r}: using {location}.")
        for uuid, (label, model) in self._names().items():
            if "\N{REPLACEMENT CHARACTER}" in model:
                self._say((uuid, "name"), f"the name of {label} ({uuid}) is not UTF-8.")

    def of_card(self, uuid: str, sample: Sample, newly_lacking: set[str], *, counter_was_reset: bool) -> None:
        (label, model), name = self._names()[uuid], self._name(uuid)
        for cause in dict.fromkeys(sample.faults.values()):
            failed = ", ".join(key for key, why in sample.faults.items() if why == cause)
            what = f"{failed} of " if sample.values else ""
            text = f"cannot read {what}{name}: {cause}. The charts have a gap until that ends."
            self._say((uuid, cause), text, gap=f"some of {label} ({cause})")
        charted = {metric.key for metric in keys.charted(self._options.groups)}
        if lacking := ", ".join(sorted(newly_lacking & charted)):
            self._say((model, lacking), f"{name} does not report {lacking}.", gap=lacking, every_rank=False)
        if counter_was_reset:
            self._say((uuid, "reset"), f"a counter of {name} was reset. No figure spans the reset.")
