"""Keeps an account of every file, and merges their verdicts into one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lightning_gpustats._account.books import Books
from lightning_gpustats._account.claims import Claim, Inconclusive, Seconds
from lightning_gpustats._account.verdict import Verdict, conclude
from lightning_gpustats._records.findings import HEALTHY, UNDECIDED, Account, Finding, Hint
from lightning_gpustats._records.trace import Trace, TraceRank
from lightning_gpustats._traces import hints, inconclusive, rank_rules, rules, waiting
from lightning_gpustats._traces.evidence import Evidence
from lightning_gpustats._traces.waiting import Waits
from lightning_gpustats._util.units import count, millis, ranges

_Rule = Callable[[Evidence, Seconds], Claim | Inconclusive | None]
_OF_THE_JOB = ("straggler", "communication_bound")
_MOST_FILES_NAMED = 3


class _Judged(NamedTuple):
    file: Evidence
    account: Account
    verdict: Verdict


class TraceJudge:
    """Gives traces their verdict.

    The files are either the ranks of one job, or separate traces that are not compared.
    """

    def __init__(self, files: Sequence[Evidence]) -> None:
        self._files = sorted(files, key=lambda file: file.figures.rank)
        self._is_one_job = waiting.are_ranks_of_one_job(files)
        self._sound = [file for file in self._files if not inconclusive.against_any_verdict(file)]
        self._waits = waiting.compare(self._sound) if self._is_one_job else {}
        self._straggler = rank_rules.straggler(self._sound, self._waits) if self._is_one_job else None
        self._communication = None
        if self._is_one_job and self._sound:
            self._communication = rank_rules.communication_bound(self._sound, self._waits)

    def explanation(self) -> Trace:
        judged = [self._judge(file) for file in self._sound]
        findings = self._findings(judged)
        has_verdict = any(each.verdict.findings and not each.verdict.inconclusive for each in judged)
        verdict = findings[0].code if has_verdict else self._verdict_without_findings(judged)
        shown = self._to_show(judged, verdict)
        return Trace(
            verdict=verdict,
            findings=findings,
            hints=self._hints(),
            ranks=tuple(_with_waits(file.figures, self._waits) for file in self._files),
            seen="" if has_verdict else self._seen(shown, verdict),
            not_measured=tuple(self._not_measured(has_findings=has_verdict)),
            account=shown and shown.account,
        )

    def _rules_in_order(self) -> tuple[tuple[str, _Rule], ...]:
        """Lists the rules.

        Each gets the time that those before it have left. One with no code only sets time aside.
        """
        return (
            ("straggler", self._wait_for_a_straggler),
            ("communication_bound", self._exchange),
            ("slow_start", rules.slow_start),
            ("input_bound", rules.input_bound),
            ("transfer_bound", rules.transfer_bound),
            ("", rules.cost_of_profiling),
            ("gpu_underused", rules.gpu_underused),
            ("", rules.idle_without_launches),
            ("", rules.unexplained_collectives),
        )

    def _wait_for_a_straggler(self, file: Evidence, left: Seconds) -> Claim | None:
        return self._straggler if self._straggler and self._straggler.rank != file.figures.rank else None

    def _exchange(self, file: Evidence, left: Seconds) -> Claim | None:
        return self._communication if self._is_one_job else rank_rules.communication_bound([file], {})

    def _judge(self, file: Evidence) -> _Judged:
        # A copy within the GPU is the model's own work. The rules claim those to and from the host.
        books = Books(rules.seconds_of(file), own_work=(rules.COMPUTE, rules.COPIES), word=str)
        for code, rule in self._rules_in_order():
            books.enter(code, rule(file, books.left))
        why = inconclusive.against_health(file)
        return _Judged(
            file, books.account(), conclude(books, against_health=Inconclusive(why) if why else None)
        )

    def _findings(self, judged: list[_Judged]) -> tuple[Finding, ...]:
        """Returns the findings, the costliest first.

        A straggler leads, since it explains what its rank shows.
        """
        by_code = defaultdict[str, list[tuple[Evidence, Finding]]](list)
        for file, _, verdict in judged:
            for finding in verdict.findings:
                by_code[finding.code].append((file, finding))
        findings = [self._merged(found) for found in by_code.values()]
        return tuple(sorted(findings, key=lambda each: (each.code != "straggler", -(each.lost_s or 0.0))))

    def _merged(self, found: list[tuple[Evidence, Finding]]) -> Finding:
        """Returns one finding for all the files that have it, in the words of the worst."""
        worst, finding = max(found, key=lambda entry: entry[1].lost_s or 0.0)
        if len(self._files) == 1 or (self._is_one_job and finding.code in _OF_THE_JOB):
            return finding
        evidence = self._about(worst, finding.evidence)
        if others := [file for file, _ in found if file is not worst]:
            evidence += f" This was also found on {self._name(others)}."
        return replace(finding, evidence=evidence, rank=worst.figures.rank)

    def _to_show(self, judged: list[_Judged], verdict: str) -> _Judged | None:
        having_it = [each for each in judged if any(loss.code == verdict for loss in each.verdict.findings)]
        return min(
            having_it or judged, key=lambda each: each.account.share(each.account.useful_s), default=None
        )

    def _hints(self) -> tuple[Hint, ...]:
        """Returns each from the first file that has it."""
        by_code: dict[str, Hint] = {}
        for file in self._sound:
            for hint in hints.hints_of(file):
                by_code.setdefault(hint.code, replace(hint, evidence=self._about(file, hint.evidence)))
        return tuple(by_code.values())

    def _verdict_without_findings(self, judged: list[_Judged]) -> str:
        undecided = [(file, why) for file in self._files if (why := inconclusive.against_any_verdict(file))]
        undecided = undecided or [
            (file, verdict.inconclusive.text) for file, _, verdict in judged if verdict.inconclusive
        ]
        if not undecided:
            return HEALTHY
        file, why = undecided[0]
        if len(undecided) == len(self._files):
            return f"{UNDECIDED}: {why}"
        return f"{UNDECIDED}: on {self._name([file])}, {why}"

    def _seen(self, shown: _Judged | None, verdict: str) -> str:
        if shown is None:
            return self._about(self._files[0], _loader_on_the_host(self._files[0]))
        share = shown.account.share(shown.account.useful_s)
        limit = "The GPU was the limit: it" if verdict == HEALTHY else "The GPU"
        return self._about(shown.file, f"{limit} computed for {share:.0%} of the time.")

    def _about(self, file: Evidence, message: str) -> str:
        """Says which file the words are about, where there are several."""
        return f"On {self._name([file])}: {message}" if message and len(self._files) > 1 else message

    def _not_measured(self, has_findings: bool) -> Iterator[str]:
        files_by_note = defaultdict[str, list[Evidence]](list)
        for file in self._files:
            notes = list(inconclusive.not_measured(file))
            if has_findings and (why := inconclusive.against_any_verdict(file)):
                notes.append(f"No rule was applied, since {why}.")
            for note in notes:
                files_by_note[note].append(file)
        for note, files in files_by_note.items():
            yield note if len(files) == len(self._files) else f"On {self._name(files)}: {note}"
        if about_comparing := self._about_comparing():
            yield about_comparing

    def _about_comparing(self) -> str | None:
        given = len(self._files)
        if given > 1 and not self._is_one_job:
            return "The files are not distinct ranks of one job, so they were not compared."
        if not any(file.collectives for file in self._files):
            return None
        if given > 1 and not self._waits:
            return "The ranks' collectives could not be paired, so who waits for whom is not known."
        world_size = self._files[0].job.world_size or 0
        if given < world_size:
            return (
                f"This covers {given} of {world_size} ranks. A straggler among the others would not be seen."
            )
        if any(waiting.head_start(each.exposed) > sum(each.exposed) / 2 for each in self._waits.values()):
            return (
                "Some ranks waited mostly in the first collective. The profiler's own start can cause that, "
                "so it counts toward no finding."
            )
        return None

    def _name(self, files: Sequence[Evidence]) -> str:
        if self._is_one_job:
            noun = "rank" if len(files) == 1 else "ranks"
            return f"{noun} {ranges(file.figures.rank for file in files)}"
        if len(files) > _MOST_FILES_NAMED:
            return count(len(files), "file")
        return ", ".join(Path(file.figures.file).name for file in files)


def _with_waits(figures: TraceRank, waits: dict[int, Waits]) -> TraceRank:
    if figures.rank not in waits:
        return figures
    for_rank = waits[figures.rank].for_rank
    return replace(
        figures,
        waited_ms=round(sum(for_rank.values(), 0.0), 6),
        waited_for=max(for_rank, key=for_rank.__getitem__, default=None),
    )


def _loader_on_the_host(file: Evidence) -> str:
    if not file.loader_ms:
        return ""
    waited = f"The host waited {millis(file.loader_ms)} for batches"
    return f"{waited}, and its steps took {millis(file.steps_ms)}." if file.steps_ms else f"{waited}."
