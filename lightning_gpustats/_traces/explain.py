"""From paths to their explanation."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lightning_gpustats._records.trace import Trace
from lightning_gpustats._traces import blocks, evidence, pieces, sources
from lightning_gpustats._traces.blocks import Progress
from lightning_gpustats._traces.errors import NotATrace, UnreadableTrace
from lightning_gpustats._traces.evidence import Evidence
from lightning_gpustats._traces.recording import Recording
from lightning_gpustats._traces.sources import TracePath
from lightning_gpustats._traces.verdict import TraceJudge

MOST_ROWS = 100
_MOST_FILES_NAMED = 5


def explain(
    paths: Iterable[str | Path], progress: Progress | None = None, most_rows: int | None = MOST_ROWS
) -> Trace:
    """Reads these files and folders, one file at a time, and judges them. Raises UnreadableTrace."""
    reader = _Reader(progress, most_rows)
    for source in sources.find(paths):
        reader.add(source)
    if not reader.files:
        raise UnreadableTrace("no trace was named")
    trace = TraceJudge(list(reader.files.values())).explanation()
    if not reader.passed_over:
        return trace
    named = ", ".join(path.name for path in reader.passed_over[:_MOST_FILES_NAMED])
    more = ", ..." if len(reader.passed_over) > _MOST_FILES_NAMED else ""
    return replace(trace, not_measured=(*trace.not_measured, f"Not traces, so passed over: {named}{more}"))


def _with_short_tables(file: Evidence, most_rows: int | None) -> Evidence:
    whole = file.figures
    short = replace(
        whole,
        operators=whole.operators[:most_rows],
        kernels=whole.kernels[:most_rows],
        modules=whole.modules[:most_rows],
        lines=whole.lines[:most_rows],
        cpu_operators=whole.cpu_operators[:most_rows],
    )
    return replace(file, figures=short)


class _Reader:
    def __init__(self, progress: Progress | None, most_rows: int | None) -> None:
        self.files: dict[Path, Evidence] = {}
        """By their resolved paths, so that a file that is named twice counts once."""
        self.passed_over: list[Path] = []
        self._progress = progress
        self._most_rows = most_rows

    def add(self, source: TracePath) -> None:
        """Adds a file, or the traces that lie least deep in a folder."""
        for level in source.levels:
            are_traces = [self._add_file(path, source.is_folder) for path in level]
            if any(are_traces):
                return
        raise UnreadableTrace(f"cannot read {source.path}: the folder holds no torch.profiler trace")

    def _add_file(self, path: Path, may_be_foreign: bool) -> bool:
        """Returns whether it is a trace."""
        try:
            if path.resolve() not in self.files:
                self.files[path.resolve()] = _with_short_tables(self._read(path), self._most_rows)
        except UnreadableTrace as error:
            if not (may_be_foreign and isinstance(error, NotATrace)):
                raise UnreadableTrace(f"cannot read {path}: {error}") from None
            self.passed_over.append(path)
            return False
        return True

    def _read(self, path: Path) -> Evidence:
        try:
            return evidence.gather(
                Recording(pieces.decode(blocks.read(path, self._progress))), path, place=len(self.files)
            )
        except MemoryError:
            pass  # Its traceback holds the events. Only outside this block is there memory for a message.
        raise UnreadableTrace("it needs more memory than this process may use; record fewer steps")
