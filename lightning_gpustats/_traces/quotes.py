"""Escapes the double quotes that Kineto leaves bare inside its strings."""

import re

from lightning_gpustats._util.units import MIB

_MOST_BYTES = 4 * MIB
"""A piece of a real trace is far shorter, and mending takes many times a text's size in memory."""

# An event's name may hold anything, even JSON. So only the field that follows it can tell where it ends.
_NAME = re.compile(
    rb'("cat": ?"\w*",\s*"name": ?")(.*?)(",\s*"(?:pid|tid|ts|dur|ph|id|args)":|$)', re.MULTILINE
)
# Any other string ends at the first quote after which JSON could go on.
_GOES_ON = rb'\s*(?::|,\s*(?:["\[{\d-]|true|false|null|\Z)|[\]}]\s*(?:[,\]}]|\Z)|\Z)'
_STRING = re.compile(rb'"((?:[^"\\\n]+|\\.|"(?!%s)){0,1000})("?)' % _GOES_ON)
_BARE_OR_ESCAPED = re.compile(rb'\\.|"')


def escaped(document: bytes) -> bytes:
    if len(document) > _MOST_BYTES:
        return document
    document = _NAME.sub(_with_name_escaped, document)
    return _STRING.sub(_with_text_escaped, document)


def _with_text_escaped(string: re.Match[bytes]) -> bytes:
    text, closing = string.groups()
    if not closing and text.endswith(b'\\",'):  # A bare backslash at its end has hidden its last quote.
        return b'"' + _escape(text.removesuffix(b'\\",')) + b'\\\\",'
    return b'"' + _escape(text) + closing


def _with_name_escaped(event: re.Match[bytes]) -> bytes:
    before, name, after = event.groups()
    return before + _escape(name) + after if after else event[0]


def _escape(text: bytes) -> bytes:
    if b'"' not in text:
        return text
    return _BARE_OR_ESCAPED.sub(lambda found: b'\\"' if found[0] == b'"' else found[0], text)
