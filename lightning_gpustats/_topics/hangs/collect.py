"""The hang watch. It tells that the job has stopped moving, and ends it only where `on_hang` says so."""

import time
from collections.abc import Iterator
from dataclasses import replace

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.ranks.channel import RankBeat
from lightning_gpustats._records import codec
from lightning_gpustats._records.hangs import Hang, HangsOfRank, HangsOfRun, Standing
from lightning_gpustats._records.labels import phase_of
from lightning_gpustats._topics.hangs import abort, grouping, patience, table
from lightning_gpustats._topics.hangs.history import History
from lightning_gpustats._topics.hangs.standstill import Standstill
from lightning_gpustats._topics.hangs.stillness import Stillness
from lightning_gpustats._util.background import BackgroundLoop
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.units import duration

_GRACE_S = 2.0
"""How long another rank leaves rank zero to speak first."""
_JUDGE_AGAIN_S = 2.0
"""Judging a thousand ranks takes a while, so a hang that goes on is looked at less often."""
_MOST_PAST_HANGS = 8
# A standstill is worth showing once it has lasted this long, and as long as this many steps.
NOTABLE_S = 4.0
_NOTABLE_STEPS = 5


def collectors(context: Context) -> list[Collector]:
    if context.options.hang_after_s == 0:
        return []
    if context.job.world_size == 1:
        return [HangWatch(context, None)]
    history = History(context)
    return [history, HangWatch(context, history)]


class HangWatch(Collector):
    name = "the hang watch"

    def __init__(self, context: Context, history: History | None) -> None:
        super().__init__(context)
        self._stillness = Stillness(context, history)
        self._judged_at = time.monotonic()
        self._hang: Hang | None = None
        self._past_hangs: list[Hang] = []

    def meet_device(self) -> None:
        self._stillness.learn_timeout()

    def end_epoch(self) -> None:
        self._stillness.last_epoch_length = self.context.tape.batches_in_epoch

    def tick(self) -> None:
        self._stillness.check()
        own = self._stillness.now
        self.context.channel.status = own and codec.to_plain(own)
        self._post(own)
        was_just_judged = self._hang and own and time.monotonic() - self._judged_at < _JUDGE_AGAIN_S
        if self._stillness.just_ended or was_just_judged:
            return
        self._judged_at = time.monotonic()
        self._tell(self._hang_of_own_rank() if self.context.job.rank else self._hang_of_job())

    def _post(self, own: Standstill | None) -> None:
        """Posts a standstill for the report.

        Long before the limit, a reader of the report should not be told that the job is moving.
        """
        shared = self.context.shared
        before = shared.standstill
        is_unusual = own and own.still_s >= max(NOTABLE_S, _NOTABLE_STEPS * self._step_s())
        shared.standstill = _standing(own.as_its_gpu_stands()) if own and is_unusual else None
        if (before is None) != (shared.standstill is None) and self.context.tape.is_running:
            shared.save_report_now()

    def _step_s(self) -> float:
        ledger = self.context.ledger
        steady = ledger.steady.copy()
        return steady.mean_step_s or ledger.first_step_s or 0.0

    def _recent_heartbeats(self) -> dict[int, RankBeat]:
        channel = self.context.channel
        silent_before = time.monotonic() - (3 * channel.beat_s + 1)
        return {rank: beat for rank, beat in channel.heard.items() if beat.heard_at > silent_before}

    def _hang_of_own_rank(self) -> Hang | None:
        """Returns the hang as this rank alone sees it.

        Rank zero speaks for all, unless it or the store is gone.
        """
        own = self._stillness.now
        if own is None or own.still_s < own.limit_s + _GRACE_S or self._recent_heartbeats():
            return None
        return self._hang_seen_from(own)

    def _hang_seen_from(self, own: Standstill) -> Hang:
        return grouping.as_hang_of_one(self.context.job.rank, own, self.context.job.world_size)

    def _hang_of_job(self) -> Hang | None:
        channel = self.context.channel
        own = self._stillness.now
        in_lockstep = self.context.job.stage == "fit"
        beats = self._recent_heartbeats()
        ranks = {0: own} if own else {}
        may_be_hung = own.still_s >= (own.usual_limit_s or own.limit_s) if own else not in_lockstep
        if may_be_hung:
            # Of many ranks' stacks, only the few that are kept are worth decoding. That comes below.
            ranks |= {rank: _standstill_in(beat, stack=False) for rank, beat in beats.items() if beat.status}

        done = {rank for rank, summary in channel.summaries.items() if summary.final}
        someone_moves = not own or any(not beat.status for rank, beat in beats.items() if rank not in done)
        if not grouping.is_hung(ranks, someone_moves=someone_moves, in_lockstep=in_lockstep):
            return None
        silent = channel.heard.keys() - beats.keys() - done
        for first, *_ in grouping.by_situation(ranks, is_any_silent=bool(silent)).values():
            if first:
                ranks[first] = _standstill_in(beats[first], stack=True)
        return grouping.as_hang(ranks, silent)

    def _tell(self, hang: Hang | None) -> None:
        before = self._hang
        self._hang = hang
        if hang and not before:
            self.context.notices.warn(self._headline(hang), *table.as_lines(hang))
        elif before and not hang:
            self.context.notices.warn(f"progress has resumed after {duration(before.still_s)}.")
            self._past_hangs = [*self._past_hangs, before][-_MOST_PAST_HANGS:]
        if bool(hang) != bool(before):
            self.context.shared.save_report_now()
        if hang and self.context.options.on_hang == "abort" and self._is_sure_of(hang):
            self._abort()
        elif hang and not before:
            self._call_the_user()

    def _is_sure_of(self, hang: Hang) -> bool:
        """Tells whether the job cannot be healthy, or has outlasted the limit that the user gave."""
        if self.context.options.hang_after_s:
            return True
        # A rank that is not heard may be in one long call that holds the GIL, such as a large pickle.
        heard = sum(group.count for group in hang.groups if group.doing != grouping.SILENT)
        is_any_unheard = heard < self.context.job.world_size and self.context.job.stage == "fit"
        return not hang.is_working and not (is_any_unheard and hang.still_s < patience.FIRST_TIME_S)

    def _call_the_user(self) -> None:
        action = self.context.options.on_hang
        if callable(action) and (summary := self.context.shared.summary()):

            def call() -> None:
                action(summary)

            # On a thread of its own, since it may take long.
            BackgroundLoop("on-hang", call, guard=self.context.notices.guard("on_hang")).start()

    def _abort(self) -> None:
        context = self.context
        job_pids: set[int] = set()
        with context.notices.guard("saving the last report"):
            context.notices.warn(f'ending the job with exit code {abort.EXIT_CODE}, since on_hang="abort".')
            if summary := context.shared.summary():
                job_pids = {pid for rank in summary.ranks for pid in rank.pids}
                context.shared.save_last_report(replace(summary, status="failed", remaining_s=None))
        abort.end_process(job_pids)

    def _headline(self, hang: Hang) -> str:
        steady = self.context.ledger.steady.copy()
        text = f"no progress for {duration(hang.still_s)}"
        if hang.step is not None:
            text += f" at step {hang.step}"
        if steady.steps:
            text += f" (a step takes {duration(steady.mean_step_s)})"
        return f"{text}. It still computes or does I/O." if hang.is_working else f"{text}."

    def evidence(self) -> Iterator[HangsOfRank | HangsOfRun]:
        yield HangsOfRank(gpu_was_busy=self._stillness.gpu_was_busy.copy())
        standstill = self.context.shared.standstill
        yield HangsOfRun(hang=self._hang, past_hangs=tuple(self._past_hangs), standstill=standstill)

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self._stillness.gpu_watch.stop(deadline.left_s)
        self.context.shared.standstill = None
        own = self._stillness.now or self._stillness.just_ended
        has_moved_on = own is None and self.context.job.world_size == 1
        was_interrupted = isinstance(error, KeyboardInterrupt | SystemExit)
        if error is None or has_moved_on:
            self._tell(None)
        elif own and was_interrupted and not self._hang and self._stillness.was_worth_interrupting(own):
            self._hang = self._hang_seen_from(own)


def _standing(standstill: Standstill) -> Standing:
    return Standing(standstill.still_s, phase_of(standstill.label), standstill.place)


def _standstill_in(beat: RankBeat, *, stack: bool) -> Standstill:
    """Returns a rank's standstill as it stands now, if it has gone on since the heartbeat."""
    standstill = codec.from_plain(Standstill, beat.status if stack else {**beat.status, "stack": []})
    return replace(standstill, still_s=standstill.still_s + time.monotonic() - beat.heard_at)
