"""The monitor's options as flags. They follow from the one declaration in `Options`."""

import argparse
import dataclasses

from lightning_gpustats._records.options import Options
from lightning_gpustats._util.errors import BadInput

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None}


def add_to(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("the monitor's options")
    for option in dataclasses.fields(Options):
        group.add_argument(
            f"--{option.name.replace('_', '-')}",
            metavar="true|false" if "bool" in str(option.type) else "VALUE",
            help=option.metadata["help"].replace("%", "%%"),
        )


def given_in(parsed: argparse.Namespace) -> dict[str, object]:
    """Returns the options that were given, as plain values. Raises BadInput."""
    given = {
        option.name: _value(typed, str(option.type))
        for option in dataclasses.fields(Options)
        if (typed := getattr(parsed, option.name)) is not None
    }
    try:
        Options(**given)  # type: ignore[arg-type]
    except ValueError as error:
        raise BadInput(str(error)) from None
    return given


def _value(typed: str, declared: str) -> object:
    """Converts a flag's text.

    Whatever fits no plain type stays text, which the option's own check reads or refuses.
    """
    word = typed.strip().lower()
    if word == "none" or ("bool" in declared and word in _WORDS):
        return _WORDS[word]
    takes_text = "str" in declared
    return int(word) if word.isdecimal() and not takes_text else typed
