"""A cure as data. Each framework has its own names for the settings, so only its adapter can word it."""

from dataclasses import dataclass

from lightning_gpustats._records.host import Setting


@dataclass(frozen=True)
class Change:
    """A change of a setting, by its name in torch or Lightning. It is worded as "num_workers=4 (now 0)"."""

    name: str
    to: Setting = None
    now: Setting = None


@dataclass(frozen=True)
class Remedy:
    """Something that a framework may have a way of its own to do."""

    name: str
    otherwise: str


Part = str | Change | Remedy


class Cure:
    """Sentences in parts. Cures and text can be joined with `+`."""

    def __init__(self, *parts: "Part | Cure") -> None:
        self.parts: list[Part] = []
        for part in parts:
            self.parts += part.parts if isinstance(part, Cure) else [part]

    def __add__(self, later: "str | Cure") -> "Cure":
        return Cure(self, later)

    def __radd__(self, earlier: str) -> "Cure":
        return Cure(earlier, self)


Advice = str | Cure
