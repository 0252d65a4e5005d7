"""What the user is told when a GPU is missing, or the driver or a card falls short."""

from lightning_gpustats._core.collector import Refusal
from lightning_gpustats._core.context import Context
from lightning_gpustats._records import metrics
from lightning_gpustats._topics.gpu.cards import Cards
from lightning_gpustats._topics.gpu.driver.connection import Reading
from lightning_gpustats._topics.gpu.driver.devices import UnknownGpu
from lightning_gpustats._topics.gpu.driver.source import DriverError, Sample

_OTHER_DEVICES = {"cuda": "ROCm", "cpu": "the CPU", "mps": "Apple silicon"}


class DriverWarnings:
    def __init__(self, context: Context, cards: Cards) -> None:
        self._context = context
        self._cards = cards
        self._say = context.notices.warn_once

    def _full_name(self, uuid: str) -> str:
        return f"{self._cards.label_of(uuid)} ({self._cards.model_of(uuid)}, {uuid})"

    def at_start(self, failure: Exception | None) -> None:
        """Warns of all that is missing in one line, or with `strict` raises Refusal."""
        job = self._context.job
        monitor = job.framework.monitor_name
        if isinstance(failure, UnknownGpu):
            raise Refusal(f"{monitor}: {failure}")
        missing = []
        unmeasured = None
        if not (self._cards.has_any or self._cards.chosen):
            device = _OTHER_DEVICES.get(job.device.type, job.device.type)
            missing.append(f"there is no NVIDIA GPU to read (training is on {device})")
            unmeasured = f"GPU readings (training on {device})"
        if not job.has_loggers and job.framework.without_logger:
            missing.append(job.framework.without_logger)

        if self._context.options.strict and (missing or failure):
            if failure:
                missing.append(f"the GPU cannot be read: {failure}")
            raise Refusal(f"{monitor}(strict=True): {'; '.join(missing)}")
        if failure:
            self.of_failure(failure)
        if job.is_device_known and job.device.type not in ("cpu", "cuda"):
            missing.append(
                "steps are not split into phases, since the host's clock runs ahead of this device"
            )
        if missing:
            self._say(
                "start",
                f"{'; '.join(missing)}. Timings and training go on.",
                not_measured=unmeasured,
                every_rank=False,
            )

    def of_failure(self, error: Exception) -> None:
        if not self._cards.has_any:
            return
        if not isinstance(error, DriverError | TimeoutError):
            self._context.notices.failed("reading the GPU", error)
            return
        names = ", ".join(map(self._full_name, self._cards.numbers())) or "the GPUs"
        text = f"cannot read {names}: {str(error).rstrip('.')}."
        if isinstance(error, UnknownGpu):
            text = str(error)
        if isinstance(error, TimeoutError):
            self._say(
                "slow driver",
                f"{text} Its charts have gaps meanwhile.",
                not_measured="some GPU readings (slow driver)",
            )
            return
        # Until it has worked, the driver's words vary from try to try, and are one fault.
        about = str(error) if self._cards.histories else type(error).__name__
        self._say(about, f"{text} Timings and training go on.", not_measured="GPU readings (driver failed)")

    def of_driver(self, reading: Reading) -> None:
        location = reading.driver.location
        hint = self._context.options.smi_path
        if self._cards.chosen:
            for fault in reading.unreachable:
                self._say(fault, f"{fault}, and is not read.", not_measured="a GPU that does not answer")
        if reading.nvml_failure:
            text = f"NVML is not available ({reading.nvml_failure}), so {location} is used."
            self._say("fallback", text, every_rank=False)
        if hint and reading.driver.backend == "nvidia-smi" and hint.strip("~.") not in location:
            self._say("hint", f"nvidia_smi_path={hint!r}: using {location}.")
        for uuid in self._cards.numbers():
            if "\N{REPLACEMENT CHARACTER}" in self._cards.model_of(uuid):
                self._say((uuid, "name"), f"the name of {self._cards.label_of(uuid)} ({uuid}) is not UTF-8.")

    def of_card(self, uuid: str, sample: Sample, newly_lacking: set[str]) -> None:
        name = self._full_name(uuid)
        for cause in dict.fromkeys(sample.faults.values()):
            failed = ", ".join(key for key, why in sample.faults.items() if why == cause)
            what = f"{failed} of {name}" if sample.values else name
            text = f"cannot read {what}: {cause}. The charts have a gap until that ends."
            self._say((uuid, cause), text, not_measured=f"some of {self._cards.label_of(uuid)} ({cause})")
        charted = {metric.key for metric in metrics.charted(self._context.options.groups)}
        if lacking := ", ".join(sorted(newly_lacking & charted)):
            about = (self._cards.model_of(uuid), lacking)
            self._say(about, f"{name} does not report {lacking}.", not_measured=lacking, every_rank=False)
        if self._cards.histories[uuid].counter_was_reset:
            self._say((uuid, "reset"), f"a counter of {name} was reset. No figure spans the reset.")
