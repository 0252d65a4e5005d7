"""Prepares a trace that the monitor has recorded. It runs as a process of its own."""

import gzip
import json
import mmap
import re

from lightning_gpustats._records import codec
from lightning_gpustats._traces import names
from lightning_gpustats._traces.explain import explain

_THREAD_OF_PHASE = re.compile(
    rb'"cat": "user_annotation",\s*"name": "%s\w+",\s*"pid": \d+,\s*"tid": (\d+)' % names.OWN_PHASE.encode()
)
_PHASES_THREAD = b"1"


def pack_and_explain(raw: str, packed: str) -> None:
    pack(raw, packed)
    print(json.dumps(codec.to_plain(explain([packed]))))


def pack(raw: str, packed: str) -> None:
    """Writes the trace with our phases in it.

    The phases get a track of their own, since Perfetto cannot nest them with torch's ranges.
    """
    with (
        open(raw, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
        gzip.open(packed, "wb", compresslevel=3) as target,
    ):
        done = 0
        for start, end in [match.span(1) for match in _THREAD_OF_PHASE.finditer(text)]:
            target.write(text[done:start] + _PHASES_THREAD)
            done = end
        target.write(text[done:])
