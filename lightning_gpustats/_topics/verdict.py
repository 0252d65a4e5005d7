"""Asks every rule about a run, and gives the run its account and its verdict."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from lightning_gpustats._account.books import Books
from lightning_gpustats._account.claims import Claim, Inconclusive
from lightning_gpustats._account.verdict import conclude, with_consequences
from lightning_gpustats._core.output import Judged
from lightning_gpustats._records.findings import HEALTHY, Account, Finding, Hint
from lightning_gpustats._records.framework import Framework
from lightning_gpustats._records.labels import COMPUTE
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import (
    accounting,
    blame,
    call_advice,
    order,
    phrases,
    spending,
    unnamed_forward,
)
from lightning_gpustats._topics.rule import Rule, RuleContext
from lightning_gpustats._util.notices import Notices

T = TypeVar("T")

MOST_HINTS = 3
_NOT_MEASURED_AFTER_ERROR = "some findings"


class Judge:
    """Asks every rule, and gives the verdict. One rule's bug costs a warning, and spares the other rules."""

    def __init__(
        self, framework: Framework, notices: Notices, price_per_gpu_hour: float | None = None
    ) -> None:
        self._context = RuleContext(framework)
        self._notices = notices
        self._guard = notices.guard("judging the run", _NOT_MEASURED_AFTER_ERROR)
        self._price = price_per_gpu_hour
        self._warned: dict[str, Finding] = {}
        """By code, each urgent finding as it last stood."""

    def __call__(self, run: Summary) -> Judged:
        """Returns the summary with its account, findings, verdict, hints and cost."""
        word = partial(self._context.framework.word, settings=run.settings)
        seconds = accounting.after_warmup(run) if accounting.is_timed(run) and not run.hang else {}
        books = Books(seconds, own_work=COMPUTE, word=word)
        faults, urgent = self._faults(run, books)
        if not run.hang:  # Its time would swamp every share.
            urgent += self._enter_losses(run, books)
        account = books.account()
        verdict = conclude(
            books,
            faults=faults,
            is_toy=accounting.is_toy(run, account),
            against_any_verdict=self._first_inconclusive(run, order.AGAINST_ANY_VERDICT),
            against_health=self._first_inconclusive(run, order.AGAINST_HEALTH),
        )
        if not verdict.findings and (inconclusive := self._overriding_inconclusive(run)):
            verdict = conclude(books, against_any_verdict=inconclusive)
        consequences = [
            books.as_finding(code, claim, claim.lost_s)
            for code, rule in order.CONSEQUENCES
            if (claim := self._ask(rule, run))
        ]
        verdict = with_consequences(verdict, consequences)
        self._warned = self._warned | {finding.code: finding for finding in urgent}

        run = replace(
            run,
            account=account if account.total_s and run.rank_zero.steady_steps else None,
            findings=verdict.findings,
            warnings=self._earlier_warnings(run, verdict.findings),
            verdict=verdict.text,
            seen=_about_health(run, account) if verdict.text == HEALTHY else "",
            needs_trace=bool(verdict.inconclusive and verdict.inconclusive.needs_trace),
            seen_where=verdict.inconclusive.where if verdict.inconclusive else (),
        )
        hints = [
            Hint(code, message.evidence, word(message.advice))
            for code, rule in order.HINTS
            if (message := self._ask(rule, run))
        ]
        unmeasured = [what for rule in order.NOT_MEASURED if (what := self._ask(rule, run))]
        with self._guard:
            run = spending.add(run, self._price)
        not_measured = dict.fromkeys((*run.not_measured, *unmeasured, *self._notices.not_measured))
        run = replace(run, hints=tuple(hints[:MOST_HINTS]), not_measured=tuple(not_measured))
        if not self._context.framework.sees_forward:
            run = unnamed_forward.shown(run)
        return Judged(run, tuple(urgent))

    def _earlier_warnings(self, run: Summary, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        standing = {finding.code for finding in findings}
        passed = [finding for code, finding in self._warned.items() if code not in standing]
        return (*passed, *order.PAST_HANGS(run))

    def _ask(self, rule: Rule[T], run: Summary, context: RuleContext | None = None) -> T | None:
        with self._guard:
            return rule(run, context or self._context)
        return None

    def _faults(self, run: Summary, books: Books) -> tuple[list[Finding], list[Finding]]:
        """Returns them all, and the urgent ones."""
        faults = []
        urgent = []
        for code, rule in order.FAULTS:
            if claim := self._ask(rule, run):
                faults.append(books.as_finding(code, claim, claim.lost_s))
                urgent += faults[-1:] if rule in order.URGENT else []
        return faults, urgent

    def _enter_losses(self, run: Summary, books: Books) -> list[Finding]:
        """Returns the urgent findings."""
        context = self._context._replace(left=books.left, claimed=books.claimed, found=books.claimed_by)
        urgent = []
        for code, rule in order.LOSSES:
            shown_before = len(books.always_shown)
            answer = self._ask(rule, run, context)
            if code in order.CURED_AT_THEIR_LINE and isinstance(answer, Claim):
                answer = call_advice.add_to(answer, run)
            books.enter(code, answer)
            if code == "stalls" and isinstance(answer, Claim):
                run = blame.without_stalls(run, answer.seconds)
            if rule in order.URGENT:
                urgent += books.always_shown[shown_before:]
        return urgent

    def _first_inconclusive(self, run: Summary, rules: Iterable[Rule[Inconclusive]]) -> Inconclusive | None:
        return next(filter(None, (self._ask(rule, run) for rule in rules)), None)

    def _overriding_inconclusive(self, run: Summary) -> Inconclusive | None:
        if _NOT_MEASURED_AFTER_ERROR in self._notices.not_measured:
            return Inconclusive("some of the checks failed")
        return self._first_inconclusive(run, order.WHILE_IT_RUNS)


def _about_health(run: Summary, account: Account) -> str:
    share = f"{account.share(account.useful_s):.0%} of the time"
    if not account.is_mostly_useful:
        return f"The model's own work takes {share}, and the rest is too short to be worth changing."
    if run.clock == "device":
        return f"The GPU was the limit: it did the model's own work for {share}.{phrases.suggest_trace(run)}"
    return f"The model's own work takes {share}, on the CPU."
