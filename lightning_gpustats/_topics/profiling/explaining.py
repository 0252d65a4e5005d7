"""Has another process pack and explain a trace, so that this takes neither our GIL nor our memory."""

import json
import subprocess
import sys
from pathlib import Path

from lightning_gpustats._records import codec
from lightning_gpustats._records.trace import Trace

LONGEST_S = 120.0
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from lightning_gpustats._traces.own import {0}; {0}(*sys.argv[2:])"
)


def pack_and_explain(raw: Path, packed: Path) -> Trace:
    """Packs a raw trace and explains it, in another process. Blocks.

    `packed` is written first, so it may be there even where this raises.
    """
    return codec.from_plain(Trace, json.loads(_run("pack_and_explain", raw, packed)))


def pack(raw: Path, packed: Path) -> None:
    """Packs a raw trace, in another process. Blocks."""
    _run("pack", raw, packed)


def _run(function: str, raw: Path, packed: Path) -> str:
    home = Path(__file__).parents[3]
    command = [sys.executable, "-c", _PROGRAM.format(function), str(home), str(raw), str(packed)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=LONGEST_S
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return done.stdout
