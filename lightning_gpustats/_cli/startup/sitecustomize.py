"""Python imports this as it starts, in every process under `lightning-gpustats run`.

Such a process may be another environment's Python, so nothing of ours is imported until torch is.
Each process that has news adds a line to a file of notes, and the first process reads them as it ends.
"""

import atexit
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import PathFinder

_VARIABLE = "LIGHTNING_GPUSTATS_RUN"
_WATCHED = "watched"
_own_notes: "list[str]" = []


class _AfterImport:
    """A finder that finds only what Python would, and calls us once one of these modules is there."""

    def find_spec(self, name: str, path: "list[str] | None" = None, target: object = None) -> object:
        action = _AFTER_IMPORT.get(name)
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :] if action else []  # type: ignore[arg-type]
        specs = (each.find_spec(name, path, target) for each in later_finders if hasattr(each, "find_spec"))  # type: ignore[arg-type]
        spec = next(filter(None, specs), None)
        if action and spec and spec.loader and not isinstance(spec.loader, type):
            loader = spec.loader
            execute = loader.exec_module

            def execute_and_watch(module):  # type: ignore[no-untyped-def]
                del loader.exec_module
                execute(module)
                if module.__name__ == name:
                    _guarded(action, module)

            loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec


def _guarded(action: "Callable[[object], None]", module: object) -> None:
    if not importlib.util.find_spec("lightning_gpustats"):
        _note(f"{sys.executable} does not have lightning-gpustats installed")
        return
    try:
        action(module)
    except Exception as error:  # noqa: BLE001  (Our own guard may be what cannot be imported.)
        _note(f"the lightning-gpustats of {sys.executable} failed with {type(error).__name__}")


def _watch_loops(torch: object) -> None:
    from lightning_gpustats._adapters import runs_of_process
    from lightning_gpustats._adapters.loop import exits, trigger

    runs_of_process.on_watched = lambda: _note(_WATCHED)
    runs_of_process.on_declined = _note
    exits.note_calls_of_exit()
    trigger.arm()


def _watch_trainers(module: object) -> None:
    from lightning_gpustats._adapters.transformers.everywhere import watch_every

    watch_every(vars(module)["Trainer"])


_AFTER_IMPORT = {"torch": _watch_loops, "transformers.trainer": _watch_trainers}


def _told() -> "dict[str, object]":
    import json

    told: dict[str, object] = json.loads(os.environ.get(_VARIABLE) or "{}")
    return told


def host() -> str:
    return os.uname().nodename if hasattr(os, "uname") else ""


def _note(news: str) -> None:
    if news in _own_notes:
        return
    _own_notes.append(news)
    told = _told()
    if told.get("notes") and told.get("first_pid") != os.getpid() and told.get("host") == host():
        try:
            with open(str(told["notes"]), "a", encoding="utf-8") as file:
                file.write(news + "\n")
        except OSError:  # A container may have no such folder.
            pass


def say_if_nothing_was_watched(path: str) -> None:
    """Says why no run was watched. For the first process, once the program has ended."""
    notes = list(_own_notes)
    try:
        with open(path, encoding="utf-8") as file:
            notes += file.read().splitlines()
        os.remove(path)
    except OSError:  # No other process had news.
        pass
    if _WATCHED in notes or sys.stderr is None:
        return
    usual = "no process ran a Trainer, or stepped an optimizer or its weights"
    why = next(iter(notes), usual)
    with suppress(OSError, ValueError):  # The program has closed it.
        print(f"lightning-gpustats: nothing was watched on this machine, since {why}.", file=sys.stderr)


def _at_exit_of(pid: int, path: str) -> None:
    if os.getpid() == pid:  # A fork inherits this call.
        say_if_nothing_was_watched(path)


def _run_the_one_that_this_hides() -> None:
    """Runs the sitecustomize that ours hides.

    A distribution or the user may have a sitecustomize of their own.
    """
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport())  # type: ignore[arg-type]
    if _told().get("first_pid") == os.getpid():
        atexit.register(_at_exit_of, os.getpid(), str(_told()["notes"]))
    _run_the_one_that_this_hides()
