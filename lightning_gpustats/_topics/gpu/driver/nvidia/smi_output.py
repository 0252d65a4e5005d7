"""Reads what nvidia-smi prints."""

import re
from collections.abc import Sequence

from lightning_gpustats._topics.gpu.driver.source import LOST

_UUID = r"(?:GPU|MIG)-[0-9A-Za-z/-]+"
_BARE_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # As Jetson gives it.
_NUMBER = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)(?: ?(?:%|MiB|W|MHz|us))?|0x([0-9A-Fa-f]{1,16})", re.ASCII)
_NOT_THERE = ("n/a", "not supported", "function not found", "requested functionality has been deprecated")


def decode(output: bytes) -> str:
    return output.decode("utf-8-sig", errors="replace")


def rows(text: str, fields: Sequence[str]) -> dict[str, dict[str, str]]:
    """Returns the cells of each GPU by UUID. Headers, error text and cut-off lines are no rows."""
    found = {}
    # What follows the last newline may have been cut off in the middle of a number.
    for line in text.split("\n")[:-1]:
        # A name may hold commas, so it is asked for last.
        cells = line.split(",", len(fields) - 1 if fields[-1] == "name" else -1)
        if len(cells) == len(fields):
            row = {field: cell.strip() for field, cell in zip(fields, cells, strict=True)}
            if re.fullmatch(_UUID, row["uuid"]):
                found[row["uuid"]] = row
            elif re.fullmatch(_BARE_UUID, row["uuid"]):
                found[f"GPU-{row['uuid']}"] = row
    return found


def number(cell: str) -> float | None:
    match = _NUMBER.fullmatch(cell)
    if not match:
        return None
    return float(match[1]) if match[1] else float(int(match[2], 16))


def is_unsupported(cell: str) -> bool:
    return cell.strip("[]").lower() in _NOT_THERE


def cause(text: str) -> str:
    """Returns the reason in an error cell or an error message."""
    if re.search("GPU is lost|GPU requires reset|Unable to determine the device handle", text, re.IGNORECASE):
        return LOST
    lines = text.strip().splitlines()
    return lines[0].strip("[] ")[:200] if lines else "no output"


def unreachable(text: str) -> tuple[str, ...]:
    """Names the lost GPUs from a listing of all GPUs, in the words of `Source.unreachable`."""
    lost = re.findall(r"Unable to determine the device handle for GPU ?(\S{1,40}?):? (?!.*Permissions)", text)
    return tuple(f"GPU {name} does not answer ({LOST})" for name in dict.fromkeys(lost))


def unknown_field(text: str) -> str | None:
    match = re.search(r'Field "([^"]+)" is not a valid field', text)
    return match[1] if match else None


def slices(listing: str) -> dict[str, tuple[str, str]]:
    """Reads each MIG slice's board and profile from ``nvidia-smi -L``, by the slice's UUID."""
    found = {}
    board = ""
    for line in listing.splitlines():
        if match := re.match(rf"GPU \d+: .*\(UUID: ({_UUID})\)", line):
            board = match[1]
        elif board and (match := re.match(rf"\s+(MIG \S+).*\(UUID: ({_UUID})\)", line)):
            found[match[2]] = (board, match[1])
    return found
