"""What a case expects, and the register of cases."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    train: Callable[..., None]
    code: str | None = None
    """None for a healthy run."""
    phase: str | None = None
    cure: str = ""
    """A pattern that the advice must match for the twin to count as following it."""
    words: str = ""
    """A pattern that the evidence or the advice must match."""
    rank: int | None = None
    growth_mib: int = 0
    also_true: tuple[str, ...] = ()

    def marked_lines(self) -> set[tuple[str, int]]:
        lines, first = inspect.getsourcelines(self.train)
        file = inspect.getsourcefile(self.train)
        return {(file, number) for number, text in enumerate(lines, first) if "# the cause" in text}


CASES: dict[str, Case] = {}


def planted(code, phase=None, **expected):
    """Registers a function of `cured`."""

    def register(train):
        CASES[train.__name__] = Case(train, code, phase, **expected)
        return train

    return register


healthy = planted(None)
