"""Decodes a trace a piece at a time, so that its text is never in memory as a whole.

msgspec decodes only whole documents. So the text is cut where one event seems to end and the next to begin,
and closed with a marker event and two brackets. If msgspec accepts that, and finds the marker at the end of
traceEvents, the cut was right. If not, it lay inside something else, and another is tried.
"""

import codecs
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from lightning_gpustats._traces import quotes
from lightning_gpustats._traces.errors import NotATrace, UnreadableTrace
from lightning_gpustats._traces.schema import Piece
from lightning_gpustats._util.units import MIB

MAX_UNCUT_MIB = 16
"""No event, and nothing before or after the events, may be longer."""
NOT_A_TRACE = "it is not a torch.profiler trace"

_DECODER = msgspec.json.Decoder(Piece)
_OPENING = b'{"traceEvents":['
_MARKER = "end of this piece"
_CLOSING = b',{"ph":"%s"}]}' % _MARKER.encode()
_BETWEEN_EVENTS = re.compile(rb'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp|s)")')
_TAIL_BYTES = 2**14
_CUTS_TO_TRY = 4

_NOT_A_JSON_NUMBER = re.compile(rb'": ?-?(?:inf|nan|Infinity|NaN|N/A)(?=\s*[,}])')
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)


def decode(blocks: Iterable[bytes]) -> Iterator[Piece]:
    """Decodes a trace's bytes piece by piece, or raises UnreadableTrace."""
    text = b""
    next_try_at = 0
    for number, block in enumerate(blocks):
        if number == 0:
            block = _checked_start(block)
        text += block
        if len(text) < next_try_at:
            continue
        if parts := _split(text):
            piece, text = parts
            next_try_at = 0
            yield piece
        elif len(text) > MAX_UNCUT_MIB * MIB:
            raise _refusal(text, f"it is damaged, or one of its events is over {MAX_UNCUT_MIB} MiB")
        else:
            # Waiting for twice the text keeps the failed tries from taking quadratic time.
            next_try_at = min(2 * len(text), MAX_UNCUT_MIB * MIB)
    yield _last_piece(text)


def _checked_start(block: bytes) -> bytes:
    if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise NotATrace("it is in UTF-16; save it as UTF-8")
    block = block.removeprefix(codecs.BOM_UTF8).lstrip()
    if block and not block.startswith(b"{"):
        raise NotATrace(NOT_A_TRACE)
    return block


def _split(text: bytes) -> tuple[Piece, bytes] | None:
    """Returns the whole events, and the beginning of a document that holds the rest."""
    for cut in _last_cuts(text, len(text) - _TAIL_BYTES) or _last_cuts(text, 0):
        try:
            piece = _decode(text[: cut.start() + 1] + _CLOSING)
        except msgspec.DecodeError:
            continue
        if piece.events and piece.events.pop().phase == _MARKER:
            return piece, _OPENING + text[cut.end() :]
    return None


def _last_cuts(text: bytes, start: int) -> list[re.Match[bytes]]:
    """Yields the places where it could be cut, the last first."""
    cuts = deque(_BETWEEN_EVENTS.finditer(text, max(0, start)), maxlen=_CUTS_TO_TRY)
    return list(reversed(cuts))


def _last_piece(text: bytes) -> Piece:
    if not text:
        raise NotATrace("it is empty")
    try:
        piece = _decode(text)
    except msgspec.DecodeError as error:
        is_cut_off = "truncated" in str(error)
        raise _refusal(text, "it is cut off" if is_cut_off else "its JSON is damaged") from None
    if piece.events is None:
        raise NotATrace(NOT_A_TRACE)
    return piece


def _decode(document: bytes) -> Piece:
    """Decodes one piece.

    Raises DecodeError where the syntax is wrong, which a wrong cut may cause. Else UnreadableTrace.
    """
    try:
        try:
            return _DECODER.decode(document)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _decode_flawed(document)
    except msgspec.ValidationError as error:
        # Its index counts from the start of this piece, so it would mislead.
        fault = re.sub(r"\$\.traceEvents\[\d+\]", "event", str(error))
        raise _refusal(document, f"it holds something that torch.profiler never writes ({fault})") from None
    except RecursionError:
        raise _refusal(document, "it is nested too deeply") from None


def _decode_flawed(document: bytes) -> Piece:
    """Tries the quick repairs first. Where none helps, it raises the error that was left after those."""
    try:
        return _DECODER.decode(_mended(document))
    except msgspec.DecodeError:
        with suppress(msgspec.DecodeError):
            return _DECODER.decode(_mended(quotes.escaped(document)))
        raise


def _mended(document: bytes) -> bytes:
    """Returns valid JSON.

    Kineto can write bytes that are not UTF-8, raw control characters, and `inf` as a copy's bandwidth.
    """
    valid = document.decode(errors="replace").encode()
    return _NOT_A_JSON_NUMBER.sub(b'":null', valid.translate(_CONTROLS_TO_SPACES))


def _refusal(text: bytes, reason: str) -> UnreadableTrace:
    if b'"traceEvents"' in text or b'"schemaVersion"' in text:
        return UnreadableTrace(reason)
    return NotATrace(NOT_A_TRACE)
