"""Where NVIDIA's programs and libraries lie, on PATH and off it."""

import os
import sys
from contextlib import suppress
from pathlib import Path

WINDOWS = sys.platform == "win32"
WSL_FOLDER = Path("/usr/lib/wsl/lib")


def smi_candidates(hint: str | None) -> list[Path]:
    """Returns every place for nvidia-smi, best first. `hint` is the user's file or folder."""
    places = _candidates("nvidia-smi.exe" if WINDOWS else "nvidia-smi", hint)
    return list(dict.fromkeys([*_hinted(hint), *places]))


def nvml_candidates(hint: str | None) -> list[Path]:
    return _candidates("nvml.dll" if WINDOWS else "libnvidia-ml.so.1", hint)


def _hinted(hint: str | None) -> list[Path]:
    path = os.path.expanduser(hint or "")
    # A bare name is a command, as in a shell: it does not mean the current folder.
    if os.path.dirname(path) or os.path.isdir(path):
        with suppress(FileNotFoundError):  # The current folder has been deleted.
            return [Path(path).absolute()]
    return []


def _candidates(name: str, hint: str | None) -> list[Path]:
    folders = [path if os.path.isdir(path) else path.parent for path in _hinted(hint)]
    folders += _path_folders()
    folders += _windows_folders(name) if WINDOWS else [WSL_FOLDER]
    return list(dict.fromkeys(folder / name for folder in folders))


def _path_folders() -> list[Path]:
    # Not shutil.which: on Windows it tries the current folder first.
    entries = (entry.strip('"') for entry in os.environ.get("PATH", "").split(os.pathsep))
    return [Path(entry) for entry in entries if os.path.isabs(entry) and not _is_here(entry)]


def _is_here(folder: str) -> bool:
    try:
        return os.path.normcase(os.path.realpath(folder)) == os.path.normcase(os.path.realpath(os.curdir))
    except FileNotFoundError:
        return False


def _windows_folders(name: str) -> list[Path]:
    windows = Path(os.environ.get("SYSTEMROOT") or os.environ.get("WINDIR") or r"C:\Windows")
    # 32-bit Python sees the real System32 as Sysnative, and the real Program Files as ProgramW6432.
    systems = [windows / "System32", windows / "Sysnative"]
    programs = [os.environ.get("PROGRAMW6432"), os.environ.get("PROGRAMFILES", r"C:\Program Files")]
    stores = [system / "DriverStore" / "FileRepository" for system in systems]
    copies = sorted((copy for store in stores for copy in store.glob(f"nv*/{name}")), key=os.path.getmtime)
    newest_first = [copy.parent for copy in reversed(copies)]
    return [
        *systems,
        *(Path(folder, "NVIDIA Corporation", "NVSMI") for folder in programs if folder),
        *(newest_first or [stores[0] / "nv*"]),  # The pattern stays, so that a failure lists it.
    ]
