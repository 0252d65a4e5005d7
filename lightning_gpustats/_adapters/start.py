"""Puts a run together from the topics' collectors and the outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from lightning_gpustats._adapters import runs_of_process
from lightning_gpustats._core.clocks import clock_for
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.job import JobInfo
from lightning_gpustats._core.ledger import Ledger
from lightning_gpustats._core.output import Judged, Output
from lightning_gpustats._core.ranks.channel import RankChannel
from lightning_gpustats._core.ranks.labels import GpuLabels, RankInfo
from lightning_gpustats._core.reporter import Judge
from lightning_gpustats._core.run import Run
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._outputs import loggers as logger_outputs
from lightning_gpustats._outputs import own_board
from lightning_gpustats._outputs.saver import Saver, ShortReports
from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._private_api import distributed, stack_copy
from lightning_gpustats._private_api.loggers import has_open_bar
from lightning_gpustats._records import launch, report
from lightning_gpustats._records.options import Options
from lightning_gpustats._topics import TOPICS, verdict
from lightning_gpustats._util import console
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.notices import Notices

_COLLECTING = [import_module(f"lightning_gpustats._topics.{topic}.collect") for topic in TOPICS]
console.has_open_bar = has_open_bar


def start_run(job: JobInfo, options: Options, loggers: Sequence[Any], short_reports: ShortReports) -> Run:
    """Blocks until the driver's first answer, or the limit. Whatever it raises, it leaves nothing behind."""
    runs_of_process.before_start()
    lacks_stacks = options.stacks and not stack_copy.has_gil()
    if lacks_stacks:
        options = replace(options, stacks=False)
    board_dir = None
    if log_dir := launch.from_environment().log_dir:
        board_dir = log_dir if own_board.is_installed() else None
        job = replace(job, log_dir=log_dir, has_loggers=job.has_loggers or bool(board_dir))
    notices = Notices(job.rank, hold=job.stage != "fit")
    if lacks_stacks:
        text = "not measured: lines of code, as free-threaded Python's stacks cannot be read safely."
        notices.warn_once("no GIL", text, not_measured="lines of code", every_rank=False)
    tape = Tape(clock_for(job.device))
    context = Context(job, options, notices, tape, Ledger(tape), _channel(job, options, notices))
    collectors: list[Collector] = []
    try:
        collectors = all_collectors(context)
        run = Run(context, collectors, _outputs(context, loggers, short_reports, board_dir), _judge(context))
    except BaseException as error:
        for collector in collectors:
            with notices.guard(collector.name):
                collector.stop(Deadline(0.0), error)
        tape.device_clock.close()
        raise
    runs_of_process.under_way.add(id(run))
    run.on_end = partial(runs_of_process.under_way.discard, id(run))
    if job.framework.sees_forward:  # Of a loop that is only observed, the first step tells.
        runs_of_process.on_watched()
    try:
        run.start()
    except BaseException:
        run.end(None, discard=True)
        raise
    return run


def all_collectors(context: Context) -> list[Collector]:
    collectors: list[Collector] = []
    for name, topic in zip(TOPICS, _COLLECTING, strict=True):
        with context.notices.guard(f"starting to measure {name}", name):
            collectors += topic.collectors(context)
    return collectors


def _outputs(
    context: Context, loggers: Sequence[Any], short_reports: ShortReports, board_dir: str | None
) -> list[Output]:
    if context.job.rank:
        return []
    outputs = logger_outputs.outputs_for(loggers, context)
    if board_dir:
        outputs.append(own_board.OwnBoard(context, board_dir))
    if context.options.report:
        outputs.insert(0, Saver(context, short_reports))
    return outputs


def _judge(context: Context) -> Judge:
    judge = verdict.Judge(context.job.framework, context.notices, context.options.price_per_gpu_hour)

    def judge_for_users(record: report.Summary) -> Judged:
        return judge(Summary.of(record))

    return judge_for_users


def _channel(job: JobInfo, options: Options, notices: Notices) -> RankChannel:
    labels = GpuLabels(options, job.world_size, job.nodes)
    info = RankInfo(job.rank, job.node, job.local_rank)
    if job.world_size == 1:
        return RankChannel(labels, info)
    if job.store is None:
        text = "this strategy has no torch.distributed store, so only rank zero is shown."
        notices.warn_once("no store", text, not_measured="the other ranks", every_rank=False)
        return RankChannel(labels, info)
    # Only now, since some builds of torch have no stores.
    from lightning_gpustats._core.ranks.receiver import Receiver
    from lightning_gpustats._core.ranks.sender import Sender

    # Outside a fit, ranks may end far apart, and must hear in time that rank zero is leaving.
    beat_s = min(5.0 if job.stage == "fit" else 0.4, (options.hang_after_s or 60.0) / 4)
    beat_s = min(beat_s, (distributed.timeout_s(job.device) or math.inf) / 8)
    kind = Sender if job.rank else Receiver
    return kind(labels, info, job, notices, beat_s)
