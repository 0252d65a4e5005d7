"""Notices that the loop has stopped moving, and tells where it stands. It never kills or interrupts."""

import threading
import time
from collections.abc import Mapping
from dataclasses import replace

from lightning_gpustats._analysis import hangs
from lightning_gpustats._base import frames, snapshot
from lightning_gpustats._base.clock import Deadline
from lightning_gpustats._base.units import duration
from lightning_gpustats._probes import activities
from lightning_gpustats._probes.loaders import LoaderProbe
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._ranks import group
from lightning_gpustats._records import decode, evidence
from lightning_gpustats._records.hang import Standstill
from lightning_gpustats._records.phases import CHECKPOINT, OTHER, VALIDATION, WARMUP, line_of
from lightning_gpustats._records.summary import Hang, Place
from lightning_gpustats._timing.timer import WARMUP_STEPS
from lightning_gpustats._views import text

LEAST_S, GAP_FACTOR, FIRST_TIME_S = 60.0, 10.0, 600.0
# A tick that comes later than this was suspended with the rest of the process, and that time does not count.
_LONGEST_TICK_S = 1.0
_DESCRIBE_AFTER_S, _INTERRUPTED_AFTER_S, _GRACE_S, _MAX_FRAMES = 1.0, 5.0, 2.0, 24


class Watchdog(Probe):
    name = "the hang watch"

    def __init__(self, context: Context, loaders: LoaderProbe) -> None:
        super().__init__(context)
        self._loaders = loaders
        self._watched = threading.get_ident()
        self._ticked_at = self._judged_at = time.monotonic()
        self._progress: object = None
        self._still_s = 0.0
        self._longest_s: dict[str, float] = {}
        self._has_passed: set[str] = set()
        self._last_epoch: int | None = None
        self._standstill: Standstill | None = None
        self._before_moving: Standstill | None = None
        self._hang: Hang | None = None
        self._over: list[Hang] = []

    def end_epoch(self) -> None:
        self._last_epoch = self.context.timer.batches_in_epoch

    def tick(self) -> None:
        context, now = self.context, time.monotonic()
        timer, line = context.timer, line_of(context.timer.label)
        gap_s, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK_S), now
        if (progress := (timer.since, timer.moves, context.job.loop.progress())) != self._progress:
            if before := self._standstill:
                known_s = self._longest_s.get(line_of(before.label), 0.0)
                self._longest_s[line_of(before.label)] = max(known_s, before.still_s)
            self._has_passed |= {line_of(label) for label in timer.totals.outside.copy()} - {line}
            # Ctrl-C moves the loop too, as it unwinds. So what stood is kept for one tick more.
            self._progress, self._still_s, self._standstill, self._before_moving = progress, 0.0, None, before
        else:
            self._still_s += gap_s
            self._before_moving = None
            if self._still_s >= min(_DESCRIBE_AFTER_S, self._limit_s("") / 4):
                self._standstill = self._describe()
        context.channel.status = self._standstill and decode.dump(self._standstill)
        # Judging a thousand ranks takes a while, so a hang that goes on is looked at less often.
        is_known = self._hang and self._standstill and now - self._judged_at < _GRACE_S
        if not (self._before_moving or is_known):
            self._judged_at = now
            self._judge(now)

    def _limit_s(self, activity: str) -> float:
        timer, line = self.context.timer, line_of(self.context.timer.label)
        is_first = line in (VALIDATION, CHECKPOINT) and line not in self._has_passed
        is_starting = line == WARMUP or timer.steps < WARMUP_STEPS or activity == evidence.COMPILE
        least_s = FIRST_TIME_S if is_first or is_starting else LEAST_S
        return self.context.options.hang_after_s or max(least_s, GAP_FACTOR * self._longest_s.get(line, 0.0))

    def _describe(self) -> Standstill:
        job, timer = self.context.job, self.context.timer
        stack = snapshot.of_thread(self._watched, job.entry)
        activity, line = activities.describe(stack, self._loaders.index_of)
        in_worker, has_died = None, False
        if activity.startswith(evidence.LOADER):
            in_worker, has_died = self._loaders.stuck_worker(int(activity.removeprefix(evidence.LOADER)))
        lines = [frame.line for frame in stack[:_MAX_FRAMES]]
        line = in_worker or line
        return Standstill(
            still_s=self._still_s,
            limit_s=self._limit_s(activity),
            label=timer.label,
            activity=activity,
            step=None if timer.step is None else timer.step + 1,
            place=line
            and Place(frames.shown(line[0]), *line[1:], rank=job.rank, workers=int(bool(in_worker))),
            stack=tuple(Place(frames.shown(file), number, name) for file, number, name in lines),
            worker_died=has_died,
            collectives=group.collectives_so_far() if job.world_size > 1 else None,
            batches=job.loop.batches() or self._last_epoch,
            batches_so_far=timer.batches_in_epoch,
        )

    def _judge(self, now: float) -> None:
        job, channel, own = self.context.job, self.context.channel, self._standstill
        silent_after_s = 3 * channel.beat_s + 1
        heard = {rank: news for rank, news in channel.heard.items() if now - news[0] < silent_after_s}
        if job.rank:  # Rank zero speaks for all, unless it or the store is gone.
            is_hung = own is not None and own.still_s >= own.limit_s + _GRACE_S and not heard
            self._tell(hangs.group({job.rank: own}) if own and is_hung else None)
            return
        ranks = {0: own} if own else {}
        for rank, (at, status) in heard.items():
            # Of many ranks' stacks, only the few that are kept are worth decoding.
            if status and (own.still_s >= own.limit_s if own else job.stage != "fit"):
                standstill = decode.load(Standstill, {**status, "stack": []})
                ranks[rank] = replace(standstill, still_s=standstill.still_s + now - at)
        done = {rank for rank, summary in channel.summaries.items() if summary.final}
        silent = channel.heard.keys() - heard.keys() - done
        someone_moves = not own or any(not status for rank, (_, status) in heard.items() if rank not in done)
        is_hung = hangs.is_hung(ranks, someone_moves=someone_moves, in_lockstep=job.stage == "fit")
        for numbers in hangs.alike(ranks).values() if is_hung else ():
            if first := numbers[0]:
                stack = tuple(decode.load(Place, place) for place in heard[first][1]["stack"])
                ranks[first] = replace(ranks[first], stack=stack)
        self._tell(hangs.group(ranks, silent) if is_hung else None)

    def _tell(self, hang: Hang | None) -> None:
        was, self._hang = self._hang, hang
        notices, steady = self.context.notices, self.context.timer.totals.steady.copy()
        if hang and not was:
            at = "" if hang.step is None else f" at step {hang.step}"
            pace = f" (a step takes {duration(steady.total_s / steady.steps)})" if steady.steps else ""
            notices.warn(f"no progress for {duration(hang.still_s)}{at}{pace}.", *text.hang_rows(hang))
        elif was and not hang:
            notices.warn(f"progress has resumed after {duration(was.still_s)}.")
            self._over = [*self._over[-7:], was]
        if bool(hang) != bool(was):
            self.context.news.set()

    def report(self) -> Mapping[str, object]:
        return {"hang": self._hang, "past_hangs": tuple(self._over)}

    def close(self, deadline: Deadline, error: BaseException | None) -> None:
        own = self._standstill or self._before_moving
        if error is None or (own is None and self._hang and self.context.job.world_size == 1):
            self._tell(None)
        elif own and not self._hang and isinstance(error, KeyboardInterrupt | SystemExit):
            # Someone gave up before our limit came. A hook that runs once in an epoch has no usual time.
            usual_s = GAP_FACTOR * self._longest_s.get(line := line_of(own.label), 0.0)
            is_known = own.limit_s < FIRST_TIME_S and (line != OTHER or own.activity == evidence.COLLECTIVE)
            if is_known and own.still_s >= max(_INTERRUPTED_AFTER_S, usual_s):
                self._hang = hangs.group({self.context.job.rank: own})
