"""Numbers and names as the report prints them."""

WIDTH = 80


def duration(seconds: float) -> str:
    for limit, size, unit in ((1, 1e-3, "ms"), (600, 1, "s"), (7200, 60, "min")):
        if abs(seconds) < limit:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds / 3600)} h"


def millis(milliseconds: float) -> str:
    return duration(milliseconds / 1000)


def memory(mib: float) -> str:
    return f"{mib:.0f} MiB" if abs(mib) < 1024 else f"{mib / 1024:.1f} GiB"


def energy(joules: float) -> str:
    return f"{number(joules / 3600)} Wh" if joules < 3.6e6 else f"{number(joules / 3.6e6)} kWh"


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 2}f}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def plain(text: object) -> str:
    """One line that cannot steer a terminal. Escapes control, bidi and undecodable characters."""
    return "".join(
        c if c.isprintable() and c != "\ufffd" else c.encode("unicode_escape").decode() for c in str(text)
    )


def encodable(text: str, stream: object) -> str:
    """The text, with escapes for the characters that the stream's encoding lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        return text.encode(encoding, "backslashreplace").decode(encoding)
    except (LookupError, TypeError):  # A stand-in for a stream may name anything.
        return text.encode("ascii", "backslashreplace").decode()
