"""Tables of the parts that programs are built from."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    value: object
    only_if: Callable
    is_slow: bool


class Parts:
    """The choices for one field of a program, by name. The first is the plainest, and the default."""

    def __init__(self):
        self._parts = {}

    def add(self, name, value=None, *, only_if=lambda program: True, is_slow=False):
        """Add a part.

        `only_if` says which programs can hold it, and may look at the fields before the part's own.
        A part that costs seconds is slow, and the quick form leaves it out.
        """
        self._parts[name] = Part(value, only_if, is_slow)

    def adding(self, name, **conditions):
        """The same as `add`, as a decorator."""

        def decorate(value):
            self.add(name, value, **conditions)
            return value

        return decorate

    def __getitem__(self, name):
        return self._parts[name].value

    def __iter__(self):
        return iter(self._parts)

    def fitting(self, program, *, with_slow):
        """The names of the parts that this program can hold."""
        return [
            name
            for name, part in self._parts.items()
            if part.only_if(program) and (with_slow or not part.is_slow)
        ]


def has_trainer(program):
    return "Trainer" in program.front_end


def has_own_loop(program):
    return not has_trainer(program)


def is_plain_torch(program):
    return program.front_end == "plain loop"
