"""Keeps the secrets that a URL may hold out of what is shown or stored."""

import re

# A password may hold any character, so it runs to the last "@". Digits and then a slash are a port.
_USER_AND_PASSWORD = re.compile(r"(?<=://)(?:[^\s/:@?]*:(?!\d+(?:[/?\s]|$))\S*@|[^\s/?#]*@)")
# Elsewhere than on the web, a "?" or a "#" may be part of a name. Errors may quote a URL without its host.
_WEB_QUERY = re.compile(r"(https?://[^\s?#]*)[?#][^\s'\"]*")
_QUERY_WITH_VALUES = re.compile(r"(/[^\s?]*)\?[\w.-]+=[^\s'\"]*")


def without_secrets(text: str) -> str:
    """Returns the text without the user, the password and the query of each URL in it."""
    if "://" not in text and "?" not in text:
        return text
    text = _USER_AND_PASSWORD.sub("", text)
    return _QUERY_WITH_VALUES.sub(r"\1", _WEB_QUERY.sub(r"\1", text))
