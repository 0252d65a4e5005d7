"""What the annotations on the training threads tell: the steps, the phases and the loader's calls."""

from array import array
from collections.abc import Callable, Iterable

from lightning_gpustats._traces import names
from lightning_gpustats._traces.recording import Recording, Thread
from lightning_gpustats._traces.spans import NO_SPAN, Cover, Spans
from lightning_gpustats._traces.work import Work


class TraceMarks:
    def __init__(self, recording: Recording, work: Work) -> None:
        self.threads = _training_threads(recording, work)
        self.steps = _steps(self._select(lambda name: name.startswith(names.STEP)), recording)
        """In their order."""
        self.loader_calls = self._select(names.is_loader)
        self.loader_time = Cover(sorted((start, end) for start, end, _ in self.loader_calls))
        self.optimizer_steps = self._select(lambda name: name.startswith(names.OPTIMIZER_STEP))
        self.phases = self._phases(
            names.OWN_PHASE, recording.threads.values()
        )  # They may have a track of their own.
        self.phases = self.phases or self._phases(names.LIGHTNING_HOOK, self.threads)

    def is_in_optimizer(self, time: float) -> bool:
        """Tells whether that time lies in the optimizer's step.

        Phases come first, since Lightning runs forward and backward inside the optimizer's step.
        """
        if self.phases:
            return self.phases.label_at(time) == "optimizer"
        return self.optimizer_steps.index_at(time) != NO_SPAN

    def _select(self, is_wanted: Callable[[str], bool], threads: Iterable[Thread] = ()) -> Spans[str]:
        selected = Spans[str]()
        for thread in threads or self.threads:
            for start, end, name in thread.annotations:
                if is_wanted(name):
                    selected.add(start, end, name)
        return selected

    def _phases(self, prefix: str, threads: Iterable[Thread]) -> Spans[str]:
        phases = Spans[str]()
        for start, end, name in self._select(lambda name: name.startswith(prefix), threads):
            if phase := names.phase_of(name):
                phases.add(start, end, phase)
        return phases


def _training_threads(recording: Recording, work: Work) -> list[Thread]:
    """Returns those that launch kernels or mark steps.

    A thread that only loads batches holds up nobody by itself.
    """
    threads = []
    for thread_id, thread in recording.threads.items():
        marks_steps = any(name.startswith(names.STEP) for name in thread.annotations.labels)
        if marks_steps or thread_id in work.launching_threads:
            threads.append(thread)
    return threads or list(recording.threads.values())


def _steps(marks: Spans[str], recording: Recording) -> Spans[str]:
    work_times = array("d", (each.launch.start for each in recording.activities if each.launch))
    for thread in recording.threads.values():
        work_times += thread.operators.starts
    steps = Spans[str]()
    if not marks or not work_times:
        return steps

    if all(marks.index_at(time) == NO_SPAN for time in work_times):
        # torch 2.5.0 writes an empty mark at the end of each step, instead of one around it.
        start = min(work_times)
        for _, end, name in sorted(marks):
            if end > start:
                steps.add(start, end, name)
                start = end
        return steps

    # A last call of `profiler.step()` opens a step in which nothing happens. That one is left out.
    last_work = max(work_times)
    for start, end, name in sorted(marks):
        if start <= last_work:
            steps.add(start, end, name)
    return steps
