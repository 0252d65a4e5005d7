"""Settles claims one by one, so that no second is counted twice, and none is lost."""

from collections.abc import Callable, Collection

from lightning_gpustats._account.claims import Claim, Inconclusive, Seconds
from lightning_gpustats._records.cures import Advice
from lightning_gpustats._records.findings import Account, Finding

_NOTHING_S = 1e-7
"""Less is a rounding error."""


class Books:
    def __init__(self, seconds: Seconds, own_work: Collection[str], word: Callable[[Advice], str]) -> None:
        """Opens the books.

        What nobody claims of the labels in `own_work` is useful, and of the others unexplained.
        """
        self.left = {label: span for label, span in seconds.items() if span > 0}
        self.claimed: dict[str, float] = {}
        self.claimed_by: dict[str, dict[str, float]] = {}
        """The part of that which went to losses, by their codes. The rest was set aside."""
        self.always_shown: list[Finding] = []
        self._total_s = sum(self.left.values())
        self._own_work = own_work
        self._word = word
        self._losses: list[Finding] = []
        self._inconclusives: list[tuple[float, Inconclusive]] = []

    def enter(self, code: str, answer: Claim | Inconclusive | None) -> None:
        """Records a rule's answer. It gets only the seconds that earlier ones have left."""
        if answer is None:
            return
        taken = self._take(answer.seconds)
        taken_s = sum(taken.values(), 0.0)
        if isinstance(answer, Inconclusive):
            self._inconclusives.append((taken_s, answer))
            return
        of_code = self.claimed_by.setdefault(code, {})
        for label, span in taken.items():
            of_code[label] = of_code.get(label, 0.0) + span
        if taken_s > _NOTHING_S:
            self._losses.append(self.as_finding(code, answer, taken_s))
            if answer.is_always_a_finding:
                self.always_shown.append(self._losses[-1])
        elif answer.is_always_a_finding:
            self.always_shown.append(self.as_finding(code, answer, answer.lost_s))

    def as_finding(self, code: str, claim: Claim, lost_s: float | None) -> Finding:
        evidence, advice = claim.message
        return Finding(
            code, evidence, self._word(advice), lost_s, claim.rank, claim.phase, claim.step, claim.where
        )

    def _take(self, seconds: Seconds) -> Seconds:
        taken = {}
        for label, wanted_s in seconds.items():
            span = min(wanted_s, self.left.get(label, 0.0))
            if span > 0:
                self.left[label] -= span
                self.claimed[label] = self.claimed.get(label, 0.0) + span
                taken[label] = span
        return taken

    def account(self) -> Account:
        useful_s = sum(span for label, span in self.left.items() if label in self._own_work)
        losses = sorted(self._losses, key=lambda loss: -(loss.lost_s or 0.0))
        inconclusive = self.largest_inconclusive()
        return Account(
            self._total_s,
            useful_s,
            self._unexplained_s,
            tuple(losses),
            inconclusive.where if inconclusive else (),
        )

    @property
    def _unexplained_s(self) -> float:
        unclaimed_s = sum(span for label, span in self.left.items() if label not in self._own_work)
        return unclaimed_s + sum(taken_s for taken_s, _ in self._inconclusives)

    def largest_inconclusive(self) -> Inconclusive | None:
        """Returns the one that holds the most of the unexplained time, if that is a good part of it."""
        taken_s, inconclusive = max(self._inconclusives, key=lambda entry: entry[0], default=(0.0, None))
        return inconclusive if taken_s > self._unexplained_s / 3 else None
