"""The bytes of a plain or gzipped file, a block at a time, within limits."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from lightning_gpustats._traces.errors import UnreadableTrace
from lightning_gpustats._util.units import MIB

Progress = Callable[[Path, float], None]
"""Is told which file is being read, and how much of it is done, from 0 to 1."""

MAX_GIB = 8
"""Of one trace's JSON, once unpacked."""
BLOCK_BYTES = MIB // 2

GZIP_MAGIC = b"\x1f\x8b"
_MOST_PACKED = 200
"""Real traces unpack to about 20 times their size."""
_ALWAYS_UNPACKED_BYTES = 64 * MIB
_LARGE_BYTES = 16 * MIB
_END_BYTES = 1024


def read(path: Path, progress: Progress | None = None) -> Iterator[bytes]:
    """Yields a trace's bytes block by block, or raises UnreadableTrace."""
    try:
        size = path.stat().st_size
        _check_size(size)
        with path.open("rb") as file:
            is_packed = file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC)
            stream = gzip.GzipFile(fileobj=file) if is_packed else file
            unpacked = 0
            while block := stream.read(BLOCK_BYTES):
                if not unpacked and not is_packed and b'"traceEvents"' in block:
                    _check_end(path, size)
                unpacked += len(block)
                _check_size(unpacked)
                _check_packing(unpacked, file.tell())
                if progress:
                    progress(path, file.tell() / max(size, file.tell()))
                yield block
    except EOFError:
        raise UnreadableTrace("it is cut off") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UnreadableTrace(f"its gzip data is damaged ({error})") from None
    except OSError as error:
        raise UnreadableTrace(error.strerror or str(error)) from None


def _check_size(size: int) -> None:
    if size > MAX_GIB * 1024 * MIB:
        raise UnreadableTrace(f"it is larger than {MAX_GIB} GiB; record fewer steps")


def _check_end(path: Path, size: int) -> None:
    """Spares the read of a large trace that was cut off. Nearly every cut leaves another last character."""
    if size < _LARGE_BYTES:
        return
    with path.open("rb") as file:
        file.seek(size - _END_BYTES)
        end = file.read(_END_BYTES).rstrip()
    if end and not end.endswith(b"}"):
        raise UnreadableTrace("it is cut off")


def _check_packing(unpacked: int, packed: int) -> None:
    if unpacked > max(_ALWAYS_UNPACKED_BYTES, _MOST_PACKED * packed):
        raise UnreadableTrace(f"it unpacks to over {_MOST_PACKED} times its size, which no real trace does")
