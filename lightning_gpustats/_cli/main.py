"""The command line. Each command has a file, which is imported only once that command is asked for."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from lightning_gpustats import __version__
from lightning_gpustats._cli import common
from lightning_gpustats._util.errors import BadInput

_COMMANDS = {
    "demo": "train a small model with the monitor on",
    "doctor": "say whether training can use a GPU here, and why not",
    "run": "watch any training program, with no change to it",
    "ask": "ask a live job where it is now, or for a trace",
    "report": "print a saved run",
    "status": "say which runs are alive, hung, dead or done",
    "compare": "say why two runs differ, or rank a sweep",
    "trace": "explain torch.profiler traces",
}


def parser(asked_for: Sequence[str] = tuple(_COMMANDS)) -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("lightning-gpustats", description="A GPU monitor for PyTorch Lightning.")
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = top.add_subparsers(required=True, metavar=f"{{{','.join(_COMMANDS)}}}")
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose)
        if name in asked_for:
            module = import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.set_defaults(command=module.run)
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = parser(arguments[:1]).parse_args(arguments)
    try:
        return int(options.command(options))
    except BadInput as error:
        common.complain(str(error))
        return common.BAD_INPUT
