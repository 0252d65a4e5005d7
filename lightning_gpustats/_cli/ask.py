"""``lightning-gpustats ask``."""

import argparse
import json
import os
import posixpath
import tempfile
import uuid
from collections import Counter
from dataclasses import replace

from lightning_gpustats._cli import common
from lightning_gpustats._outputs import answer_text, asker, trace_text
from lightning_gpustats._outputs.files import FoundReport
from lightning_gpustats._records import asking, codec
from lightning_gpustats._records.asking import Answer, Request
from lightning_gpustats._records.trace import Trace
from lightning_gpustats._util.units import count, ranges


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("path", metavar="RUN", help="the folder of a live run, or its gpustats.json")
    command.add_argument(
        "--trace", type=_steps, metavar="STEPS", help="record its next steps, and explain them"
    )
    common.add_json(command)


def _steps(typed: str) -> int:
    if not (typed.isdecimal() and 1 <= int(typed) <= asking.MOST_TRACE_STEPS):
        raise argparse.ArgumentTypeError(
            f"{typed!r} is not a number of steps from 1 to {asking.MOST_TRACE_STEPS}"
        )
    return int(typed)


def run(options: argparse.Namespace) -> int:
    answer = Answer(0)
    trace = None
    try:
        report, run_id = asker.live_run(options.path)
        request = Request(uuid.uuid4().hex, run_id, options.trace or 0)
        shown = ""
        for answer in asker.ask(report, request):
            if asking.is_under_way(answer) and _progress(answer) != shown:
                shown = _progress(answer)
                common.complain(shown)
        if not answer.ranks:
            raise asker.NoAnswer(f"no rank of {report.name} has answered")
        if options.trace:
            trace = _explain(report, request, answer)
    except asker.NoAnswer as error:
        common.complain(str(error))
    if options.json:
        common.show(json.dumps(_as_json(answer, trace)))
    elif trace:
        common.show(trace_text.render(trace))
    elif answer.ranks:
        common.show(answer_text.render(answer))
    return 0 if answer.ranks and (trace or not options.trace) else common.FAILED


def _progress(answer: Answer) -> str:
    states = Counter(rank.trace.state for rank in answer.ranks if rank.trace)
    parts = ", ".join(f"{count(ranks, 'rank')} {state}" for state, ranks in states.items())
    return f"{parts} (it was in {answer.ranks[0].phase or 'a step'} when asked)"


def _explain(report: FoundReport, request: Request, answer: Answer) -> Trace:
    """Explains the ranks' traces here, so that the job's machine is spared that. Raises NoAnswer."""
    from lightning_gpustats._traces.explain import explain  # Only now, so that a plain answer comes sooner.

    folder = posixpath.dirname(report.path)
    saved = [rank.rank for rank in answer.ranks if rank.trace and rank.trace.state == asking.SAVED]
    names = {rank: asking.trace_name(request.id, rank) for rank in saved}
    names = {rank: name for rank, name in names.items() if report.fs.exists(f"{folder}/{name}")}
    reasons = [rank.trace.why_not for rank in answer.ranks if rank.trace and rank.trace.why_not]
    why = answer.refusal or next(iter(reasons), "no trace has reached this folder")
    if not names:
        raise asker.NoAnswer(f"no trace was recorded: {why}")
    with tempfile.TemporaryDirectory() as copies:
        for name in names.values():
            report.fs.get_file(f"{folder}/{name}", f"{copies}/{name}")
        trace = explain([f"{copies}/{name}" for name in names.values()])
    shown_folder = posixpath.dirname(report.shown_path)
    ranks = [
        replace(each, file=posixpath.join(shown_folder, os.path.basename(each.file))) for each in trace.ranks
    ]
    missing = set(range(answer.world_size)) - names.keys()
    unmeasured = [f"Rank {ranges(missing, ', ')} is left out: {why}."] if missing else []
    if any((each.steps or 0) < request.trace_steps for each in ranks):
        unmeasured.append(
            "It has fewer steps than were asked for, since a pause or another profiler came between."
        )
    return replace(trace, ranks=tuple(ranks), not_measured=(*trace.not_measured, *unmeasured))


def _as_json(answer: Answer, trace: Trace | None) -> dict[str, object]:
    cards = {card.uuid: vars(card) for rank in answer.ranks for card in rank.gpus}
    return {
        "ranks": [_rank_as_json(rank) for rank in answer.ranks],
        "gpus": list(cards.values()),
        "trace": trace and codec.to_plain(trace),
    }


def _rank_as_json(rank: asking.RankAnswer) -> dict[str, object]:
    threads = [
        {
            "name": thread.thread,
            "stack": [{"file": at.file, "line": at.line, "function": at.function} for at in thread.stack],
        }
        for thread in rank.threads
    ]
    return {"rank": rank.rank, "step": rank.step, "phase": rank.phase, "threads": threads}
