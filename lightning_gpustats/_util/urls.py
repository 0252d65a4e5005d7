"""Keeps the secrets that a URL may hold out of what is shown or stored."""

import re

_USER_AND_PASSWORD = re.compile(r"(?<=://)[^\s/?#]*@|(?<=://)[^\s/:@]*:[^\s@]*@")
_QUERY = re.compile(r"(://[^\s?#]*)[?#][^\s'\"]*")


def without_secrets(text: str) -> str:
    """Returns the text without the user, the password and the query of each URL in it."""
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1", _USER_AND_PASSWORD.sub("", text))
